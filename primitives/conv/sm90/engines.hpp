// The Hopper engines. They take 16-bit, channels-last tensors and multiply with wgmma.
#pragma once

#include <vector>

#include "conv/fused.hpp"
#include "conv/task.hpp"
#include "core/build_config.hpp"
#include "core/operation.hpp"

namespace cortado::sm90 {

// Any pass, with whatever the graph has fused into it. See conv/fused.hpp for the tensors.
struct Task : ConvTask {
  using ConvTask::ConvTask;
  explicit Task(const FusedConvForward& p)
      : ConvTask(p.conv), mask(p.mask), mean(p.mean), variance(p.variance) {}
  explicit Task(const FusedConvBackwardData& p)
      : ConvTask(p.conv),
        mask(p.mask),
        mean(p.mean),
        variance(p.variance),
        norm_x(p.x),
        dscale(p.dscale),
        dshift(p.dshift),
        epsilon(p.epsilon) {}

  // The image that fprop or dgrad reads.
  const Tensor& source() const { return pass == ConvPass::dgrad ? y : x; }
  bool takes_sums() const { return mean || dshift; }
  double bytes() const {
    return ConvTask::bytes() +
           static_cast<double>((mask ? mask.count() : 0) + (norm_x ? 2 * norm_x.count() : 0));
  }

  Tensor mask;
  Tensor mean;
  Tensor variance;
  Tensor norm_x;
  Tensor dscale;
  Tensor dshift;
  float epsilon = 0;
};

template <class P>
std::vector<Engine<P>> engines() {
  return {};
}

}  // namespace cortado::sm90
