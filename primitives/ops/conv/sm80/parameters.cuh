// What the sm80 engine's host side and its kernels agree on.
#pragma once

#include "ops/conv/lines.cuh"
#include "ops/conv/operands.hpp"
#include "ops/conv/output.cuh"

namespace cortado::conv::sm80 {

constexpr int kChunkBytes = 16;  // what a thread copies at once

// A block's tile, and how its warps share that.
struct Shape {
  int rows;
  int columns;
  int row_warps;
  int column_warps;
  int step_bytes;       // of depth, in one stage
  int resident;         // blocks that a multiprocessor has registers for
  bool ragged = false;  // takes any channel count, stride and alignment, through narrower accesses
  bool normalizes = false;  // has a twin that applies batch norm to x: see normalizer.cuh

  constexpr int warps() const { return row_warps * column_warps; }
  constexpr int threads() const { return warps() * kWarpSize; }
  constexpr int warp_rows() const { return rows / row_warps; }
  constexpr int warp_columns() const { return columns / column_warps; }
  // A thread's, besides its sums.
  constexpr int spare_registers() const { return (65536 / resident - rows * columns) / threads(); }
  // Whether the epilogue has the registers to start its loads before the main loop.
  constexpr bool fetches_early() const { return spare_registers() > 128; }
  constexpr int stage_bytes() const { return (rows + columns) * step_bytes; }
  // A warp's share of a stage, for its sums to leave through.
  constexpr int staging_bytes() const { return stage_bytes() / warps() / 1024 * 1024; }
};

// Pixels by channels. Steps of 64 bytes let two large tiles share 99 KiB, or Turing's 64.
constexpr Shape kImageShapes[] = {{128, 128, 2, 2, 128, 2}, {128, 128, 2, 2, 64, 2},
                                  {128, 64, 4, 1, 128, 2},  {64, 64, 4, 1, 128, 3},
                                  {128, 32, 4, 1, 64, 3},   {64, 64, 2, 2, 128, 3, true}};
// Filters by taps and channels.
constexpr Shape kFilterShapes[] = {{128, 128, 2, 2, 128, 2},
                                   {128, 128, 2, 2, 64, 2},
                                   {64, 128, 2, 2, 128, 3},
                                   {64, 64, 2, 2, 128, 4, false, true},
                                   {128, 128, 4, 2, 128, 1, false, true},
                                   {64, 64, 2, 2, 128, 3, true}};

// A source and a filter to multiply. Offsets count elements.
struct Product {
  LineMap map;
  const void* source;
  const void* plain;  // the filter, or dy in the weight gradient
  uint32_t source_group_stride;
  uint32_t filter_group_stride;
  uint32_t filter_column_stride;
  // For ragged kernels: the bytes of each operand that can be loaded at once (16, 4 or 2).
  int source_access;
  int plain_access;
};

// Of the forward pass and the data gradient.
struct ImageParams {
  Product products[2];  // their sums are added; the second has no chunks if it is absent
  Divisor column_tiles;
  Divisor groups;
  uint32_t tiles;    // of each column tile and group, over all phases
  uint32_t workers;  // the blocks that share those
  uint32_t first_sum_row;
  uint32_t columns;  // of a group
  int stages;
  // With `in_rows`, a pixel's Line holds its number, and `output` says the rest. Otherwise it holds
  // offsets, and ConvOperands does.
  bool in_rows;
  OutputParams output;
  uint2 channel_strides;  // of the result and of the addend
};

// Of the weight gradient.
struct FilterParams {
  Product product;
  Divisor row_tiles;
  Divisor column_tiles;
  Divisor groups;
  Divisor splits;
  uint32_t split_stride;
  uint32_t filters;  // of a group
  uint32_t dy_channel_stride;
  int stages;
  bool in_vectors;        // the result is f32, is not blended, and takes aligned 16-byte stores
  double2* partial_sums;  // optional: [split][filter], of dy times sums_alpha
  float sums_alpha;
};

}  // namespace cortado::conv::sm80
