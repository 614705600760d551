// Forward pass and data gradient as an implicit GEMM.
//
//   rows: pixels of the result    columns: its channels    reduction: taps x source channels
//
// Tile: kBlocks x 64 rows by kColumns, reduced 128 bytes of one tap's channels at a step.
// Warps: 0-3 and 4-7 are two consumer warpgroups that take whole tiles in turn, so one stores its
//   tile while the other multiplies. One lane of warp 8 is the producer: at each step it has TMA
//   gather the windows' pixels (im2col mode) and the filter's slice into the next stage.
// Shared memory: the barriers (1 KiB), the stages' pixels, the filter's slices, then the epilogue's
//   slabs. If a block keeps to one tile of columns and all of their slices fit, it loads them only
//   once. That leaves more room for pixels, and spares TMA the ragged rows of a narrow filter.
// Barriers: a Ring over the stages; Turns, which keeps the consumers in the ring's order; and a
//   short Ring of tile numbers, when the producer draws them from a counter.
// The grid is persistent: at most one block a multiprocessor, each looping over tiles.
#pragma once

#include "ops/conv/sm90/epilogue.cuh"
#include "ops/conv/sm90/gemm/gemm.cuh"

namespace cortado::sm90 {

struct GemmShared {
  static constexpr int kQueuedTiles = 4;
  uint32_t base;

  CORTADO_DEVICE Ring stages(const GemmParams& p) const { return {base, p.stages}; }
  CORTADO_DEVICE Ring queue() const { return {base + Ring::kBytes, kQueuedTiles}; }
  CORTADO_DEVICE Turns turns() const { return {base + 2 * Ring::kBytes}; }
  CORTADO_DEVICE uint32_t& queued_tile(const Ring& queue) const {
    return shared_at<uint32_t>(turns().barriers + Turns::kBytes + queue.stage * 4);
  }
  CORTADO_DEVICE uint32_t pixels(GemmTile tile, uint32_t stage) const {
    return base + kGemmBarrierBytes + stage * tile.pixel_bytes();
  }
  CORTADO_DEVICE uint32_t filter(const GemmParams& p, GemmTile tile, uint32_t stage,
                                 uint32_t step) const {
    return pixels(tile, p.stages) + (p.kept_steps > 0 ? step : stage) * tile.filter_bytes();
  }
  CORTADO_DEVICE uint32_t slabs(const GemmParams& p, GemmTile tile) const {
    return base + kGemmBarrierBytes + tile.operand_bytes(p);
  }
};

// One phase of one tile.
struct GemmJob {
  uint32_t first_window;
  int group;
  int column;  // within the group
  int remainder[kConvAxes];
  bool first_class;

