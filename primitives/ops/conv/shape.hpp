// The sizes of any convolution problem, as plain data that a kernel can take by value.
#pragma once

#ifndef __CUDACC_RTC__
#include <cstdint>

#include "cortado/conv.hpp"
#endif
#include "runtime/numeric.hpp"

namespace cortado {

constexpr int kConvAxes = 3;

enum class ConvPass { fprop, dgrad, wgrad };

// Always three spatial axes, depth, height and width: a problem with fewer gets leading axes of
// size 1. The names are the forward pass's, so `input` is the size of x or dx in every pass.
struct ConvShape {
  int64_t n = 1;
  int64_t c = 1;  // over all groups, as is k
  int64_t k = 1;
  int64_t groups = 1;
  int64_t input[kConvAxes] = {1, 1, 1};
  int64_t filter[kConvAxes] = {1, 1, 1};
  int64_t output[kConvAxes] = {1, 1, 1};
  int64_t stride[kConvAxes] = {1, 1, 1};
  int64_t dilation[kConvAxes] = {1, 1, 1};
  int64_t pad[kConvAxes] = {0, 0, 0};
  int64_t pad_after[kConvAxes] = {0, 0, 0};
  int axes = 0;  // how many of the spatial axes the problem has
  bool flip = false;
  bool unshared = false;

  CORTADO_HOST_DEVICE int64_t group_c() const { return c / groups; }
  CORTADO_HOST_DEVICE int64_t group_k() const { return k / groups; }
  CORTADO_HOST_DEVICE int64_t taps() const { return filter[0] * filter[1] * filter[2]; }
  // Of one image.
  CORTADO_HOST_DEVICE int64_t input_pixels() const { return input[0] * input[1] * input[2]; }
  CORTADO_HOST_DEVICE int64_t output_pixels() const { return output[0] * output[1] * output[2]; }
  double flops() const { return 2.0 * n * output_pixels() * k * group_c() * taps(); }
};

// A tensor's strides on the axes of a ConvShape, in elements. An axis of size 1 has stride 0.
struct ConvStrides {
  int64_t outer = 0;  // the batch of an image, or K of a filter
  int64_t channel = 0;
  int64_t spatial[kConvAxes] = {0, 0, 0};
  int64_t position[kConvAxes] = {0, 0, 0};  // the output axes of an unshared filter
};

#ifndef __CUDACC_RTC__
// The problem must be valid.
ConvShape conv_shape(const ConvForward& problem);
ConvShape conv_shape(const ConvBackwardData& problem);
ConvShape conv_shape(const ConvBackwardFilter& problem);

// All zero for an absent tensor.
ConvStrides conv_strides(const Tensor& tensor, const ConvShape& shape);
#endif

}  // namespace cortado
