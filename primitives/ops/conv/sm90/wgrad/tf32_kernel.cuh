// The weight gradient in TF32, with the tiles and the sharing of wgrad_kernel.cuh.
//
// Pixels are the rows of both operands in memory, but TF32 wgmma reads only K-major operands from
// shared memory. So x goes through registers, as the left operand, and dy is transposed:
//
//   rows of the product: taps x channels    its columns: filters    reduction: pixels of dy
//
// Tile: see WgradTile. A step is 32 pixels, so a box is square, and one warp can transpose it where
//   it lies. TMA rounds both operands to TF32.
// Warps: one or two consumer warpgroups, a warpgroup of transposers, and one of producers. The
//   transposers also sum dy, and apply batch norm to x.
// Shared memory: the barriers (1 KiB), then as many stages as fit. Its speed sets the pace.
// Barriers: a Ring over the stages, and one more for each stage, which says that it is transposed.
//
// Rows and the reduction may come in any order. Here a lane's rows g and g + 8 are channels 2g and
// 2g + 1, which it loads together. Of eight pixels, the even ones come first: then those loads meet
// no bank conflict.
#pragma once

#include "cuda/sm90/wgmma_registers.cuh"
#include "ops/conv/sm90/wgrad/wgrad_kernel.cuh"

namespace cortado::sm90 {

constexpr int kSquareBytes = kWarpSize * kRowBytes;
constexpr int kTransposers = kWarpgroupThreads / kWarpSize;

// The ring whose full() is the barrier that says that this stage is transposed.
CORTADO_DEVICE Ring transposed(Ring ring) {
  ring.barriers += Ring::kBytes;
  return ring;
}

// Under the 128-byte swizzle. `first` is the byte's address in the box's first row.
CORTADO_DEVICE uint32_t in_row(uint32_t first, int row) {
  return (first ^ row % 8 * 16) + row * kRowBytes;
}

// A lane takes one channel, and returns its sum. The two boxes may be the same.
CORTADO_DEVICE float transpose_box(uint32_t from, uint32_t to) {
  float values[kWarpSize];
#pragma unroll
  for (int pixel = 0; pixel < kWarpSize; ++pixel)
    values[pixel] = shared_at<float>(in_row(from + lane_index() * 4, pixel));
  __syncwarp();
  const uint32_t row = in_row(to, lane_index());
  float sum = 0;
#pragma unroll
  for (int piece = 0; piece < 8; ++piece) {
    const float* v = values + piece / 2 * 8 + piece % 2;
    shared_at<float4>(row ^ piece * 16) = {v[0], v[2], v[4], v[6]};
    sum += (v[0] + v[2]) + (v[4] + v[6]);
  }
  return sum;
}

// Batch norm on load, as in wgrad_norm.cuh. A transposer takes the box of x that has its number.
template <WgradTile kTile, class... None>
struct BoxNormalizer : Normalizer<float, kTile> {
  using Normalizer<float, kTile>::Normalizer;
};

template <WgradTile kTile>
class BoxNormalizer<kTile, NormOnLoad<float>> {
  static constexpr int kOctets = kTile.box_channels() / 8;
  static constexpr int kRowsAtOnce = kWarpSize / kOctets;
  static_assert(kTile.column_boxes() <= kTransposers);

 public:
  CORTADO_DEVICE BoxNormalizer(const WgradParams& p, uint32_t tile, const NormOnLoad<float>& norm)
      : p_(p), norm_(norm) {
    const WgradCorner corner(p, kTile, tile);
    column_ = (corner.box + box_) * kOctets + lane_index() % kOctets;
    const bool inside = column_ * 8 < p.channels;
    stores_ = inside && corner.row == 0;
    coefficients_ = norm.normalization.load(inside ? column_ : 0);
  }

  // `boxes` is where the stage holds x, which TMA has not rounded.
  CORTADO_DEVICE void run(uint32_t boxes, uint32_t step) const {
    if (box_ >= kTile.column_boxes()) return;
    const int row = lane_index() / kOctets;
    const uint32_t first = in_row(boxes + box_ * kSquareBytes + lane_index() % kOctets * 32, row);
    const auto half = [&](int pass, int i) -> uint4& {
      return shared_at<uint4>((first ^ i * 16) + pass * kRowsAtOnce * kRowBytes);
    };
    Octet<float> octets[kOctets];
#pragma unroll
    for (int pass = 0; pass < kOctets; ++pass) octets[pass] = {{half(pass, 0), half(pass, 1)}};
#pragma unroll
    for (int pass = 0; pass < kOctets; ++pass) {
      const uint32_t pixel = step * kTile.pixels + pass * kRowsAtOnce + row;
      const bool inside = pixel < p_.windows.total;
      const uint8_t bits = norm::normalize_octet(coefficients_, norm_.bounds, octets[pass]);
      store_byte_if(inside && stores_ && norm_.mask, &norm_.mask.at(pixel, column_), bits);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4& y = octets[pass].words[i];
        store_if(inside && stores_, norm_.y.at(pixel, column_) + 4 * i, y);
        half(pass, i) = select(
            inside, {round_as_tma(y.x), round_as_tma(y.y), round_as_tma(y.z), round_as_tma(y.w)},
            {});
      }
    }
    __syncwarp();
  }

 private:
  CORTADO_DEVICE static uint32_t round_as_tma(uint32_t word) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    return word;
  }

  const WgradParams& p_;
  const NormOnLoad<float>& norm_;
  const int box_ = threadIdx.x / kWarpSize % kTransposers;
  int column_;
  bool stores_;
  typename norm::Normalization<norm::Nhwc<float>>::Coefficients coefficients_;
};

