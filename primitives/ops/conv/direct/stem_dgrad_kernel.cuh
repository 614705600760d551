// The data gradient of a layer with a few input channels, on tensor cores.
//
// Three columns would leave an mma nearly idle. So only the filter's height is summed in the
// product, and its width joins the channels as columns: for one line of dx, a warp computes
//
//   z[q][s, c] = sum over r, k of dy[p(r), q, k] * w[k, r, s, c]
//
// for 64 pixels q of dy, then adds up the entries of z that land on each pixel of dx. dy goes from
// the L1 cache straight to registers: a lane's 16 bytes are its share of two mma, and the filter's
// fragments are in the same order. A block's warps take neighbouring lines, which share lines of
// dy.
//
// Floats are multiplied in two parts each, and lose nothing to TF32. Three products in place of one
// are affordable with so few columns, and callers compare this pass with FP32 kernels.
//
// Tile: one line of dx, as far as 64 pixels of dy reach. Blocks stay while tiles go by.
// Warps: 4 to 12, as many as shared memory allows. Each takes whole tiles.
// Shared memory: the filter's fragments [r][64 bytes of k][8 columns][lane], then each warp's z.
// Barriers: one __syncthreads(), once the filter is staged. After it the warps work alone.
#pragma once

#include "cuda/sm80/warp.cuh"
#include "ops/conv/direct/plane.cuh"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv::direct {

constexpr int kMostWarps = 12;
constexpr int kWindow = 64;
constexpr int kMostTiles = 5;  // of 8 columns
constexpr int kPieceBytes = 64;

struct Axis {
  int size;  // of dx
  int dy_size;
  int taps;
  int pad;
  int dilation;
  Divisor stride;
  uint32_t filter_offset;
  uint32_t filter_stride;

  // The pixel of dy that a tap joins to this pixel of dx, or -1.
  CORTADO_DEVICE int meets(int pixel, int tap) const {
    const int reach = pixel + pad - tap * dilation;
    uint32_t quotient = reach;
    const bool whole = stride.split(quotient) == 0;
    return reach >= 0 && whole && within(quotient, dy_size) ? static_cast<int>(quotient) : -1;
  }
};

struct StemDgradParams {
  Axis h;
  Axis w;
  PlaneStrides dy, dx, addend, filter;
  Divisor channels;
  Divisor height;
  Divisor windows;    // across one line
  int window_pixels;  // of dx
  uint32_t items;
  uint32_t k;
  uint32_t pieces;
  uint32_t tiles;

  CORTADO_HOST_DEVICE uint32_t fragments() const { return h.taps * pieces * tiles * kWarpSize; }
  CORTADO_HOST_DEVICE uint32_t z_pitch() const { return tiles * 8 + 1; }
};

template <class T>
CORTADO_DEVICE void stage_filter(const StemDgradParams& p, const T* filter, uint4* to) {
  constexpr int kChunk = 16 / sizeof(T);
  for (uint32_t i = threadIdx.x; i < p.fragments(); i += blockDim.x) {
    const uint32_t lane = i % kWarpSize;
    const uint32_t tile = i / kWarpSize % p.tiles;
    const uint32_t piece = i / kWarpSize / p.tiles % p.pieces;
    const uint32_t r = i / kWarpSize / p.tiles / p.pieces;
    uint32_t s = tile * 8 + lane / 4;
    const uint32_t c = p.channels.split(s);
    const uint32_t k = (piece * 4 + lane % 4) * kChunk;
    const uint32_t offset = k * p.filter.outer + c * p.filter.channel + p.h.filter_offset +
                            r * p.h.filter_stride + p.w.filter_offset + s * p.w.filter_stride;
    float values[kChunk] = {};
    if (within(s, p.w.taps) && k < p.k) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] = filter[offset + j * p.filter.outer];
    }
    Vector<T, kChunk>::pack(values).store(to + i, 0);
  }
}

// A float is the sum of these two TF32 numbers, to within its last bit or two.
CORTADO_DEVICE uint32_t high_part(uint32_t bits) { return warp::round_for_tf32(bits) & 0xffffe000; }
CORTADO_DEVICE uint32_t low_part(uint32_t bits) {
  return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high_part(bits)));
}

// sums += a b for 16 floats of depth, to FP32's accuracy. The tensor cores cut their sums short as
// well as their operands, so the small terms go first, and the long sum is kept outside them.
CORTADO_DEVICE void multiply_in_parts(float (&sums)[4], const uint32_t (&a)[2][4], uint4 b) {
  float piece[4] = {};
  const auto add = [&](auto a_part, auto b_part) {
    warp::multiply<float>(piece,
                          {a_part(a[0][0]), a_part(a[0][1]), a_part(a[0][2]), a_part(a[0][3])},
                          b_part(b.x), b_part(b.y));
    warp::multiply<float>(piece,
                          {a_part(a[1][0]), a_part(a[1][1]), a_part(a[1][2]), a_part(a[1][3])},
                          b_part(b.z), b_part(b.w));
  };
  add(low_part, high_part);
  add(high_part, low_part);
#pragma unroll
  for (float& sum : piece) sum = isfinite(sum) ? sum : 0;  // an infinity's low part is NaN
  add(high_part, high_part);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += piece[i];
}

