// What the Hopper engines are asked to do, and what they all require of it.
#pragma once

#include <string>

#include "ops/conv/fused_task.hpp"
#include "ops/conv/pixel_rows.hpp"
#include "plan/engine.hpp"

namespace cortado::sm90 {

using Task = FusedTask;
using conv::pixel_pitch;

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
