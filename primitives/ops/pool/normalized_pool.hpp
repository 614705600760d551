// Batch norm, an activation and max pooling: a ResNet's stem. Batch norm and the activation keep or
// reverse the order of a channel's values, so the winners can be found first, and only they need be
// normalised. Only they have a gradient, too. The graph puts these steps in place of the recorded
// ones when an engine accepts them, and then neither the normalised tensor nor its gradient exists:
//
//   PoolWinners                                   ->  winners, indices
//   BatchNormForward{.x = winners, ...}           ->  y
//   BatchNormSums{.x = winners, .dy = dy, ...}    ->  dscale, dshift
//   NormalizedPoolBackward                        ->  dx
#pragma once

#include "cortado/norm.hpp"
#include "cortado/pool.hpp"

namespace cortado {

// The first element of each window at which x * scale is largest.
struct PoolWinners {
  Tensor x;
  Tensor scale;  // optional: f32 [C]
  Tensor winners;
  Tensor indices;         // optional: as PoolForward's, u8
  PoolGeometry geometry;  // max

  static const Operation& operation();
};

// BatchNormBackward of the gradient that PoolBackward would make from dy and indices.
struct NormalizedPoolBackward {
  Tensor x;
  Tensor dy;  // pooled
  Tensor indices;
  Tensor mean;
  Tensor variance;
  Tensor dscale;
  Tensor dshift;
  Tensor dx;
  float epsilon = 1e-5F;
  Tensor scale;  // optional
  PoolGeometry geometry;

  static const Operation& operation();
};

}  // namespace cortado
