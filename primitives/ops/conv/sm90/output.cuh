// The host's side of the epilogue (epilogue.cuh), which fprop and dgrad kernels end in.
#pragma once

#include "cuda/sm90/shared.cuh"
#include "ops/conv/sm90/task.hpp"

namespace cortado::sm90 {

constexpr int kConsumerWarps = 8;

// What an epilogue does besides scaling, biasing, activating and storing. It is chosen at compile
// time, because it costs registers.
enum class Extras {
  none,
  moments,   // fprop: the mean and variance of each channel
  operands,  // an addend; in dgrad also a mask and the sums of batch norm or a bias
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
  PixelRows addend;  // or the old result, for beta
  PixelRows norm_x;
  PixelRows mask;  // fprop writes it and dgrad reads it
  const float* bias;
  const float* addend_scales;  // of each channel, in place of addend_scale
  float alpha;
  float addend_scale;
  Activation activation;
  double2* partial_sums;  // [row][channel], a row for each block that serves the channel
  int channels;
  uint32_t warp_bytes;  // of shared memory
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

// Empty for an absent tensor.
PixelRows pixel_rows(const Tensor& image, const Arguments& arguments);

Extras extras_of(const Task& task);
uint32_t epilogue_warp_bytes(const Task& task, Slabs slabs);
// `rows` is the number of blocks that serve each channel.
size_t partial_sums_bytes(const Task& task, int64_t rows);
// The cycles that one warpgroup spends on a tile's epilogue, its waits for memory included.
double epilogue_cycles(const Task& task, Slabs slabs);
// What finish_sums() adds.
double sums_seconds(const Task& task);

OutputParams output_params(const Task& task, Slabs slabs, const Arguments& arguments);
// Queues the kernel that turns the partial sums into statistics or gradients, if the task has any.
void finish_sums(const Task& task, int rows, const Arguments& arguments);

}  // namespace cortado::sm90
