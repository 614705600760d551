#pragma once

#include "ops/conv/fused_task.hpp"

namespace cortado::conv {

Offer patches_engine(const FusedTask& task, const Device& device);

}  // namespace cortado::conv
