// Batch normalization and local response normalization.
//
// x is [N, C, ...]. It and the tensors of its sizes have one floating type and any strides.
// Per-channel tensors are f32 [C]. Outputs are overwritten.
//
// Batch norm comes in four steps, so that the graph can move each into a neighbouring kernel.
// Below, x^ = (x - mean) / sqrt(variance + epsilon), and m = count / C.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

// The mean and the biased variance of each channel, from centred sums.
struct Moments {
  Tensor x;
  Tensor mean;
  Tensor variance;

  static const Operation& operation();
};

// y = activation(x^ * scale + shift + addend), with batch or running statistics.
struct BatchNormForward {
  Tensor x;
  Tensor mean;
  Tensor variance;
  Tensor y;
  float epsilon = 1e-5F;
  Tensor scale;   // optional
  Tensor shift;   // optional
  Tensor addend;  // optional
  Activation activation = Activation::none;
  // Optional output, when 8 divides C: u8 [N, C / 8, ...]. Bit c % 8 is set where the activation
  // passes a gradient: where y, as stored, is neither <= 0 nor (for relu6) >= 6.
  Tensor mask;

  static const Operation& operation();
};

// With g = dy, or 0 where the mask's bit is clear: dshift = sum(g) and dscale = sum(g * x^).
struct BatchNormSums {
  Tensor x;
  Tensor dy;
  Tensor mean;
  Tensor variance;
  Tensor dscale;
  Tensor dshift;
  float epsilon = 1e-5F;
  Tensor mask;  // optional
  Tensor g;     // optional output: g itself, which is the gradient of `addend`

  static const Operation& operation();
};

// The gradient of x when the statistics were this batch's, from what BatchNormSums wrote:
// dx = (g - dshift / m - x^ * dscale / m) * scale / sqrt(variance + epsilon). dx may be dy.
struct BatchNormBackward {
  Tensor x;
  Tensor dy;
  Tensor mean;
  Tensor variance;
  Tensor dscale;
  Tensor dshift;
  Tensor dx;
  float epsilon = 1e-5F;
  Tensor scale;  // optional
  Tensor mask;   // optional

  static const Operation& operation();
};

// y = x * (k + alpha / size * sum(x^2)) ^ -beta, summed over `size` neighbouring channels.
struct LrnSettings {
  int64_t size = 5;  // odd
  float alpha = 1;
  float beta = 0.75F;
  float k = 1;
};

struct LrnForward {
  Tensor x;
  Tensor y;
  LrnSettings settings;

  static const Operation& operation();
};

struct LrnBackward {
  Tensor x;
  Tensor dy;
  Tensor dx;
  LrnSettings settings;

  static const Operation& operation();
};

}  // namespace cortado
