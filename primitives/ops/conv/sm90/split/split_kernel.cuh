// Forward pass and data gradient where there are too few tiles to fill the GPU: the implicit GEMM
// of gemm_kernel.cuh, with a cluster of blocks for each phase of each tile.
//
// Tile: 64 or 128 rows by kColumns. Each block of the cluster takes a run of its steps.
// Warps: a consumer warpgroup for each 64 rows. One lane of each of the last two warps is a
//   producer: the first has TMA gather the windows' pixels, and the second the filter's slice.
// Two blocks fit a multiprocessor, so one can start while another, or the kernel before, ends.
// Shared memory: the barriers and each row's pixel (1 KiB), then the stages. At the end the block's
//   FP32 tile takes the stages' place, and the cluster adds those tiles up (cluster.cuh).
// Ragged edges: TMA is slow to fill in zeros. So the tiles share the pixels evenly, and a last box
//   of channels starts early enough to be whole, where that can be. What it repeats is not used.
// Barriers: one Ring over the stages; the consumers' own, once they have left the stages; and the
//   cluster's.
#pragma once

#include "ops/conv/sm90/split/writers.cuh"

namespace cortado::sm90 {

constexpr int kSplitResident = 2;

struct SplitParams {
  GemmParams gemm;
  Divisor splits;       // the blocks of a cluster
  Divisor chunks;       // gemm.chunks[0]
  int warpgroups;       // of consumers
  int rows;             // that a tile uses
  int repeated_slices;  // at the start of the last chunk
};

// A block's job, and its run of that job's steps.
struct SplitRun {
  GemmTile tile;
  GemmJob job;
  int first_tap;
  int first_chunk;
  int steps;

  // Neighbouring clusters share their pixels, and the phases of one tile are neighbours.
  CORTADO_DEVICE static SplitRun of_block(const SplitParams& p, int columns) {
    uint32_t index = blockIdx.x;
    const uint32_t rank = p.splits.split(index);
    const uint32_t which_phase = p.gemm.phases.split(index);
    const GemmTile tile{p.warpgroups, columns};
    GemmJob job(p.gemm, tile, index, which_phase);
    job.first_window = p.gemm.column_tiles.divide(index) * p.rows;
    const uint32_t all = job.steps(p.gemm);
    uint32_t first = p.splits.divide(rank * all);
    const int steps = p.splits.divide((rank + 1) * all) - first;
    const int chunk = p.chunks.split(first);
    return {tile, job, static_cast<int>(first), chunk, steps};
  }
  CORTADO_DEVICE uint32_t stage(const Ring& ring) const {
    return shared_base() + kGemmBarrierBytes + ring.stage * tile.stage_bytes();
  }
};

// Waits for the kernel before, and calls load(stage, barrier, channel, d, h, w) for each step once
// its stage is free. d, h and w count the job's taps.
template <class Load>
CORTADO_DEVICE void produce_run(const SplitParams& params, const SplitRun& run, Ring ring,
                                int bytes, Load load) {
  const GemmParams& p = params.gemm;
  if (run.steps == 0) return;
  const int last_channel = (p.chunks[0] - 1) * kRowElements - params.repeated_slices * 16;
  const int width = run.job.taps(p, 2).taps;
  const int height = run.job.taps(p, 1).taps;
  int chunk = run.first_chunk;
  int w = run.first_tap % width;
  int h = run.first_tap / width % height;
  int d = run.first_tap / width / height;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step, ring.advance()) {
    ring.wait_empty();
    ring.full().arrive_expecting(bytes);
    load(run.stage(ring), ring.full(), min(chunk * kRowElements, last_channel), d, h, w);
    if (++chunk < p.chunks[0]) continue;
    chunk = 0;
    if (++w < width) continue;
    w = 0;
    if (++h < height) continue;
    h = 0;
    ++d;
  }
}

CORTADO_DEVICE void produce_pixels(const SplitParams& params, const SplitRun& run, Ring ring) {
  const GemmParams& p = params.gemm;
  const GemmSource& source = p.sources[0];
  prefetch_map(source.image);
  const Pixel origin = p.windows.origin(run.job.first_window);
  const int first[] = {run.job.taps(p, 0).first_offset, run.job.taps(p, 1).first_offset,
                       run.job.taps(p, 2).first_offset};
  const auto offset = [&](int axis, int i) { return first[axis] + i * p.axes[axis].offset_step; };
  produce_run(params, run, ring, params.rows * kRowBytes,
              [&](uint32_t stage, Barrier landed, int channel, int d, int h, int w) {
                load_windows(stage, source.image, landed, p.windows.volume,
                             run.job.group * source.channels + channel, origin, offset(0, d),
                             offset(1, h), offset(2, w));
              });
}