  CORTADO_DEVICE GemmJob(const GemmParams& p, GemmTile size, uint32_t tile, uint32_t which_phase) {
    uint32_t column_tile = p.column_tiles.split(tile);
    // Past the last tile, either order gives a window that is not there.
    first_window = p.last_window == 0 ? tile * size.rows() : p.last_window - tile * size.rows();
    first_class = which_phase == 0;
    column = p.column_tiles_in_group.split(column_tile) * size.columns;
    group = column_tile;
#pragma unroll
    for (int axis = kConvAxes - 1; axis >= 0; --axis)
      remainder[axis] = p.axes[axis].phases.split(which_phase);
  }
  CORTADO_DEVICE const AxisTaps::Class& taps(const GemmParams& p, int axis) const {
    return p.axes[axis].of[remainder[axis]];
  }
  CORTADO_DEVICE int steps(const GemmParams& p) const {
    return taps(p, 0).taps * taps(p, 1).taps * taps(p, 2).taps * p.chunks[0] +
           (first_class ? p.chunks[1] : 0);
  }
};

template <class T, int kBlocks, int kColumns, bool kBackward>
CORTADO_DEVICE void load_job(const GemmParams& p, bool second, GemmShared shared,
                             const GemmJob& job, Ring& ring) {
  constexpr GemmTile kTile{kBlocks, kColumns};
  constexpr bool kInBoxes = kFilterMajor<T, kBackward> == kMnMajor;  // of 64 x 64
  const GemmSource& source = p.sources[second];
  const Pixel origin =
      second ? p.windows.position(job.first_window) : p.windows.origin(job.first_window);
  // TMA is slow to fill in zeros, so the filter's columns past the last are not asked for. What the
  // stage holds in their place is multiplied, but never stored.
  const int columns = min(kColumns, p.result_channels - job.column);
  const CUtensorMap& filter_map =
      kInBoxes || columns == kColumns ? source.filter : source.filter_end;
  const int filter_bytes = (kInBoxes ? round_up(columns, kRowElements) : columns) * kRowBytes;
  const auto taps = [&](int axis) { return second ? 1 : job.taps(p, axis).taps; };
  const auto offset = [&](int axis, int i) {
    return second ? 0 : job.taps(p, axis).first_offset + i * p.axes[axis].offset_step;
  };
  const auto index = [&](int axis, int i) {
    return job.taps(p, axis).first_index + i * p.axes[axis].index_step;
  };
#pragma unroll 1
  for (int d = 0; d < taps(0); ++d) {
#pragma unroll 1
    for (int h = 0; h < taps(1); ++h) {
#pragma unroll 1
      for (int w = 0; w < taps(2); ++w) {
        const int tap = second ? 0 : index(0, d) + index(1, h) + index(2, w);
#pragma unroll 1
        for (int channel = 0; channel < source.channels;
             channel += kRowBytes / sizeof(T), ring.advance()) {
          const uint32_t step = ring.lap * ring.stages + ring.stage;  // over all the block's tiles
          const bool has_filter = p.kept_steps > 0 && step >= p.kept_steps;
          ring.wait_empty();
          ring.full().arrive_expecting(kTile.pixel_bytes() + (has_filter ? 0 : filter_bytes));
          load_windows(shared.pixels(kTile, ring.stage), source.image, ring.full(),
                       p.windows.volume, job.group * source.channels + channel, origin,
                       offset(0, d), offset(1, h), offset(2, w));
          if (has_filter) continue;
          const uint32_t filter = shared.filter(p, kTile, ring.stage, step);
          if constexpr (kInBoxes) {
#pragma unroll
            for (int column = 0; column < kColumns; column += kRowElements) {
              if (column >= columns) break;
              load_box(filter + column * kRowBytes, filter_map, ring.full(), job.column + column,
                       tap, channel, job.group);
            }
          } else {
            load_box(filter, filter_map, ring.full(), channel, tap, job.column, job.group);
          }
        }
      }
    }
  }
}

// After its first tile, a block takes every gridDim-th one. Given a counter it takes the next free
// one instead, which pays when multiprocessors drain their stores at different rates.
template <class T, int kBlocks, int kColumns, bool kBackward>
CORTADO_DEVICE void produce(const GemmParams& p, GemmShared shared) {
  Ring ring = shared.stages(p);
  Ring queue = shared.queue();
  for (uint32_t tile = blockIdx.x, next; tile < p.tiles; tile = next) {
    // The counter is drawn once for each tile, so it wraps back to 0 at the end.
    next = gridDim.x + (p.tile_counter != nullptr ? atomicInc(p.tile_counter, p.tiles - 1) : tile);
#pragma unroll 1
    for (uint32_t which_phase = 0; which_phase < (kBackward ? p.phases.value : 1); ++which_phase) {
      const GemmJob job(p, {kBlocks, kColumns}, tile, which_phase);
#pragma unroll 1
      for (int i = 0; i < (job.first_class && p.chunks[1] > 0 ? 2 : 1); ++i)
        load_job<T, kBlocks, kColumns, kBackward>(p, i == 1, shared, job, ring);
    }
    if (p.tile_counter == nullptr) continue;
    queue.wait_empty();
    shared.queued_tile(queue) = next;
    queue.full().arrive();
    queue.advance();
  }
}

// The result's pixel for a window of the job's phase; -1 if there is none.
CORTADO_DEVICE int pixel_of_window(const GemmParams& p, const GemmJob& job, uint32_t window) {
  const Pixel at = p.windows.position(window);
  const int positions[] = {at.d, at.h, at.w};
  int pixel = at.n;
  bool inside = window < p.windows.total;
#pragma unroll
  for (int axis = 0; axis < kConvAxes; ++axis) {
    const int coordinate = positions[axis] * p.axes[axis].phases.value + job.remainder[axis];
    inside = inside && coordinate < p.axes[axis].result_size;
    pixel = pixel * p.axes[axis].result_size + coordinate;
  }
  return inside ? pixel : -1;
}

template <int kBlocks, bool kBackward>
CORTADO_DEVICE TilePlace<kBlocks> place_of(const GemmParams& p, const GemmJob& job, int warp) {
  TilePlace<kBlocks> place;
  place.channel = job.group * p.result_channels + job.column;
  place.channel_end = (job.group + 1) * p.result_channels;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const uint32_t window = job.first_window + block * 64 + warp % 4 * 16 + lane_index() % 16;
    place.pixel[block] = window < p.windows.total ? static_cast<int>(window) : -1;
    if (kBackward && p.phases.value > 1) place.pixel[block] = pixel_of_window(p, job, window);
  }
  return place;
}

