// The inner loops, written once for any vector width. Each is inlined into a function that is
// compiled for one instruction set.
#pragma once

#include <algorithm>
#include <utility>

#include "ops/conv/cpu/kernels.hpp"

namespace cortado::conv::cpu {

template <int kLanes>
struct VectorOf {
  // An alias template would lose the attributes. The alignment makes every access an unaligned one.
  typedef float Type __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));
};

// kRows rows from `row` on. Meanwhile it fetches a cache line of `ahead` for each step of the
// depth.
template <int kLanes, int kVectors, bool kDepthwise, int kRows>
[[gnu::always_inline]] inline void multiply_rows(const Product& p, int64_t row,
                                                 const float* ahead) {
  using Vector = typename VectorOf<kLanes>::Type;
  Range depth = p.depth;
  if (p.block_depths != nullptr) {
    depth.first = std::max(depth.first, p.block_depths[row / kBlockRows].first);
    depth.end = std::min(depth.end, p.block_depths[row / kBlockRows].end);
  }
  const float* a[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) a[r] = p.a + p.row_offsets[row + r];

  Vector sums[kRows][kVectors] = {};
  const int64_t b_pitch = p.b_pitch;
  const float* b = p.b + depth.first * b_pitch;
#pragma GCC unroll 2
  for (int64_t i = depth.first; i < depth.end; ++i, b += b_pitch, ahead += kLineFloats) {
    if constexpr (!kDepthwise) __builtin_prefetch(ahead, 0, /*to the L2 cache=*/2);
    const int64_t offset = p.depth_offsets[i];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kDepthwise) {
          sums[r][v] += reinterpret_cast<const Vector*>(a[r] + offset)[v] *
                        reinterpret_cast<const Vector*>(b)[v];
        } else {
          sums[r][v] += a[r][offset] * reinterpret_cast<const Vector*>(b)[v];
        }
      }
    }
  }

  const int64_t c_pitch = p.c_pitch;
  float* const block = p.c + row * c_pitch;
  const bool accumulate = p.accumulate;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    Vector* c = reinterpret_cast<Vector*>(block + r * c_pitch);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) c[v] = accumulate ? c[v] + sums[r][v] : sums[r][v];
  }
}

template <int kLanes, int kVectors, bool kDepthwise>
[[gnu::always_inline]] inline void multiply_loop(const Product& p) {
  constexpr int kPair = 2;  // the last rows go in pairs, unless that would take a block's time
  const int64_t depth = p.depth.end - p.depth.first;
  const float* const own = p.b + p.depth.first * p.b_pitch;
  int64_t fetched = 0;
  const auto ahead = [&] {
    const int64_t at = std::exchange(fetched, fetched + depth * kLineFloats);
    return p.next_b != nullptr && at < depth * p.b_pitch ? p.next_b + at : own;
  };
  int64_t row = 0;
  for (; p.rows - row > kBlockRows - kPair; row += kBlockRows)
    multiply_rows<kLanes, kVectors, kDepthwise, kBlockRows>(p, row, ahead());
  for (; row < p.rows; row += kPair)
    multiply_rows<kLanes, kVectors, kDepthwise, kPair>(p, row, ahead());
}

// Blends whole vectors of the columns from `first` on, and leaves the rest to narrower ones.
template <int kLanes>
[[gnu::always_inline]] inline void blend_loop(const Blend b, int64_t first = 0) {
  using Vector = typename VectorOf<kLanes>::Type;
  const int64_t end = first + (b.columns - first) / kLanes * kLanes;
  const Vector zero = {};
  const Vector six = zero + 6;
  for (int64_t row = 0; first < end && row < b.rows; ++row) {
    const float* sums = b.sums + row * b.pitch;
    float* out = b.out + b.out_offsets[row];
    for (int64_t i = first; i < end; i += kLanes) {
      Vector value = b.alpha * *reinterpret_cast<const Vector*>(sums + i);
      if (b.beta != 0) value += b.beta * *reinterpret_cast<const Vector*>(out + i);
      if (b.bias != nullptr) value += *reinterpret_cast<const Vector*>(b.bias + i);
      if (b.addend != nullptr) {
        value += *reinterpret_cast<const Vector*>(b.addend + b.addend_offsets[row] + i);
      }
      if (b.activation != Activation::none) value = value < zero ? zero : value;
      if (b.activation == Activation::relu6) value = value > six ? six : value;
      *reinterpret_cast<Vector*>(out + i) = value;
    }
  }
  if constexpr (kLanes > 1) blend_loop<(kLanes > 4 ? 4 : 1)>(b, end);
}

// The table of `Isa`, a struct whose static functions wrap the loops above.
template <class Isa>
constexpr Kernels make_kernels(const char* name) {
  Kernels kernels = {
      .name = name, .lanes = Isa::kLanes, .panel_vectors = Isa::kPanelVectors, .blend = Isa::blend};
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((kernels.multiply[kIndex] = Isa::template multiply<kIndex + 1, false>), ...);
    ((kernels.multiply_depthwise[kIndex] = Isa::template multiply<kIndex + 1, true>), ...);
  }(std::make_integer_sequence<int, Isa::kPanelVectors>());
  return kernels;
}

// Vectors of any width, in whatever instructions the compiler has by default.
template <int kWidth, int kVectorsInPanel>
struct Portable {
  static constexpr int kLanes = kWidth;
  static constexpr int kPanelVectors = kVectorsInPanel;

  template <int kVectors, bool kDepthwise>
  static void multiply(const Product& p) {
    multiply_loop<kLanes, kVectors, kDepthwise>(p);
  }
  static void blend(const Blend& b) { blend_loop<kLanes>(b); }
};

}  // namespace cortado::conv::cpu
