// Batch norm, an activation and max pooling as one operation: a ResNet's stem. The graph puts these
// in place of their parts when an engine accepts them. Neither the normalised tensor nor its
// gradient is ever stored.
//
// The backward pass has two steps. Only the winners have a gradient, so the first is an ordinary
// BatchNormSums over the pooled tensors, which does not read x at all:
//
//   BatchNormSums{.x = winners, .dy = dy, .mask = mask, ...}  ->  dscale, dshift
//   NormalizedPoolBackward                                    ->  dx
#pragma once

#include "cortado/norm.hpp"
#include "cortado/pool.hpp"

namespace cortado {

// In `indices`: the activation passes no gradient here, so no element is the winner.
constexpr int kNoWinner = 255;

// y = max_pool(activation(x^ * scale + shift)), with the values rounded to x's type before they
// compete, so that y and the gradient's route are those of BatchNormForward and PoolForward.
struct NormalizedPoolForward {
  Tensor x;
  Tensor mean;
  Tensor variance;
  Tensor y;
  float epsilon = 1e-5F;
  Tensor scale;  // optional
  Tensor shift;  // optional
  Activation activation = Activation::none;
  PoolGeometry geometry;  // max, with a u8 index type
  // Optional outputs for the backward pass, all of y's sizes but the mask.
  Tensor indices;  // u8: as PoolForward's, or kNoWinner
  Tensor winners;  // x's type: the element of x that won, or 0 where none did
  Tensor mask;     // as BatchNormForward's, of y: clear where there is no winner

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
