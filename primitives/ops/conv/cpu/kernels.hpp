// The CPU engine's inner loops, as a table for each instruction set.
#pragma once

#include <cstdint>

#include "cortado/problem.hpp"
#include "runtime/parallel.hpp"

namespace cortado::conv::cpu {

// Rows of sums that stay in registers. With two vectors a row that is 12 of AVX2's 16 registers,
// and with four it is 24 of AVX-512's 32.
constexpr int kBlockRows = 6;
constexpr int kMaxPanelVectors = 4;
constexpr int kLineFloats = 16;  // in a cache line

struct Range {
  int64_t first = 0;
  int64_t end = 0;
};

// c[row][column] (+)= sum over i in `depth` of a[row_offsets[row] + depth_offsets[i]] *
// b[i][column]
//
// Two tables of offsets into a patch of the image stand for the im2col matrix, and swapping them
// transposes it. So this one loop serves all three passes.
struct Product {
  const float* a;
  const int64_t* row_offsets;  // the table and c have room for a whole last block of rows
  int64_t rows;
  const int64_t* depth_offsets;
  Range depth;
  const Range* block_depths;  // optional: for each block of rows, a is zero outside this range
  const float* b;
  int64_t b_pitch;
  float* c;
  int64_t c_pitch;
  bool accumulate;
  const float* next_b;  // optional: as many rows of b again, which are wanted next
};

// out[out_offsets[row] + column] = activation(alpha * sums[row][column] + beta * out + bias +
// addend)
struct Blend {
  const float* sums;
  int64_t pitch;
  int64_t rows;
  int64_t columns;
  float* out;
  const int64_t* out_offsets;
  const float* addend;  // optional, as is bias
  const int64_t* addend_offsets;
  const float* bias;
  float alpha;
  float beta;
  Activation activation;
};

struct Kernels {
  const char* name;
  int lanes;
  int panel_vectors;  // the most vectors of columns that one call covers
  // Indexed by the number of vectors, less one. In the depthwise form each column has its own
  // element of a, `column` floats further on.
  void (*multiply[kMaxPanelVectors])(const Product&);
  void (*multiply_depthwise[kMaxPanelVectors])(const Product&);
  void (*blend)(const Blend&);
};

const Kernels& kernels_for(CpuIsa isa);

}  // namespace cortado::conv::cpu
