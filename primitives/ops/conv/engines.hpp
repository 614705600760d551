// The convolution engines that are written for a ConvTask. docs/internals/convolution.md describes
// them.
#pragma once

#include "ops/conv/task.hpp"
#include "plan/engine.hpp"

namespace cortado::conv {

Offer cpu_engine(const ConvTask& task, const Device& device);
Offer im2col_engine(const ConvTask& task, const Device& device);

// In builds with CUDA.
Offer sm80_engine(const ConvTask& task, const Device& device);
Offer direct_engine(const ConvTask& task, const Device& device);
Offer general_engine(const ConvTask& task, const Device& device);

}  // namespace cortado::conv
