// The filters as fprop's and dgrad's kernels read them. In dgrad the reduction runs over a filter's
// rows, which TF32 wgmma cannot do, so there they are first transposed into the workspace.
#pragma once

#include "ops/conv/sm90/task.hpp"

namespace cortado::sm90 {

bool transposes_filter(const Task& task);
size_t transposed_bytes(const Task& task);

struct Filters {
  const void* first;
  const void* second;  // SecondProduct's
};

// Queues any transposing. The copies lie `offset` bytes into the workspace, a multiple of 16.
Filters prepare_filters(const Task& task, const Arguments& arguments, size_t offset);

}  // namespace cortado::sm90
