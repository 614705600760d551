// The host's side of the epilogue (epilogue.cuh), which fprop and dgrad kernels end in.
#pragma once

#include "cuda/sm90/shared.cuh"
#include "ops/conv/formulas.cuh"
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
  formulas,  // an addend, and conv::Epilogue. NVRTC compiles these
};

// An image as rows of channels, one row a pixel.
struct PixelRows {
  char* data = nullptr;
  uint32_t pitch = 0;  // in bytes

  CORTADO_DEVICE char* at(int pixel, int byte) const {
    char* address;  // spelt out, or the compiler takes four instructions
    asm("mad.wide.u32 %0, %1, %2, %3;"
        : "=l"(address)
        : "r"(pixel), "r"(pitch), "l"(data + static_cast<uint32_t>(byte)));
    return address;
  }
};

struct OutputParams {
  PixelRows result;
  PixelRows addend;                                      // or the old result, for beta
  PixelRows images[conv::FormulaOperands::kMostImages];  // batch norm's x, or the formulas'
  PixelRows outputs[conv::FormulaOperands::kMostOutputs];
  PixelRows mask;  // fprop writes it and dgrad reads it
  const float* bias;
  const float* addend_scales;  // of each channel, in place of addend_scale
  float alpha;
  float addend_scale;
  Activation activation;
  double2* partial_sums;  // [row][channel], a row for each block that serves the channel
  int channels;
  uint32_t warp_bytes;  // of shared memory
  conv::FormulaOperands formulas;
};

// How a warp cuts its share of a tile, `blocks` x 16 rows by `columns`, into slabs of 16 rows.
struct Slabs {
  int blocks;
  int columns;

  constexpr int width() const { return columns < 64 ? columns : 64; }
  constexpr int bytes() const { return 16 * width() * 2; }
  constexpr int count() const { return blocks * columns / width(); }
  // How many slabs ahead operands are fetched. Three keep 96 KiB in flight on a multiprocessor.
  constexpr int depth() const { return count() < 3 ? count() : 3; }
};

#ifndef __CUDACC_RTC__
// Empty for an absent tensor.
PixelRows pixel_rows(const Tensor& image, const Arguments& arguments);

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
using conv::sums_seconds;
#endif

}  // namespace cortado::sm90
