// The direct engine's kernels, for layers whose matrix products would be too thin for a GEMM. They
// are shaped for memory traffic. Each sees only problems that LineMap can address.
#pragma once

#include "ops/conv/fused_task.hpp"
#include "plan/engine.hpp"

namespace cortado::conv::direct {

// One input and one output channel a group.
Offer offer_depthwise(const ConvTask& task, const Device& device);
Offer offer_depthwise_tiles(const FusedTask& task, const Device& device);
// Groups of a few channels.
Offer offer_grouped(const ConvTask& task, const Device& device);
// One group and a few input channels.
Offer offer_stem(const FusedTask& task, const Device& device);
Offer offer_stem_dgrad(const ConvTask& task, const Device& device);

}  // namespace cortado::conv::direct
