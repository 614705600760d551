// Normalization within each sample: group, instance, layer and RMS norm.
//
// x is [N, C, ...]. Each sample's channels fall into G equal groups, and each group is normalised
// over its channels and all later axes: x^ = (x - mean) * inverse_deviation.
//
//   Layer norm      x as [rows, C], with one group
//   RMS norm        the same, not centred
//   Instance norm   a group for each channel
//
// The tensors of x's sizes have its floating type, and the others are f32. All take any strides.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

// y = x^ * scale + shift, with inverse_deviation = 1 / sqrt(mean((x - mean)^2) + epsilon).
struct GroupNormForward {
  Tensor x;
  Tensor y;
  int64_t groups = 1;
  bool centred = true;  // false takes the mean as 0
  float epsilon = 1e-5F;
  Tensor scale, shift;             // optional: [C]
  Tensor mean, inverse_deviation;  // optional outputs: [N, G]

  static const Operation& operation();
};

struct GroupNormBackward {
  Tensor x;
  Tensor dy;
  Tensor dx;
  Tensor mean;               // [N, G]; absent if the forward pass was not centred
  Tensor inverse_deviation;  // [N, G]
  Tensor scale;              // optional
  // Optional: [C]. Each becomes its gradient plus beta times its old value.
  Tensor dscale, dshift;
  float beta = 0;

  static const Operation& operation();
};

}  // namespace cortado