// Transposer `index` takes that box of dy, and every fourth after it.
template <WgradTile kTile, class... Norm>
CORTADO_DEVICE void transpose_dy(const WgradParams& p, WgradRun run, uint32_t stages, Ring ring,
                                 int index, const Norm&... norm) {
  constexpr int kEach = ceil_div(kTile.row_boxes(), kTransposers);
  constexpr int kDyBytes = kTile.row_boxes() * kSquareBytes;
  run.for_each_piece(p, [&](uint32_t tile, uint32_t slot, uint32_t first, uint32_t end) {
    const BoxNormalizer<kTile, Norm...> normalizer(p, tile, norm...);
    float sums[kEach] = {};
#pragma unroll 1
    for (uint32_t step = first; step < end; step += p.splits, ring.advance()) {
      const uint32_t stage = stages + ring.stage * kTile.stage_bytes();
      ring.wait_full();
      normalizer.run(stage + kDyBytes, p.step_at(step));
#pragma unroll
      for (int i = 0; i < kEach && index < kTile.row_boxes(); ++i) {
        const uint32_t box = stage + (index + i * kTransposers) * kSquareBytes;
        sums[i] += transpose_box(p.x_is_dy ? box + kDyBytes : box, box);
      }
      publish_to_async_units();
      __syncwarp();
      transposed(ring).full().arrive_once_per_warp();
    }
    if (p.dshift == nullptr || index >= kTile.row_boxes()) return;
    // The tiles along a row of dw have the same sums, and the merge adds them all.
    const bool counts = WgradCorner(p, kTile, tile).box == 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = (index + i * kTransposers) * kWarpSize + lane_index();
      p.partial_dshift[slot * kTile.rows() + row] = counts ? sums[i] : 0;
    }
  });
}

template <WgradTile kTile>
CORTADO_DEVICE void consume_tf32(const WgradParams& p, WgradRun run, uint32_t stages, Ring ring,
                                 int warp) {
  const int warpgroup = warp / 4;
  const uint32_t own_dy = warpgroup / kTile.across * kTile.width * kRowBytes;
  // Two warps share a box, and a block is two boxes.
  const uint32_t own_x =
      (kTile.row_boxes() + warpgroup % kTile.across * kTile.blocks * 2 + warp % 4 / 2) *
          kSquareBytes +
      in_row(warp % 2 * 64 + lane_index() / 4 * 8, lane_index() % 4 * 2);
  run.for_each_piece(p, [&](uint32_t tile, uint32_t slot, uint32_t first, uint32_t end) {
    Accumulators<kTile.width> sums[kTile.blocks] = {};
#pragma unroll
    for (auto& block : sums) block.settle();
    Barrier previous{};
#pragma unroll 1
    for (uint32_t step = first; step < end; step += p.splits, ring.advance()) {
      const uint32_t stage = stages + ring.stage * kTile.stage_bytes();
      const Descriptor dy = k_major_rows(stage + own_dy);
      transposed(ring).wait_full();
      // Half of a step is loaded while the other half is multiplied.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t x[2 * kTile.blocks][4];
#pragma unroll
        for (int i = 0; i < 2 * kTile.blocks; ++i) {
          const int slice = 2 * half + i / kTile.blocks;
          const uint32_t offset = i % kTile.blocks * 2 * kSquareBytes + slice * 8 * kRowBytes;
          const uint2 even = shared_at<uint2>(stage + own_x + offset);
          const uint2 odd = shared_at<uint2>(stage + (own_x ^ 16) + kRowBytes + offset);
          x[i][0] = even.x, x[i][1] = even.y, x[i][2] = odd.x, x[i][3] = odd.y;
        }
#pragma unroll
        for (auto& fragment : x) settle(fragment);
        begin_products();
#pragma unroll
        for (int i = 0; i < 2 * kTile.blocks; ++i)
          multiply<float, kKMajor>(sums[i % kTile.blocks], x[i],
                                   dy + (2 * half + i / kTile.blocks) * 32);
        commit_products();
        wait_for_products<1>();
        if (half == 0 && step > first) previous.arrive_once_per_warp();
      }
      previous = ring.empty();
    }
    wait_for_products<0>();
    previous.arrive_once_per_warp();
    store_sums<kTile>(p, tile, slot, sums);
  });
}

template <int kIndex, class... Norm>
__global__ void __launch_bounds__(kWgradTile<kIndex>.threads(), 1)
    sm90_tf32_wgrad(const __grid_constant__ WgradParams p, Norm... norm) {
  constexpr WgradTile kTile = kWgradTile<kIndex>;
  static_assert(kTile.box_bytes() == kSquareBytes);
  constexpr int kConsumers = kTile.consumers() / kWarpSize;
  constexpr bool kManySums = kTile.blocks > 1;
  const Ring ring{shared_base(), p.stages};
  const uint32_t stages = shared_base() + kWgradBarrierBytes;
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    prefetch_map(p.dy);
    prefetch_map(p.x);
    ring.init(kTile.producers(), kConsumers);
    publish_barriers();
  }
  if (threadIdx.x == kWarpSize) transposed(ring).init(kTransposers, 1);
  const WgradRun run(p);
  __syncthreads();
  wait_for_previous_kernel();
  if (warp < kConsumers) {
    grow_registers<kManySums ? 192 : 176>();
    consume_tf32<kTile>(p, run, stages, ring, warp);
  } else if (warp < kConsumers + kTransposers) {
    shrink_registers<kManySums ? 80 : 112>();
    transpose_dy<kTile>(p, run, stages, ring, warp % 4, norm...);
  } else {
    shrink_registers<48>();
    if (warp % 4 < kTile.producers() && elect_one())
      produce_wgrad<kTile>(p, run, stages, ring, warp % 4);
  }
}

}  // namespace cortado::sm90
