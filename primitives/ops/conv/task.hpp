// The three convolution problems under one set of names, so that one engine can serve them all.
#pragma once

#include <optional>

#include "ops/conv/formulas.hpp"
#include "ops/conv/shape.hpp"

namespace cortado {

// x, w and y are named as in the forward pass: in the data gradient, x is dx and y is dy.
struct ConvTask {
  explicit ConvTask(const ConvForward& problem);
  explicit ConvTask(const ConvBackwardData& problem);
  explicit ConvTask(const ConvBackwardFilter& problem);
  // Nothing for a problem of another operation.
  static std::optional<ConvTask> of(const Problem& problem);

  // The tensor that the pass writes.
  const Tensor& result() const {
    return pass == ConvPass::fprop ? y : pass == ConvPass::dgrad ? x : w;
  }
  // The image that the filter slides over, and the other one. See implicit_gemm.hpp.
  const Tensor& source() const { return pass == ConvPass::dgrad ? y : x; }
  const Tensor& target() const { return pass == ConvPass::dgrad ? x : y; }
  // The least memory traffic. Pixels of x that no tap touches are not read.
  double bytes() const;
  // The rate of the units that can do its arithmetic.
  double flop_rate(const Device& device) const;
  // Whether every tensor's offsets and count of elements stay below 2^31.
  bool has_32_bit_offsets() const;

  ConvPass pass;
  ConvShape shape;
  Tensor x;
  Tensor w;
  Tensor y;
  Math math;
  float alpha;
  float beta;
  Tensor bias;
  Tensor addend;
  Activation activation = Activation::none;
  ConvFormulas formulas;  // of a fused problem
};

}  // namespace cortado
