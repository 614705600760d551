// The weight gradient as an implicit GEMM.
//
//   rows: filters (K)    columns: taps x channels    reduction: pixels of dy
//
// Pixels are the rows of both operands in memory, so both are MN-major.
// Tile: see WgradTile. Its consumer warpgroups, up to three, share every stage.
// Warps: the consumers come first. One lane of each later warp is a producer. At each step they
//   have TMA load a run of dy's pixels and, for each box of columns, one tap of the same windows of
//   x. With a halo, one producer loads a square of dy and the patch of x under it. Each warpgroup
//   then takes one row of the filter, whose three boxes overlap in the patch, a pixel apart.
// Shared memory: the barriers and a matrix of ones (1 KiB), then as many stages as fit. Multiplying
//   dy by those ones sums its channels.
// Barriers: one Ring over the stages, and the consumers' own if they normalise x (wgrad_norm.cuh).
#pragma once

#include "ops/conv/sm90/wgrad/wgrad_norm.cuh"

namespace cortado::sm90 {

// This block's run of units of work. Finding it takes several divisions, a tenth of a short
// kernel's time, so that is done while the kernel before is still running.
struct WgradRun {
  uint32_t number;
  uint32_t first_tile;
  uint32_t first_unit;
  uint32_t end_unit;

  CORTADO_DEVICE explicit WgradRun(const WgradParams& p) {
    if (p.sharing == Sharing::split) {
      // Neighbouring blocks get the same pixels, which they then share through L2. Giving them the
      // same tile instead is up to 1.7 times slower (H200, ResNet-50).
      first_tile = blockIdx.x % p.tiles;
      number = first_tile * p.splits + blockIdx.x / p.tiles;
      first_unit = first_tile * p.steps + blockIdx.x / p.tiles;
      end_unit = (first_tile + 1) * p.steps;
    } else {
      const uint32_t grain = p.sharing == Sharing::whole ? p.steps : 1;
      const uint64_t grains = p.tiles * p.steps / grain;
      number = blockIdx.x;
      first_unit = number * grains / p.blocks * grain;
      end_unit = (number + 1) * grains / p.blocks * grain;
      first_tile = first_unit / p.steps;
    }
    // The shuffles keep the compiler from moving the divisions to their first use.
    first_tile = __shfl_sync(kAllLanes, first_tile, 0);
    first_unit = __shfl_sync(kAllLanes, first_unit, 0);
    end_unit = __shfl_sync(kAllLanes, end_unit, 0);
  }

  // Calls f(tile, slot of the workspace, first step, end step) for each tile that the run meets. Of
  // those steps it takes every p.splits-th.
  template <class F>
  CORTADO_DEVICE void for_each_piece(const WgradParams& p, F f) const {
#pragma unroll 1
    for (uint32_t unit = first_unit, tile = first_tile; unit < end_unit; ++tile) {
      const uint32_t stop = min(end_unit, (tile + 1) * p.steps);
      f(tile, number + (p.sharing == Sharing::streamed ? tile : 0), unit - tile * p.steps,
        stop - tile * p.steps);
      unit = stop;
    }
  }
};

// Producer `index` loads that box of dy and that box of x. Boxes past the edge are not loaded: what
// they multiply to is never stored.
template <WgradTile kTile>
CORTADO_DEVICE void produce_wgrad(const WgradParams& p, WgradRun run, uint32_t stages, Ring ring,
                                  int index) {
  constexpr int kRowBoxes = kTile.rows() / kRowElements;
  run.for_each_piece(p, [&](uint32_t tile, uint32_t /*slot*/, uint32_t first, uint32_t end) {
    const WgradCorner corner(p, kTile, tile);
    const int filter = corner.row + index * kRowElements;
    const bool loads_dy = index < kRowBoxes && filter < p.filters && !p.x_is_dy;
    const bool loads_x = index < kTile.columns() / kRowElements && corner.box + index < p.boxes;
    uint32_t chunk = corner.box + index;
    uint32_t tap = p.taps.split(chunk);
    uint16_t offsets[kConvAxes];
#pragma unroll
    for (int axis = kConvAxes - 1; axis >= 0; --axis)
      offsets[axis] = p.filter_size[axis].split(tap) * p.dilation[axis];
#pragma unroll 1
    for (uint32_t i = first; i < end; i += p.splits, ring.advance()) {
      const uint32_t step = p.step_at(i);
      const uint32_t box = stages + ring.stage * kTile.stage_bytes() + index * kTile.box_bytes();
      const Pixel origin = p.windows.origin(step * kTile.pixels);
      ring.wait_empty();
      ring.full().arrive_expecting((int{loads_dy} + int{loads_x}) * kTile.box_bytes());
      if (loads_dy)
        load_box(box, p.dy, ring.full(), corner.group * p.filters + filter, step * kTile.pixels);
      if (loads_x) {
        load_windows(box + kRowBoxes * kTile.box_bytes(), p.x, ring.full(), p.windows.volume,
                     corner.group * p.channels + chunk * kRowElements, origin, offsets[0],
                     offsets[1], offsets[2]);
      }
    }
  });
}

template <WgradTile kTile>
CORTADO_DEVICE void produce_halo_wgrad(const WgradParams& p, WgradRun run, uint32_t stages,
                                       Ring ring) {
  run.for_each_piece(p, [&](uint32_t tile, uint32_t /*slot*/, uint32_t first, uint32_t end) {
    const WgradCorner corner(p, kTile, tile);
    uint32_t chunk = corner.box;
    const int frame = p.taps.split(chunk) / 9 * p.dilation[0];
#pragma unroll 1
    for (uint32_t step = first; step < end; step += p.splits, ring.advance()) {
      const uint32_t stage = stages + ring.stage * kTile.stage_bytes();
      const Pixel square = p.windows.position(step);
      Pixel origin = p.windows.origin(step);
      origin.d += frame;
      ring.wait_empty();
      ring.full().arrive_expecting(kTile.box_bytes() + kTile.x_bytes());
      load_box(stage, p.dy, ring.full(), corner.group * p.filters + corner.row,
               {square.n, square.d, square.h * kSquareSide, square.w * kSquareSide});
      load_box(stage + kTile.box_bytes(), p.x, ring.full(),
               corner.group * p.channels + chunk * kRowElements, origin);
    }
  });
}

constexpr uint32_t kOnesOffset = kWgradBarrierBytes / 2;

// The sums of the rows of dy that one warpgroup multiplies. The tiles along a row of dw load the
// same dy, so they take its steps in turn.
template <class T, WgradTile kTile>
struct RowSums {
  static constexpr int kNever = -1;
  Accumulators<16> sums[kTile.blocks] = {};
  int steps_left;  // until its turn