// As in load_job(), the columns past the last are not asked for.
template <int kColumns, bool kBackward>
CORTADO_DEVICE void produce_filter(const SplitParams& params, const SplitRun& run, Ring ring) {
  const GemmParams& p = params.gemm;
  const GemmJob& job = run.job;
  const int columns = min(kColumns, p.result_channels - job.column);
  const CUtensorMap& map =
      kBackward || columns == kColumns ? p.sources[0].filter : p.sources[0].filter_end;
  prefetch_map(map);
  const int first =
      job.taps(p, 0).first_index + job.taps(p, 1).first_index + job.taps(p, 2).first_index;
  produce_run(params, run, ring,
              (kBackward ? round_up(columns, kRowElements) : columns) * kRowBytes,
              [&](uint32_t stage, Barrier landed, int channel, int d, int h, int w) {
                const uint32_t to = stage + run.tile.rows() * kRowBytes;
                const int tap = first + d * p.axes[0].index_step + h * p.axes[1].index_step +
                                w * p.axes[2].index_step;
                if constexpr (kBackward) {
#pragma unroll
                  for (int column = 0; column < kColumns; column += kRowElements) {
                    if (column >= columns) break;
                    load_box(to + column * kRowBytes, map, landed,
                             box_start(p, job.column + column), tap, channel, job.group);
                  }
                } else {
                  load_box(to, map, landed, channel, tap, job.column, job.group);
                }
              });
}

template <class T, int kColumns, bool kBackward>
CORTADO_DEVICE void multiply_run(const SplitParams& params, const SplitRun& run, Ring ring,
                                 int warpgroup, Accumulators<kColumns>& sums) {
  const GemmParams& p = params.gemm;
  constexpr Major kMajor = kFilterMajor<T, kBackward>;
  constexpr int kBlockBytes = 64 * kRowBytes;
  constexpr int kFilterSliceBytes = kMajor == kMnMajor ? 16 * kRowBytes : 32;
#pragma unroll
  for (float& value : sums.values) value = 0;  // the run may be empty
  sums.settle();
  Barrier previous{};
#pragma unroll 1
  for (int step = 0, chunks_left = p.chunks[0] - run.first_chunk; step < run.steps;
       ++step, ring.advance()) {
    const bool last = --chunks_left == 0;
    const int first_slice = last ? params.repeated_slices : 0;
    const uint32_t filter_rows = run.stage(ring) + run.tile.rows() * kRowBytes;
    const Descriptor pixels =
        k_major_rows(run.stage(ring) + warpgroup * kBlockBytes) + first_slice * 32;
    const Descriptor filter =
        (kMajor == kMnMajor ? mn_major_rows(filter_rows, kBlockBytes) : k_major_rows(filter_rows)) +
        first_slice * kFilterSliceBytes;
    if (last) chunks_left = p.chunks[0];
    ring.wait_full();
    multiply_slices(last ? p.last_slices : 4, [&](int slice) {
      multiply<T, kKMajor, kMajor>(sums, pixels + slice * 32, filter + slice * kFilterSliceBytes,
                                   true);
    });
    wait_for_products<1>();
    if (step > 0) previous.arrive_once_per_warp();
    previous = ring.empty();
  }
  wait_for_products<0>();
  sums.settle();
}

template <class T, int kColumns, bool kBackward>
CORTADO_DEVICE void consume_run(const SplitParams& params, const SplitRun& run, Ring ring,
                                int warp) {
  const GemmParams& p = params.gemm;
  const int threads = params.warpgroups * kWarpgroupThreads;
  const uint32_t stages = shared_base() + kGemmBarrierBytes;
  if (const int row = threadIdx.x; row < run.tile.rows())
    pixel_of_row(row) =
        row < params.rows ? pixel_of_window(p, run.job, run.job.first_window + row) : -1;
  const ClusterSum<kColumns> sum(stages, threads, params.splits.value);
  const int channel = channel_of_column<kBackward>(p, run.job, sum.column());
  const bool alone = params.splits.value == 1 && p.output.addend.data == nullptr;
  wait_for_previous_kernel();
  const QuadWriter<T> writer(p.output, channel);
  Accumulators<kColumns> sums;
  multiply_run<T, kColumns, kBackward>(params, run, ring, warp / 4, sums);
  sync_first_threads(threads);
  if (alone) return write_alone<T, kBackward>(p, run.job, stages, warp, sums);
  sum.put(sums, warp / 4 * 64, 0);
  sum.for_each_row(
      params.rows, [&](int row, bool inside) { return writer.start(row, inside); },
      [&](const auto& row, float4 total) { writer.finish(row, total); });
}

constexpr int split_threads(int warpgroups) {
  return warpgroups * kWarpgroupThreads + 2 * kWarpSize;
}

template <class T, int kColumns, bool kBackward>
__global__ void __launch_bounds__(split_threads(2), kSplitResident)
    sm90_split_gemm(const __grid_constant__ SplitParams params) {
  const GemmParams& p = params.gemm;
  const Ring ring{shared_base(), p.stages};
  const int warp = warp_index();
  const int consumer_warps = 4 * params.warpgroups;
  if (threadIdx.x == 0) {
    ring.init(2, consumer_warps);
    publish_barriers();
  }
  const SplitRun run = SplitRun::of_block(params, kColumns);
  __syncthreads();
  if (warp < consumer_warps) {
    consume_run<T, kColumns, kBackward>(params, run, ring, warp);
  } else if (elect_one()) {
    if (warp == consumer_warps) {
      produce_pixels(params, run, ring);
    } else {
      produce_filter<kColumns, kBackward>(params, run, ring);
    }
  }
}

}  // namespace cortado::sm90
