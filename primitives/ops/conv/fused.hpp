// Convolutions that do a neighbour's work while their result is still on the chip. Only the graph
// makes these, and only when an engine accepts them, so they need no general engine.
//
// `formulas` can say any such work. The other fields are the forms that residual nets need, which
// Hopper's kernels hold ready, so that those nets wait for no compiler.
#pragma once

#include "cortado/conv.hpp"
#include "cortado/norm.hpp"
#include "ops/conv/task.hpp"

namespace cortado {

// The sums of a 1x1 convolution can be added to another's, so that its result is never stored. The
// other must be a matrix product, or a data gradient with the same stride.
struct SecondProduct {
  Tensor source;  // its x, or its dy
  Tensor w;
  Dims stride;  // of a data gradient; empty means 1
};

// 1x1 and unscaled, with no stride, padding or groups.
bool is_matrix_product(const ConvTask& task);
// Whether `second` can be the SecondProduct of `first`.
bool can_share_sums(const ConvTask& first, const ConvTask& second);

struct FusedConvForward {
  ConvForward conv;
  // Optional: the Moments of y, as stored.
  Tensor mean;
  Tensor variance;
  // Optional: where the activation passes a gradient, as BatchNormForward's mask.
  Tensor mask;
  SecondProduct second;  // optional
  Tensor addend_scale;   // optional: f32 [K], which multiplies the addend
  ConvFormulas formulas;

  static const Operation& operation();
};

struct FusedConvBackwardData {
  ConvBackwardData conv;
  Tensor mask;    // optional: dx is 0 where its bit is clear
  Tensor dshift;  // optional: the sum of each channel of dx, as stored
  // Optional, with dshift: the rest of BatchNormSums, whose dy is this dx.
  Tensor x;
  Tensor mean;
  Tensor variance;
  Tensor dscale;
  float epsilon = 1e-5F;
  SecondProduct second;  // optional
  ConvFormulas formulas;

  static const Operation& operation();
};

struct FusedConvBackwardFilter {
  ConvBackwardFilter conv;
  // Optional: the sum of each channel of dy, times alpha. Where the product rounds dy to TF32, the
  // sum is of those values, as a covariance needs (ops/norm/expansion.hpp).
  Tensor dshift;
  ConvFormulas formulas;  // a prologue alone, on x

  static const Operation& operation();
};

// Batch norm, and the FusedConvBackwardFilter of a matrix product whose x is norm.y.
struct NormalizingConvBackwardFilter {
  BatchNormForward norm;  // with no addend
  Tensor dy;              // optional: without it, norm.y is multiplied by itself
  Tensor dw;
  Tensor dshift;
  float alpha = 1;
  Math math = Math::exact;

  FusedConvBackwardFilter gradient() const {
    return {{.x = norm.y, .dy = dy ? dy : norm.y, .dw = dw, .math = math, .alpha = alpha}, dshift};
  }
  static const Operation& operation();
};

}  // namespace cortado
