// A product of rows with one matrix of weights, or such a product's weight gradient, is a 1x1
// convolution.
#pragma once

#include <optional>

#include "cortado/conv.hpp"
#include "cortado/matmul.hpp"

namespace cortado {

// Nothing unless the problem is such a Matmul. It picks the pass in which all channels come last;
// with `any_strides`, it picks the forward pass wherever that can be.
std::optional<Problem> as_convolution(const Problem& problem, bool any_strides = false);

}  // namespace cortado
