// Convolution over one to three spatial axes.
//
//   x: [N, C, spatial...]    w: [K, C / groups, filter...]    y: [N, K, output...]
//
// x, y and w have one floating type and any strides; channels last is the fast layout. Sums are
// FP32. An output is never read when beta is 0, and may not overlap an input other than `addend`.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

struct ConvGeometry {
  // One value a spatial axis. Empty means 1, 1, 0 and `pad`.
  Dims stride;
  Dims dilation;
  Dims pad;
  Dims pad_after;
  int64_t groups = 1;
  // True convolution, with the filter reversed, instead of cross-correlation.
  bool flip = false;
  // Locally connected: a filter for each output position. w is [K, C / groups, filter...,
  // output...].
  bool unshared = false;

  bool operator==(const ConvGeometry&) const = default;
};

// The sizes of y. Throws if the channels do not match or the filter does not fit the padded input.
Dims conv_output_sizes(const Dims& x, const Dims& w, const ConvGeometry& geometry);
// The smallest x that gives this y: the output sizes of a transposed convolution.
Dims conv_input_sizes(const Dims& y, const Dims& w, const ConvGeometry& geometry);

// y = activation(alpha * conv(x, w) + beta * y + bias + addend)
struct ConvForward {
  Tensor x;
  Tensor w;
  Tensor y;
  ConvGeometry geometry;
  Math math = Math::exact;
  float alpha = 1;
  float beta = 0;
  Tensor bias;    // optional: f32 [K]
  Tensor addend;  // optional: the type and sizes of y
  Activation activation = Activation::none;

  static const Operation& operation();
};

// dx = alpha * (the gradient of x) + beta * dx + bias + addend
// This is also the forward pass of a transposed convolution, which is what `bias` is for.
struct ConvBackwardData {
  Tensor dy;
  Tensor w;
  Tensor dx;
  ConvGeometry geometry;
  Math math = Math::exact;
  float alpha = 1;
  float beta = 0;
  Tensor bias;    // optional: f32 [C]
  Tensor addend;  // optional: the type and sizes of dx

  static const Operation& operation();
};

// dw = alpha * (the gradient of w) + beta * dw. dw has the type of x, or is f32.
struct ConvBackwardFilter {
  Tensor x;
  Tensor dy;
  Tensor dw;
  ConvGeometry geometry;
  Math math = Math::exact;
  float alpha = 1;
  float beta = 0;

  static const Operation& operation();
};

}  // namespace cortado
