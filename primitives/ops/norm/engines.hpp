// The engines of batch norm and LRN. "cpu" and "general" take everything; "nhwc" takes
// channels-last tensors whose channels can be moved eight at a time.
#pragma once

#include "cortado/norm.hpp"
#include "ops/norm/recomputing.hpp"
#include "plan/engine.hpp"

namespace cortado::norm {

Offer cpu_moments(const Moments& p, const Device& device);
Offer cpu_forward(const BatchNormForward& p, const Device& device);
Offer cpu_sums(const BatchNormSums& p, const Device& device);
Offer cpu_backward(const BatchNormBackward& p, const Device& device);
Offer cpu_lrn_forward(const LrnForward& p, const Device& device);
Offer cpu_lrn_backward(const LrnBackward& p, const Device& device);

Offer nhwc_moments(const Moments& p, const Device& device);
Offer nhwc_forward(const BatchNormForward& p, const Device& device);
Offer nhwc_sums(const BatchNormSums& p, const Device& device);
Offer nhwc_backward(const BatchNormBackward& p, const Device& device);
Offer nhwc_recomputing(const RecomputingNormBackward& p, const Device& device);
Offer nhwc_lrn_forward(const LrnForward& p, const Device& device);
Offer nhwc_lrn_backward(const LrnBackward& p, const Device& device);

Offer general_moments(const Moments& p, const Device& device);
Offer general_forward(const BatchNormForward& p, const Device& device);
Offer general_sums(const BatchNormSums& p, const Device& device);
Offer general_backward(const BatchNormBackward& p, const Device& device);
Offer general_lrn_forward(const LrnForward& p, const Device& device);
Offer general_lrn_backward(const LrnBackward& p, const Device& device);

}  // namespace cortado::norm