template <class T, int kBlocks, int kColumns, bool kBackward>
CORTADO_DEVICE void multiply_job(const GemmParams& p, GemmShared shared, int steps, uint32_t turn,
                                 Ring& ring, Accumulators<kColumns> (&sums)[kBlocks]) {
  constexpr GemmTile kTile{kBlocks, kColumns};
  constexpr Major kMajor = kFilterMajor<T, kBackward>;
  constexpr int kBlockBytes = 64 * kRowBytes;
  shared.turns().wait(turn);
  Barrier previous{};
#pragma unroll 1
  for (int step = 0, chunks_left = p.chunks[0]; step < steps; ++step, ring.advance()) {
    const uint32_t filter_rows = shared.filter(p, kTile, ring.stage, step);
    const Descriptor pixels = k_major_rows(shared.pixels(kTile, ring.stage));
    const Descriptor filter =
        kMajor == kMnMajor ? mn_major_rows(filter_rows, kBlockBytes) : k_major_rows(filter_rows);
    const auto multiply_slice = [&](int slice) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        multiply<T, kKMajor, kMajor>(sums[block], pixels + (block * kBlockBytes + slice * 32),
                                     filter + slice * (kMajor == kMnMajor ? 16 * kRowBytes : 32),
                                     step + slice > 0);
      }
    };
    const int slices = --chunks_left > 0 ? 4 : p.last_slices;
    if (chunks_left == 0) chunks_left = p.chunks[0];
    ring.wait_full();
    multiply_slices(slices, multiply_slice);
    // This step's products may still be running, but the last step's stage is now free.
    wait_for_products<1>();
    if (step > 0) previous.arrive_once_per_warp();
    previous = ring.empty();
  }
  shared.turns().pass(turn);
  wait_for_products<0>();
  if (steps > 0) previous.arrive_once_per_warp();
#pragma unroll
  for (Accumulators<kColumns>& block : sums) block.settle();
  if (kBackward && steps == 0) {  // a phase that no tap reaches
#pragma unroll
    for (Accumulators<kColumns>& block : sums) {
      block = {};
      block.settle();  // keeps the branch, where the compiler would select every value
    }
  }
}