  CORTADO_DEVICE RowSums(const WgradParams& p, uint32_t tile, int warpgroup)
      : steps_left(is_wanted(p, warpgroup) ? static_cast<int>(p.column_tiles.split(tile))
                                           : kNever) {}

  CORTADO_DEVICE static bool is_wanted(const WgradParams& p, int warpgroup) {
    return kTile.can_sum() && p.dshift != nullptr && warpgroup % kTile.across == 0;
  }

  CORTADO_DEVICE void add(const WgradParams& p, Descriptor dy) {
    if (!kTile.can_sum() || steps_left-- != 0) return;
    steps_left = p.column_tiles.value - 1;
    const Descriptor ones = core_grid(shared_base() + kOnesOffset, 0, 0);
    begin_products();
#pragma unroll
    for (int pixel = 0; pixel < kTile.pixels; pixel += 16) {
#pragma unroll
      for (int block = 0; block < kTile.blocks; ++block) {
        multiply<T, kMnMajor, kKMajor>(
            sums[block], dy + (block * kTile.box_bytes() + pixel * kRowBytes), ones, true);
      }
    }
    commit_products();
  }

  CORTADO_DEVICE void store(const WgradParams& p, uint32_t slot, int warpgroup) {
    if (!is_wanted(p, warpgroup)) return;
#pragma unroll
    for (int block = 0; block < kTile.blocks; ++block) {
      sums[block].settle();
      const int row = (warpgroup / kTile.across * kTile.blocks + block) * 64 +
                      threadIdx.x / kWarpSize % 4 * 16 + lane_index() / 4 + lane_index() % 2 * 8;
      p.partial_dshift[slot * kTile.rows() + row] =
          lane_index() % 2 == 0 ? sums[block].values[0] : sums[block].values[2];
    }
  }
};

template <class T, WgradTile kTile, class... Norm>
CORTADO_DEVICE void consume_wgrad(const WgradParams& p, WgradRun run, uint32_t stages, Ring ring,
                                  int warpgroup, const Norm&... norm) {
  constexpr int kBox = kTile.box_bytes();
  constexpr int kQuads = kTile.width / 8;
  constexpr int kDyBytes = kTile.rows() / kRowElements * kBox;
  const uint32_t own_dy =
      (p.x_is_dy ? kDyBytes : 0) + warpgroup / kTile.across * kTile.blocks * kBox;
  constexpr int kNextTap = kTile.halo ? kRowBytes : kBox;
  constexpr int kNext8Pixels = (kTile.halo ? kPatchSide : 8) * kRowBytes;
  const uint32_t own_x =
      kDyBytes +
      warpgroup % kTile.across * (kTile.halo ? kNext8Pixels : kTile.width / kRowElements * kBox);
  run.for_each_piece(p, [&](uint32_t tile, uint32_t slot, uint32_t first, uint32_t end) {
    Accumulators<kTile.width> sums[kTile.blocks];
    RowSums<T, kTile> row_sums(p, tile, warpgroup);
    const Normalizer<T, kTile, Norm...> normalizer(p, tile, norm...);
    Barrier previous{};
#pragma unroll 1
    for (uint32_t step = 0; step < end - first; step += p.splits, ring.advance()) {
      const uint32_t stage = stages + ring.stage * kTile.stage_bytes();
      const Descriptor dy = mn_major_rows(stage + own_dy, kBox);
      const Descriptor x = mn_major_rows(stage + own_x, kNextTap, kNext8Pixels);
      ring.wait_full();
      normalizer.run(stage + kDyBytes, p.step_at(first + step));
      row_sums.add(p, dy);
      begin_products();
#pragma unroll
      for (int pixel = 0; pixel < kTile.pixels; pixel += 16) {
#pragma unroll
        for (int block = 0; block < kTile.blocks; ++block) {
          multiply<T, kMnMajor, kMnMajor>(sums[block], dy + (block * kBox + pixel * kRowBytes),
                                          x + pixel / 8 * kNext8Pixels, step + pixel > 0);
        }
      }
      commit_products();
      wait_for_products<1>();
      if (step > 0) previous.arrive_once_per_warp();
      previous = ring.empty();
    }
    wait_for_products<0>();
    previous.arrive_once_per_warp();

    row_sums.store(p, slot, warpgroup);
#pragma unroll
    for (int block = 0; block < kTile.blocks; ++block) {
      sums[block].settle();
      if (p.sharing != Sharing::whole) {
        const uint32_t quad = (slot * kTile.blocks + block) * kQuads;
        store_partial(p.partial + quad * kTile.consumers() + threadIdx.x, kTile.consumers(),
                      sums[block]);
        continue;
      }
      const WgradCorner corner(p, kTile, tile);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const float* v = &sums[block].values[4 * quad];
        corner.store(p, kTile, threadIdx.x, block * kQuads + quad, {v[0], v[1], v[2], v[3]});
      }
    }
  });
}

