// A forward convolution on the CPU, in two steps: the filter is put in the form that the inner
// loops read, and then used. The graph makes these for a frozen filter, which is packed only once.
#pragma once

#include <vector>

#include "cortado/conv.hpp"

namespace cortado {

struct PackedConvForward {
  ConvForward conv;  // its w gives the filter's sizes, and is not read
  Tensor packed;     // f32 [panels, taps, channels, columns of a panel]
  // Above 1, the side of the squares of outputs that winograd.hpp computes together.
  int64_t tile = 1;

  static const Operation& operation();
};

// Writes `product.packed` from `product.conv.w`, and touches no other tensor.
struct PackFilter {
  PackedConvForward product;

  static const Operation& operation();
};

// Each way that the convolution can run so. There may be none.
std::vector<PackedConvForward> packed_forms(const ConvForward& conv);

}  // namespace cortado
