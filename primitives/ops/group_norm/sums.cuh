// What group norm's CUDA engines share. Its sums come in pairs, and are added in a fixed order.
#pragma once

#include "cuda/lines.cuh"
#include "ops/group_norm/engines.hpp"

namespace cortado::group_norm {

CORTADO_DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

// The sum over each aligned run of `lanes` lanes, which is a power of two.
CORTADO_DEVICE float2 sum_lanes(float2 value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = value + float2{__shfl_xor_sync(kAllLanes, value.x, distance),
                           __shfl_xor_sync(kAllLanes, value.y, distance)};
  }
  return value;
}

// The sum of load(term) from `first` to `end`. Eight loads are in flight before the first is added.
template <class Load>
CORTADO_DEVICE float2 sum_terms(int first, int end, int step, const Load& load) {
  float2 sum = {};
#pragma unroll 1
  for (; first < end; first += 8 * step) {
    float2 terms[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      terms[i] = first + i * step < end ? load(first + i * step) : float2{};
#pragma unroll
    for (const float2& term : terms) sum = sum + term;
  }
  return sum;
}

// For each run below `runs`, calls store(run, the sum of load(run, term) over the terms) once. All
// threads of the block call it, and as many as can be used share each sum. It ends with a barrier.
template <class Load, class Store>
CORTADO_DEVICE void sum_runs(int runs, int terms, const Load& load, const Store& store) {
  const int threads = blockDim.x;
  int shift = 0;
  while (1 << shift < min(terms, kWarpSize) && runs << (shift + 1) <= threads) ++shift;
  const int lanes = 1 << shift, lane = threadIdx.x & (lanes - 1);
  for (int first = 0; first < runs; first += threads >> shift) {
    const int run = first + (threadIdx.x >> shift);
    float2 sum = sum_terms(run < runs ? lane : terms, terms, lanes,
                           [&](int term) { return load(run, term); });
    sum = sum_lanes(sum, lanes);
    if (run < runs && lane == 0) store(run, sum);
  }
  __syncthreads();
}

// Makes dshift and dscale from `count` rows of each channel's sums of dy and of dy * x^.
void merge_channel_sums(const Settings& s, const float2* parts, int64_t count, Stream& stream);

}  // namespace cortado::group_norm
