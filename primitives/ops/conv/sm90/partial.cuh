// A weight gradient sums over all pixels, so its blocks share them out and leave partial sums in
// the workspace. A second kernel adds those in a fixed order, so the result repeats bit for bit.
#pragma once

#include "cuda/sm90/wgmma.cuh"
#include "ops/conv/sm90/task.hpp"
#include "plan/fitted.hpp"

namespace cortado::sm90 {

constexpr size_t kMaxPartialBytes = size_t{32} << 20;
constexpr int kMergeThreads = 256;

// dw = alpha * sum + beta * dw, in dw's own type.
struct FilterGradient {
  void* data;
  DataType type;
  float alpha;
  float beta;

  static FilterGradient of(const Task& task, const Arguments& arguments) {
    return {arguments.data(task.w), task.w.type, task.alpha, task.beta};
  }
  CORTADO_DEVICE void store(int index, float sum) const {
    const float old = beta == 0 ? 0 : beta * load_as_float(type, data, index);
    store_from_float(type, data, index, fmaf(alpha, sum, old));
  }
  // The index is even.
  CORTADO_DEVICE void store_pair(int index, float first, float second) const {
    float2 sums{alpha * first, alpha * second};
    if (beta != 0) {
      sums.x += beta * load_as_float(type, data, index);
      sums.y += beta * load_as_float(type, data, index + 1);
    }
    if (type == DataType::f32) {
      static_cast<float2*>(data)[index / 2] = sums;
    } else {
      static_cast<uint32_t*>(data)[index / 2] =
          type == DataType::bf16 ? pack_pair<bf16>(sums.x, sums.y) : pack_pair<f16>(sums.x, sums.y);
    }
  }
};

// Writes accumulators in register order, which coalesces: values 4j to 4j + 3 of a thread go to
// to[j * threads]. The merging kernel undoes that order.
template <int kColumns>
CORTADO_DEVICE void store_partial(float4* to, int threads, const Accumulators<kColumns>& sums) {
#pragma unroll
  for (int j = 0; j < kColumns / 8; ++j) {
    const float* quad = &sums.values[4 * j];
    to[j * threads] = {quad[0], quad[1], quad[2], quad[3]};
  }
}

// The block that a merging kernel wants: threadIdx.y shares out the `slots` terms of each sum.
inline dim3 merge_block(int64_t slots) {
  unsigned ways = 1;
  while (ways < 16 && ways * 8 < slots) ways *= 2;
  return {kMergeThreads / ways, ways};
}

// The sum of from[i * pitch] for i below `slots`. Valid where threadIdx.y is 0.
CORTADO_DEVICE float4 merge_slots(const float4* from, uint32_t pitch, uint32_t slots) {
  constexpr int kInFlight = 8;
  __shared__ float4 shares[kMergeThreads];
  float4 sum{};
  const auto add = [&](float4 v) { sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w}; };
  for (uint32_t first = threadIdx.y; first < slots; first += kInFlight * blockDim.y) {
    float4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t slot = first + i * blockDim.y;
      loaded[i] = slot < slots ? __ldcg(from + slot * pitch) : float4{};
    }
    for (const float4& value : loaded) add(value);
  }
  if (blockDim.y == 1) return sum;
  shares[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  for (uint32_t y = 1; threadIdx.y == 0 && y < blockDim.y; ++y)
    add(shares[y * blockDim.x + threadIdx.x]);
  return sum;
}

// What it costs to write partial sums, mostly to L2, and to merge them.
inline double merge_seconds(size_t partial_bytes, const Device& device) {
  return partial_bytes == 0
             ? 0
             : fitted("merge.start_seconds", 2.06e-06) +
                   fitted("merge.bytes", 1.14) * partial_bytes / device.bytes_per_second;
}

}  // namespace cortado::sm90