template <int kIndex>
constexpr WgradTile kWgradTile = kWgradTiles[kIndex];

template <class T, int kIndex, class... Norm>
__global__ void __launch_bounds__(kWgradTile<kIndex>.threads(), 1)
    sm90_implicit_gemm_wgrad(const __grid_constant__ WgradParams p, Norm... norm) {
  constexpr WgradTile kTile = kWgradTile<kIndex>;
  const Ring ring{shared_base(), p.stages};
  const uint32_t stages = shared_base() + kWgradBarrierBytes;
  const int warp = warp_index();
  const int warpgroup = warp / 4;
  if (threadIdx.x == 0) {
    prefetch_map(p.dy);
    prefetch_map(p.x);
    ring.init(kTile.producers(), kTile.consumers() / kWarpSize);
    publish_barriers();
  }
  if (warp == 1) {
    shared_at<uint32_t>(shared_base() + kOnesOffset + lane_index() * 4) = pack_pair<T>(1, 1);
    publish_to_async_units();
  }
  const WgradRun run(p);
  __syncthreads();
  wait_for_previous_kernel();
  if (warpgroup < kTile.down * kTile.across) {
    consume_wgrad<T, kTile>(p, run, stages, ring, warpgroup, norm...);
  } else if (elect_one()) {
    if constexpr (kTile.halo) {
      produce_halo_wgrad<kTile>(p, run, stages, ring);
    } else {
      produce_wgrad<kTile>(p, run, stages, ring, warp % 4);
    }
  }
}

template <class T, int kIndex, class... Norm>
auto find_wgrad_kernel(int tile) -> void (*)(WgradParams, Norm...) {
  if constexpr (kIndex < std::size(kWgradTiles)) {
    if (tile != kIndex) return find_wgrad_kernel<T, kIndex + 1, Norm...>(tile);
    if constexpr (sizeof...(Norm) == 0 || kWgradTile<kIndex>.can_normalize())
      return sm90_implicit_gemm_wgrad<T, kIndex, Norm...>;
  }
  return nullptr;
}

template <class T>
WgradKernel wgrad_kernel(int tile) {
  return find_wgrad_kernel<T, 0>(tile);
}

template <class T>
NormalizingKernel<T> normalizing_kernel(int tile) {
  return find_wgrad_kernel<T, 0, NormOnLoad<T>>(tile);
}

}  // namespace cortado::sm90
