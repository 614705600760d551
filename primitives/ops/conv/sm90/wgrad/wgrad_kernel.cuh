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
//   dy by those ones sums its channels. In a cluster, the FP32 tile takes the stages' place at the
//   end.
// Barriers: one Ring over the stages; the consumers' own if they normalise x (wgrad_norm.cuh) or
//   leave the stages for that tile; and the cluster's.
#pragma once

#include "cuda/sm90/cluster.cuh"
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
    } else if (p.sharing == Sharing::clustered) {
      number = blockIdx.x;
      first_tile = blockIdx.x / p.splits;
      first_unit = first_tile * p.steps + blockIdx.x % p.splits;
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

// The box of dy and the box of x that have one number in a tile. Boxes past the edge are not
// loaded: what they multiply to is never stored.
template <WgradTile kTile>
struct BoxPair {
  bool loads_dy;
  bool loads_x;
  int filter;
  int channel;
  uint16_t offsets[kConvAxes];

  BoxPair() = default;
  CORTADO_DEVICE BoxPair(const WgradParams& p, WgradCorner corner, int number) {
    const int row = corner.row + number * kTile.box_channels();
    loads_dy = number < kTile.row_boxes() && row < p.filters && !p.x_is_dy;
    loads_x = number < kTile.column_boxes() && corner.box + number < p.boxes;
    uint32_t chunk = corner.box + number;
    uint32_t tap = p.taps.split(chunk);
    filter = corner.group * p.filters + row;
    channel = corner.group * p.channels + chunk * kTile.box_channels();
#pragma unroll
    for (int axis = kConvAxes - 1; axis >= 0; --axis)
      offsets[axis] = p.filter_size[axis].split(tap) * p.dilation[axis];
  }
};

// The producers are dealt the pairs in turn.
template <WgradTile kTile>
CORTADO_DEVICE void produce_wgrad(const WgradParams& p, WgradRun run, uint32_t stages, Ring ring,
                                  int index) {
  constexpr int kEach = ceil_div(kTile.most_boxes(), kTile.producers());
  run.for_each_piece(p, [&](uint32_t tile, uint32_t /*slot*/, uint32_t first, uint32_t end) {
    BoxPair<kTile> pairs[kEach];
    int bytes = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      pairs[i] = {p, WgradCorner(p, kTile, tile), index + i * kTile.producers()};
      bytes += (int{pairs[i].loads_dy} + int{pairs[i].loads_x}) * p.pixels * kRowBytes;
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (uint32_t i = first; i < end; i += p.splits, ring.advance()) {
      const uint32_t step = p.step_at(i);
      uint32_t box = stages + ring.stage * kTile.stage_bytes() + index * kTile.box_bytes();
      const Pixel origin = p.windows.origin(step * p.pixels);
      ring.wait_empty();
      ring.full().arrive_expecting(bytes);
#pragma unroll
      for (const BoxPair<kTile>& pair : pairs) {
        if (pair.loads_dy) load_box(box, p.dy, ring.full(), pair.filter, step * p.pixels);
        if (pair.loads_x) {
          load_windows(box + kTile.row_boxes() * kTile.box_bytes(), p.x, ring.full(),
                       p.windows.volume, pair.channel, origin, pair.offsets[0], pair.offsets[1],
                       pair.offsets[2]);
        }
        box += kTile.producers() * kTile.box_bytes();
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
    wait_for_previous_kernel();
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

// A consumer's finished sums go to dw, or to their slot of the workspace.
template <WgradTile kTile>
CORTADO_DEVICE void store_sums(const WgradParams& p, uint32_t tile, uint32_t slot,
                               Accumulators<kTile.width> (&sums)[kTile.blocks]) {
  constexpr int kQuads = kTile.width / 8;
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
}

// It takes no beta.
template <class T, WgradTile kTile>
CORTADO_DEVICE void store_in_cluster(const WgradParams& p, uint32_t tile, uint32_t stages,
                                     int warpgroup,
                                     Accumulators<kTile.width> (&sums)[kTile.blocks]) {
  sync_first_threads(kTile.consumers());
  const ClusterSum<kTile.columns()> sum(stages, kTile.consumers(), p.splits);
#pragma unroll
  for (int block = 0; block < kTile.blocks; ++block) {
    sums[block].settle();
    sum.put(sums[block], (warpgroup / kTile.across * kTile.blocks + block) * 64,
            warpgroup % kTile.across * kTile.width);
  }
  const WgradCorner corner(p, kTile, tile);
  uint32_t chunk = corner.box + sum.column() / kRowElements;
  const int tap = p.taps.split(chunk);
  const int c = chunk * kRowElements + sum.column() % kRowElements;
  const int filter_row = p.taps.value * p.channels;
  const int first = (corner.group * p.filters + corner.row) * filter_row +
                    (p.flip ? p.taps.value - 1 - tap : tap) * p.channels + c;
  const bool wide = p.dw.type == DataType::f32;
  sum.for_each_row(
      c < p.channels ? min(kTile.rows(), p.filters - corner.row) : 0,
      [&](int row, bool inside) { return inside ? first + row * filter_row : -1; },
      [&](int index, float4 sum) {
        const float alpha = p.dw.alpha;
        const float4 v{alpha * sum.x, alpha * sum.y, alpha * sum.z, alpha * sum.w};
        store_if(index >= 0 && wide, static_cast<float*>(p.dw.data) + index,
                 {__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z),
                  __float_as_uint(v.w)});
        store_quad_if(index >= 0 && !wide, static_cast<T*>(p.dw.data) + index,
                      {pack_pair<T>(v.x, v.y), pack_pair<T>(v.z, v.w)});
      });
}

template <class T, WgradTile kTile, class... Norm>
CORTADO_DEVICE void consume_wgrad(const WgradParams& p, WgradRun run, uint32_t stages, Ring ring,
                                  int warpgroup, const Norm&... norm) {
  constexpr int kBox = kTile.box_bytes();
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

    if (p.sharing == Sharing::clustered) {
      store_in_cluster<T, kTile>(p, tile, stages, warpgroup, sums);
      // There is no next piece, but the compiler would keep the accumulators for one, and spill.
      asm volatile("exit;");
      __builtin_unreachable();
    }
    row_sums.store(p, slot, warpgroup);
    store_sums<kTile>(p, tile, slot, sums);
  });
}

template <WgradTile kTile>
CORTADO_DEVICE void clear_unloaded_rows(const WgradParams& p, uint32_t stages) {
  const uint32_t end = stages + p.stages * kTile.stage_bytes();
#pragma unroll 1
  for (uint32_t byte = p.pixels * kRowBytes + threadIdx.x * 16; byte < kTile.box_bytes();
       byte += kTile.threads() * 16) {
    for (uint32_t box = stages; box < end; box += kTile.box_bytes())
      shared_at<uint4>(box + byte) = {};
  }
  publish_to_async_units();
}

template <int kIndex>
constexpr WgradTile kWgradTile = kWgradTiles[kIndex];

template <class T, int kIndex, class... Norm>
__global__ void __launch_bounds__(kWgradTile<kIndex>.threads(),
                                  sizeof...(Norm) == 0 ? kWgradTile<kIndex>.resident() : 1)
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
  if (p.pixels < kTile.pixels) clear_unloaded_rows<kTile>(p, stages);
  __syncthreads();
  if (warpgroup < kTile.down * kTile.across) {
    wait_for_previous_kernel();
    consume_wgrad<T, kTile>(p, run, stages, ring, warpgroup, norm...);
  } else if (elect_one()) {
    if constexpr (kTile.halo) {
      produce_halo_wgrad<kTile>(p, run, stages, ring);
    } else {
      produce_wgrad<kTile>(p, run, stages, ring, warp % 4);
    }
  }
}

}  // namespace cortado::sm90
