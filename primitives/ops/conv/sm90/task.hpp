// What the Hopper engines are asked to do, and what they all require of it.
#pragma once

#include <optional>
#include <string>

#include "ops/conv/fused.hpp"
#include "ops/conv/task.hpp"
#include "plan/engine.hpp"

namespace cortado::sm90 {

// Any pass, with whatever the graph has fused into it. See ops/conv/fused.hpp for the tensors.
struct Task : ConvTask {
  using ConvTask::ConvTask;
  explicit Task(const FusedConvForward& p)
      : ConvTask(p.conv),
        mask(p.mask),
        mean(p.mean),
        variance(p.variance),
        second(p.second),
        addend_scale(p.addend_scale) {}
  explicit Task(const FusedConvBackwardData& p)
      : ConvTask(p.conv),
        mask(p.mask),
        mean(p.mean),
        variance(p.variance),
        norm_x(p.x),
        dscale(p.dscale),
        dshift(p.dshift),
        epsilon(p.epsilon),
        second(p.second) {}
  explicit Task(const FusedConvBackwardFilter& p) : ConvTask(p.conv), dshift(p.dshift) {}
  explicit Task(const NormalizingConvBackwardFilter& p)
      : ConvTask(p.gradient().conv),
        mask(p.norm.mask),
        norm_x(p.norm.x),
        dshift(p.dshift),
        norm(p.norm) {}

  bool takes_sums() const { return mean || dshift; }
  double bytes() const {
    return ConvTask::bytes() +
           static_cast<double>(
               (mask ? mask.count() : 0) - (x == y ? 2 * x.count() : 0) +
               (norm_x ? 2 * norm_x.count() : 0) +
               (second.source ? 2 * (second.source.count() + second.w.count()) : 0));
  }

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
};

// The elements from one pixel to the next, if channels are consecutive and all pixels of all images
// are evenly spaced: a channels-last tensor, or some channels of one. Otherwise 0.
int64_t pixel_pitch(const Tensor& image);

// What an engine takes besides 16-bit tensors whose channels come in eights.
enum class Also { nothing, narrow_x, tf32 };
// Why such an engine cannot run the task, or "".
std::string obstacle(const Task& task, const Device& device, Also also = Also::nothing);

Offer implicit_gemm(const Task& task, const Device& device);  // fprop and dgrad
Offer implicit_gemm_wgrad(const Task& task, const Device& device);
Offer halo(const Task& task, const Device& device);  // fprop and dgrad
Offer halo_wgrad(const Task& task, const Device& device);
Offer patch(const Task& task, const Device& device);  // fprop and dgrad
Offer patch_wgrad(const Task& task, const Device& device);

}  // namespace cortado::sm90
