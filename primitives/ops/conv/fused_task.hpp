// Any pass of a convolution, with whatever the graph has fused into it. See fused.hpp for the
// tensors.
#pragma once

#include <optional>

#include "ops/conv/fused.hpp"
#include "ops/conv/task.hpp"

namespace cortado {

struct FusedTask : ConvTask {
  using ConvTask::ConvTask;
  explicit FusedTask(const FusedConvForward& p);
  explicit FusedTask(const FusedConvBackwardData& p);
  explicit FusedTask(const FusedConvBackwardFilter& p);
  explicit FusedTask(const NormalizingConvBackwardFilter& p);

  bool takes_sums() const { return mean || dshift || !formulas.also.reductions.empty(); }
  // Whether it has any of the forms that Hopper's kernels hold ready, besides the statistics.
  bool has_ready_forms() const { return mask || dshift || second.source || addend_scale || norm; }
  double bytes() const;

  Tensor mask;
  Tensor mean;
  Tensor variance;
  Tensor norm_x;
  Tensor dscale;
  Tensor dshift;
  float epsilon = 0;
  SecondProduct second;
  Tensor addend_scale;
  std::optional<BatchNormForward> norm;  // of wgrad: what makes its x
  conv::FormulaCode code{*this};
};

}  // namespace cortado
