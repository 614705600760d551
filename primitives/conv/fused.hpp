// Convolutions that do a neighbour's work while their result is still on the chip. Only the graph
// makes these, and only when an engine accepts them, so they need no general engine.
#pragma once

#include "conv/task.hpp"
#include "cortado/conv.hpp"
#include "cortado/norm.hpp"

namespace cortado {

// Where a convolution is a plain matrix product, the sums of another can be added to its own. Then
// the other's result is never stored.
struct SecondProduct {
  Tensor source;  // its x, or its dy
  Tensor w;
};

// 1x1 and unscaled, with no stride, padding or groups.
bool is_matrix_product(const ConvTask& task);

struct FusedConvForward {
  ConvForward conv;
  // Optional: the Moments of y, as stored.
  Tensor mean;
  Tensor variance;
  // Optional: where the activation passes a gradient, as BatchNormForward's mask.
  Tensor mask;
  SecondProduct second;  // optional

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

  static const Operation& operation();
};

}  // namespace cortado
