// What the tensor-core engines' epilogues are told: the result and every image beside it as rows of
// channels, one row a pixel, and what to do with each finished sum.
#pragma once

#include "ops/conv/formulas.cuh"
#ifndef __CUDACC_RTC__
#include "ops/conv/pixel_rows.hpp"
#endif

namespace cortado::conv {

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
  PixelRows addend;                                // or the old result, for beta
  PixelRows images[FormulaOperands::kMostImages];  // batch norm's x, or the formulas'
  PixelRows outputs[FormulaOperands::kMostOutputs];
  PixelRows mask;  // fprop writes it and dgrad reads it
  const float* bias;
  const float* addend_scales;  // of each channel, in place of addend_scale
  float alpha;
  float addend_scale;
  Activation activation;
  double2* partial_sums;  // [row][channel], a row for each block that serves the channel
  int channels;
  FormulaOperands formulas;
};

#ifndef __CUDACC_RTC__
// Empty for an absent tensor.
PixelRows pixel_rows(const Tensor& image, const Arguments& arguments);
// The task has no obstacle_to_output().
OutputParams output_params(const FusedTask& task, const Arguments& arguments);
#endif

}  // namespace cortado::conv
