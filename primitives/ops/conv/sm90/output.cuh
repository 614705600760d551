// The host's side of the epilogue (epilogue.cuh), which fprop and dgrad kernels end in.
#pragma once

#include "cuda/sm90/shared.cuh"
#include "ops/conv/output.cuh"
#ifndef __CUDACC_RTC__
#include "ops/conv/channel_sums.hpp"
#include "ops/conv/sm90/task.hpp"
#endif

namespace cortado::sm90 {

constexpr int kConsumerWarps = 8;

// What an epilogue does besides scaling, biasing, activating and storing. It is chosen at compile
// time, because it costs registers.
enum class Extras {
  none,
  moments,   // fprop: the mean and variance of each channel
  operands,  // an addend; in dgrad also a mask and the sums of batch norm or a bias
  formulas,  // conv::Epilogue. NVRTC compiles these, and the next
  formulas_and_addend,
};

using conv::PixelRows;

struct OutputParams : conv::OutputParams {
  uint32_t warp_bytes;  // of shared memory
};

// How a warp cuts its share of a tile, `blocks` x 16 rows by `columns`, into slabs of 16 rows.
struct Slabs {
  int blocks;
  int columns;

  constexpr int width(int element_bytes) const {
    return columns * element_bytes < 128 ? columns : 128 / element_bytes;
  }
  constexpr int bytes(int element_bytes) const { return 16 * width(element_bytes) * element_bytes; }
  constexpr int count(int element_bytes) const { return blocks * columns / width(element_bytes); }
  // How many slabs ahead operands are fetched. Three keep 96 KiB in flight on a multiprocessor.
  constexpr int depth(int element_bytes) const {
    return count(element_bytes) < 3 ? count(element_bytes) : 3;
  }
};

#ifndef __CUDACC_RTC__
Extras extras_of(const Task& task);
uint32_t epilogue_warp_bytes(const Task& task, Slabs slabs);
// The cycles that one warpgroup spends on a tile's epilogue, its waits for memory included.
double epilogue_cycles(const Task& task, Slabs slabs);

OutputParams output_params(const Task& task, Slabs slabs, const Arguments& arguments);
// For Candidate::text: the kernel of this name, whose template arguments are the type, `sizes`, the
// direction and the extras. Empty if the task has no formulas.
std::function<KernelText()> text_with_formulas(const Task& task, const char* header,
                                               const char* kernel, size_t parameter_bytes,
                                               const std::string& sizes = "");

using conv::finish_sums;
using conv::partial_sums_bytes;
using conv::pixel_rows;
using conv::sums_seconds;
#endif

}  // namespace cortado::sm90
