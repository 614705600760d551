// A kernel that sums over its result leaves a pair of doubles for each channel in the workspace, in
// one row for each block that serves the channel: the sums of y and y^2 for statistics, of g and
// g * x for batch norm's backward pass, or those of an epilogue's formulas.
#pragma once

#include "ops/conv/fused_task.hpp"

namespace cortado::conv {

size_t partial_sums_bytes(const FusedTask& task, int64_t rows);
// Queues the kernel that merges the rows into the task's outputs, if it has any sums.
void finish_sums(const FusedTask& task, int rows, const Arguments& arguments);
// What that adds.
double sums_seconds(const FusedTask& task);

}  // namespace cortado::conv