// Adds one line of dy, from its pixel `first` on, times one row of the filter.
template <class T>
CORTADO_DEVICE void add_line(float (&sums)[kWindow / 16][kMostTiles][4], const StemDgradParams& p,
                             const T* dy, uint32_t line, int first, const uint4* weights) {
  constexpr int kChunk = 16 / sizeof(T);
  const uint32_t lane = threadIdx.x % kWarpSize;
  for (uint32_t piece = 0; piece < p.pieces; ++piece) {
    const uint32_t k = (piece * 4 + lane % 4) * kChunk;
    uint4 pixels[kWindow / 8];
#pragma unroll
    for (int i = 0; i < kWindow / 8; ++i) {
      const int q = first + 8 * i + lane / 4;
      pixels[i] = q < p.w.dy_size && k < p.k
                      ? __ldg(reinterpret_cast<const uint4*>(dy + (line + q * p.dy.w + k)))
                      : uint4{};
    }
    uint32_t a[kWindow / 16][2][4];
#pragma unroll
    for (int i = 0; i < kWindow / 8; ++i) {
      const uint32_t words[4] = {pixels[i].x, pixels[i].y, pixels[i].z, pixels[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) a[i / 2][j / 2][j % 2 * 2 + i % 2] = words[j];
    }
#pragma unroll
    for (uint32_t tile = 0; tile < kMostTiles; ++tile) {
      if (tile >= p.tiles) break;
      const uint4 b = weights[(piece * p.tiles + tile) * kWarpSize + lane];
      if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int i = 0; i < kWindow / 16; ++i) multiply_in_parts(sums[i][tile], a[i], b);
      } else {
#pragma unroll
        for (int i = 0; i < kWindow / 16; ++i) warp::multiply<T>(sums[i][tile], a[i][0], b.x, b.y);
#pragma unroll
        for (int i = 0; i < kWindow / 16; ++i) warp::multiply<T>(sums[i][tile], a[i][1], b.z, b.w);
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    stem_dgrad(const __grid_constant__ StemDgradParams p,
               const __grid_constant__ ConvOperands operands) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t warp_index = threadIdx.x / kWarpSize;
  const uint32_t warps = blockDim.x / kWarpSize;
  auto* weights = reinterpret_cast<uint4*>(warp::dynamic_shared_memory());
  float* z = reinterpret_cast<float*>(weights + p.fragments()) + warp_index * kWindow * p.z_pitch();
  wait_for_previous_kernel();
  stage_filter(p, static_cast<const T*>(operands.filter), weights);
  __syncthreads();

  for (uint32_t item = blockIdx.x * warps + warp_index; item < p.items; item += gridDim.x * warps) {
    uint32_t image = item;
    const int y = p.height.split(image);
    const int left = p.windows.split(image) * p.window_pixels;
    // The first pixel of dy that reaches this window.
    const int first = p.w.stride.divide(max(left + p.w.pad - (p.w.taps - 1) * p.w.dilation, 0) +
                                        p.w.stride.value - 1);
    float sums[kWindow / 16][kMostTiles][4] = {};
    for (int r = 0; r < p.h.taps; ++r) {
      const int line = p.h.meets(y, r);
      if (line < 0) continue;
      add_line(sums, p, static_cast<const T*>(operands.source), p.dy.at(image, line, 0), first,
               weights + r * p.pieces * p.tiles * kWarpSize);
    }

    __syncwarp();  // all have read the last z
#pragma unroll
    for (uint32_t tile = 0; tile < kMostTiles; ++tile) {
      if (tile >= p.tiles) break;
#pragma unroll
      for (int i = 0; i < kWindow / 4; ++i) {
        z[(i / 2 * 8 + lane / 4) * p.z_pitch() + tile * 8 + lane % 4 * 2 + i % 2] =
            sums[i / 4][tile][i % 4];
      }
    }
    __syncwarp();
    for (int x = left + lane; x < min(left + p.window_pixels, p.w.size); x += kWarpSize) {
      float pixel[kMostStemChannels] = {};
      for (int s = 0; s < p.w.taps; ++s) {
        const int q = p.w.meets(x, s);
        const float* from = z + (q - first) * static_cast<int>(p.z_pitch()) + s * p.channels.value;
#pragma unroll
        for (uint32_t c = 0; c < kMostStemChannels; ++c) {
          if (q >= 0 && c < p.channels.value) pixel[c] += from[c];
        }
      }
#pragma unroll
      for (uint32_t c = 0; c < kMostStemChannels; ++c) {
        if (c >= p.channels.value) break;
        TargetWriter<T, 1>(operands, c)
            .store(p.dx.at(image, y, x) + c * p.dx.channel,
                   p.addend.at(image, y, x) + c * p.addend.channel, &pixel[c]);
      }
    }
  }
}

}  // namespace cortado::conv::direct
