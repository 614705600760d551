// What the sm80 engine's host side and its kernels agree on.
#pragma once

#ifndef __CUDACC_RTC__
#include <span>
#endif

#include "ops/conv/lines.cuh"
#include "ops/conv/operands.hpp"

namespace cortado::conv::sm80 {

constexpr int kChunkBytes = 16;  // what a thread copies at once
constexpr int kStepBytes = 128;  // of depth, in one stage

// Offsets count elements.
struct Parameters {
  LineMap map;
  Divisor column_tiles;
  Divisor groups;
  Divisor row_tiles;
  Divisor splits;
  uint32_t split_stride;
  uint32_t columns;
  uint32_t source_group_stride;
  uint32_t filter_group_stride;
  uint32_t filter_column_stride;
  uint32_t target_column_stride;
  uint32_t addend_column_stride;
  // For ragged kernels: the bytes of the gathered and of the plain operand that can be loaded at
  // once (16, 4 or 2), and whether the target can be stored in whole chunks.
  int source_access;
  int plain_access;
  bool target_in_chunks;
};

#ifndef __CUDACC_RTC__
struct Variant {
  int rows;
  int columns;
  int threads;
  int resident;  // blocks that a multiprocessor has registers for
  bool ragged;   // takes any channel count, stride and alignment, through narrower accesses
  size_t shared_bytes;
  void (*kernel)(Parameters, ConvOperands);
  int row_warps;
  int stages;
};

// Those for a card that allows a block this much shared memory. Each type's kernels are compiled in
// a file of their own.
template <class T>
std::span<const Variant> variants(ConvPass pass, size_t shared_bytes);
#endif

}  // namespace cortado::conv::sm80
