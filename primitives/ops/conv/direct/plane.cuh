// 32-bit geometry for kernels that work on a plane of pixels at a time.
#pragma once

#ifndef __CUDACC_RTC__
#include <algorithm>
#endif

#include "cuda/kernel.cuh"
#include "ops/conv/implicit_gemm.hpp"

namespace cortado::conv::direct {

constexpr int kMostStemChannels = 4;

#ifndef __CUDACC_RTC__
// Whether coordinates leave room to spare in an int.
inline bool has_small_coordinates(const ConvShape& shape) {
  for (int axis = 0; axis < kConvAxes; ++axis) {
    const int64_t padded = shape.input[axis] + shape.pad[axis] + shape.pad_after[axis];
    if (padded >= (1 << 28) || shape.stride[axis] >= 256 || shape.dilation[axis] >= 256)
      return false;
  }
  return true;
}

// The same, and the depth axis is absent in effect.
inline bool is_planar(const ConvShape& shape) {
  return shape.input[0] == 1 && shape.pad[0] + shape.pad_after[0] == 0 &&
         has_small_coordinates(shape);
}
#endif

// In elements. Sums wrap, so a term may stand for a negative number.
struct PlaneStrides {
  PlaneStrides() = default;
  explicit PlaneStrides(const ConvStrides& strides)
      : outer(strides.outer),
        channel(strides.channel),
        d(strides.spatial[0]),
        h(strides.spatial[1]),
        w(strides.spatial[2]) {}

  CORTADO_DEVICE uint32_t at(uint32_t n, uint32_t y, uint32_t x) const {
    return n * outer + y * h + x * w;
  }

  uint32_t outer, channel, d, h, w;
};

#ifndef __CUDACC_RTC__
// How many blocks of each kind to launch, where `slots` blocks run at once and each of `kinds`
// kinds of block needs its own weights. Blocks stay, and take every `workers`-th item.
inline int64_t count_workers(int64_t items, int64_t kinds, int64_t slots) {
  const int64_t most = std::clamp<int64_t>(slots / kinds, 1, items);
  return ceil_div(items, ceil_div(items, most));
}
#endif

}  // namespace cortado::conv::direct
