// The filter windows that one dimension of an implicit GEMM runs over.
#pragma once

#include "cuda/sm90/tma.cuh"
#include "ops/conv/shape.hpp"

namespace cortado::sm90 {

// Window m is at position (d, h, w) of image n, in row-major order. Along each axis, position i
// has its origin at first + i * step in the image that TMA reads.
struct Windows {
  Divisor count[kConvAxes];
  int first[kConvAxes];
  int step[kConvAxes];
  uint32_t total;
  bool volume;  // three spatial axes

  CORTADO_DEVICE Pixel position(uint32_t m) const {
    Pixel at;
    at.w = count[2].split(m);
    at.h = count[1].split(m);
    at.d = count[0].split(m);
    at.n = m;
    return at;
  }
  CORTADO_DEVICE Pixel origin(uint32_t m) const {
    const Pixel at = position(m);
    return {at.n, first[0] + at.d * step[0], first[1] + at.h * step[1], first[2] + at.w * step[2]};
  }
};

#ifndef __CUDACC_RTC__
// One for each pixel of y, over x.
Windows forward_windows(const ConvShape& shape);

// Whether the narrow fields of a tensor map can hold the windows of an image with these spatial
// sizes, when taps reach up to `reach` pixels from the origin.
bool tma_can_address(const Windows& windows, const int64_t* sizes, const int64_t* reach);

CUtensorMap windows_map(const Windows& windows, const Tensor& image, const void* data, int pixels);

// For loading boxes of a row of channels x `columns` x `rows` from an image, seen as (C, W, H, D,
// N).
CUtensorMap boxes_map(const Tensor& image, const void* data, int columns, int rows);

// The filter as (C / groups, taps, K / groups, groups), in boxes of a row of channels x `filters`.
CUtensorMap filter_map(const ConvShape& shape, DataType type, const void* data, int filters);
#endif

}  // namespace cortado::sm90