template <class T, int kBlocks, int kColumns, bool kBackward, Extras kExtras>
CORTADO_DEVICE void consume(const GemmParams& p, GemmShared shared, int warp) {
  constexpr GemmTile kTile{kBlocks, kColumns};
  using Output = Epilogue<T, kBlocks, kColumns, kBackward, kExtras>;
  const uint32_t warpgroup = warp / 4;
  const uint32_t phases = kBackward ? p.phases.value : 1;
  // Where the block's turn-th job goes under the fixed schedule; nowhere, past its last.
  const auto place_at = [&](uint32_t turn) {
    const uint32_t which_phase = kBackward ? p.phases.split(turn) : 0;
    const GemmJob job(p, kTile, blockIdx.x + turn * gridDim.x, which_phase);
    return place_of<kBlocks, kBackward>(p, job, warp);
  };
  Output output(p.output, shared.slabs(p, kTile), warp);
  typename Output::Place next = place_at(warpgroup);
  output.start(next);

  Ring ring = shared.stages(p);
  Ring queue = shared.queue();
  for (uint32_t tile = blockIdx.x, turn = 0; tile < p.tiles;) {
#pragma unroll 1
    for (uint32_t which_phase = 0; which_phase < phases; ++which_phase, ++turn) {
      const GemmJob job(p, kTile, tile, which_phase);
      if (turn % 2 != warpgroup) {
        ring.skip(job.steps(p));
        continue;
      }
      Accumulators<kColumns> sums[kBlocks];
      output.fetch_bias(job.group * p.result_channels + job.column,
                        (job.group + 1) * p.result_channels);
      output.fetch_mask(next);
      output.forget(sums);
      multiply_job<T, kBlocks, kColumns, kBackward>(p, shared, job.steps(p), turn, ring, sums);
      const auto place =
          Output::kNeedsFixedSchedule ? next : place_of<kBlocks, kBackward>(p, job, warp);
      if constexpr (Output::kNeedsFixedSchedule) next = place_at(turn + 2);
      output.write(sums, place, next);
    }
    if (Output::kNeedsFixedSchedule || p.tile_counter == nullptr) {
      tile += gridDim.x;
      continue;
    }
    queue.wait_full();
    tile = __shfl_sync(kAllLanes, shared.queued_tile(queue), 0);
    queue.empty().arrive_once_per_warp();
    queue.advance();
  }
  output.finish(kConsumerWarps, p.column_tiles.divide(blockIdx.x), next.channel, next.channel_end);
}

template <class T, int kBlocks, int kColumns, bool kBackward, Extras kExtras>
__global__ void __launch_bounds__(kGemmThreads, 1)
    sm90_implicit_gemm(const __grid_constant__ GemmParams p) {
  const GemmShared shared{shared_base()};
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.stages(p).init(1, 4);
  if (threadIdx.x == kWarpSize) {
    shared.queue().init(1, kConsumerWarps);
    shared.turns().init();
    prefetch_map(p.sources[0].image);
    prefetch_map(p.sources[0].filter);
  }
  publish_barriers();
  __syncthreads();
  wait_for_previous_kernel();

  if (warp >= kConsumerWarps) {
    shrink_registers<24>();
    if (warp == kConsumerWarps && elect_one()) produce<T, kBlocks, kColumns, kBackward>(p, shared);
  } else {
    grow_registers<240>();
    consume<T, kBlocks, kColumns, kBackward, kExtras>(p, shared, warp);
  }
}

#ifndef __CUDACC_RTC__
template <class T, bool kBackward, int kTile = 0>
GemmKernel find_gemm_kernel(int tile, Extras extras) {
  if constexpr (kTile < std::size(kGemmTiles)) {
    constexpr GemmTile kSize = kGemmTiles[kTile];
    if (tile != kTile) return find_gemm_kernel<T, kBackward, kTile + 1>(tile, extras);
    if (extras == Extras::none)
      return sm90_implicit_gemm<T, kSize.blocks, kSize.columns, kBackward, Extras::none>;
    if constexpr (kSize.takes(Extras::operands)) {
      constexpr Extras kMoments = kBackward ? Extras::operands : Extras::moments;
      if (extras == kMoments)
        return sm90_implicit_gemm<T, kSize.blocks, kSize.columns, kBackward, kMoments>;
      return sm90_implicit_gemm<T, kSize.blocks, kSize.columns, kBackward, Extras::operands>;
    }
  }
  return nullptr;
}

template <class T, bool kBackward>
GemmKernel gemm_kernel(int tile, Extras extras) {
  return find_gemm_kernel<T, kBackward>(tile, extras);
}
#endif

}  // namespace cortado::sm90
