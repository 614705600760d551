// Which tilings of a depthwise convolution fit a multiprocessor, and what each should cost.
#pragma once

#include <vector>

#include "ops/conv/direct/tiling.cuh"
#include "ops/conv/fused_task.hpp"

namespace cortado::conv::direct {

struct TilePlan {
  Tiling tiling;
  int64_t tiles = 0;
  int64_t workers = 0;
  int row_groups = 1;  // of the filter, in the weight gradient
  size_t shared_bytes = 0;
  double seconds = 0;
};

// The best for each slab and each height of a thread's targets, the fastest first. `shape` has all
// but the sizes of tiles filled in.
std::vector<TilePlan> plan_tiles(const FusedTask& task, const Tiling& shape, int64_t most_workers,
                                 const Device& device);

KernelText text_of(const FusedTask& task, const Tiling& t);

}  // namespace cortado::conv::direct
