// The `sm90` engine's candidates for fprop and dgrad with few tiles (split_kernel.cuh).
#pragma once

#include "ops/conv/sm90/gemm/gemm.cuh"

namespace cortado::sm90 {

// `p` has the task's windows, taps and chunks.
void offer_split_tiles(const Task& task, const Device& device, GemmParams p, Offer& offer);

}  // namespace cortado::sm90
