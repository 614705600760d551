// Batch norm's backward pass that also recomputes its forward pass. Under a memory limit the graph
// drops y and makes it again; here that costs no second reading of x.
#pragma once

#include "cortado/norm.hpp"

namespace cortado {

struct RecomputingNormBackward {
  BatchNormBackward backward;
  // With backward's x, statistics and scale, these make a BatchNormForward.
  Tensor y;
  Tensor shift;  // optional
  Activation activation = Activation::none;

  BatchNormForward forward() const {
    return {
        backward.x, backward.mean, backward.variance, y, backward.epsilon, backward.scale, shift,
        {},         activation};
  }
  static const Operation& operation();
};

}  // namespace cortado
