// The general engine: a tiled implicit GEMM on CUDA cores, in true FP32, for every problem.
//
// One kernel serves the three passes. The gathered operand is source[pixel.source + tap.source];
// the forward pass and the data gradient have pixels for rows and sum over taps and channels, and
// the weight gradient swaps the two. Both are kept as tables of Lines in shared memory.
//
// A block is 16 x 16 threads. A step takes 16 of the depth through shared memory while the next
// step's loads are in flight. The sums leave through shared memory too, so that stores follow the
// result's layout. At most 42 KB of shared memory.
#pragma once

#include "ops/conv/implicit_gemm.hpp"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv::general {

constexpr int kSide = 16;
constexpr int kThreads = kSide * kSide;
constexpr int kDepth = kSide;
// A sum is taken in pieces this long, since the rounding error of one chain grows with its length.
constexpr int kLongestSum = 8 * kDepth;

struct Parameters {
  ImplicitGemm gemm;
  int64_t row_tiles;
  int64_t column_tiles;
  int64_t splits;
  int64_t split_stride;
  int64_t items;
  // Which way neighbouring threads go, so that they touch neighbouring addresses.
  bool source_along_depth;
  bool plain_along_depth;
  bool result_along_rows;
};

// A pixel, or a tap and channel. Index is unsigned, so negative parts wrap and their sums do not.
template <class Index>
struct alignas(16) TileLine {
  // Stands in for a line past the end. Adding two of them still gives a place outside the source.
  static constexpr Index kOutside = Index{1} << (8 * sizeof(Index) - 2);

  Index source;
  Index place[kConvAxes];
};

template <class Index>
struct Entry {
  TileLine<Index> line;
  Index other;  // a pixel's offset in the target, or a tap's in the filter
  Index addend;
};

template <class Index>
CORTADO_DEVICE Index split_off(Index& index, int64_t size) {
  const Index remainder = index % static_cast<Index>(size);
  index /= static_cast<Index>(size);
  return remainder;
}

template <class Index>
CORTADO_DEVICE Entry<Index> pixel_entry(const ImplicitGemm& gemm, const Phase& phase, Index index) {
  Entry<Index> entry = {};
#pragma unroll
  for (int axis = kConvAxes - 1; axis >= 0; --axis) {
    const PhaseAxis& a = phase.axis[axis];
    const Index row = split_off(index, a.rows);
    entry.line.place[axis] = a.origin + row * a.step;
    entry.line.source += (a.origin + row * a.step) * gemm.source.spatial[axis];
    entry.other += (a.first + row * a.spacing) * gemm.target.spatial[axis];
    entry.addend += (a.first + row * a.spacing) * gemm.addend.spatial[axis];
  }
  entry.line.source += index * gemm.source.outer;
  entry.other += index * gemm.target.outer;
  entry.addend += index * gemm.addend.outer;
  return entry;
}

template <class Index>
CORTADO_DEVICE Entry<Index> tap_entry(const ImplicitGemm& gemm, const Phase& phase, Index index) {
  Entry<Index> entry = {};
  const Index channel = split_off(index, gemm.channels);
  entry.line.source = channel * gemm.source.channel;
  entry.other = channel * gemm.filter_channel_stride;
#pragma unroll
  for (int axis = kConvAxes - 1; axis >= 0; --axis) {
    const PhaseAxis& a = phase.axis[axis];
    const Index tap = split_off(index, a.taps);
    entry.line.place[axis] = tap * a.tap_step;
    entry.line.source += tap * a.tap_step * gemm.source.spatial[axis];
    entry.other += a.filter_offset + tap * a.filter_stride;
  }
  return entry;
}

template <class Index>
CORTADO_DEVICE Entry<Index> make_entry(const ImplicitGemm& gemm, const Phase& phase, bool is_pixel,
                                       Index index, Index end) {
  if (index >= end) return {.line = {.place = {TileLine<Index>::kOutside}}};
  return is_pixel ? pixel_entry(gemm, phase, index) : tap_entry(gemm, phase, index);
}

// Loading and converting are apart, so that nothing waits for a load until the next step.
template <class Word, class Index>
CORTADO_DEVICE uint32_t load_bits(const void* data, Index offset, bool present) {
  return present ? static_cast<const Word*>(data)[offset] : 0;
}

CORTADO_DEVICE float bits_to_float(DataType type, uint32_t bits) {
  if (type == DataType::f16) return unpack_pair<f16>(bits).x;
  return __uint_as_float(type == DataType::bf16 ? bits << 16 : bits);
}

template <class Index, int kRows, int kColumns>
struct Shared {
  static constexpr int kPad = 4;  // keeps rows 16-byte aligned and spreads them over the banks

  Phase phase;
  Entry<Index> rows[kRows];
  union {
    struct {
      alignas(16) float source[kDepth][kRows + kPad];
      alignas(16) float plain[kDepth][kColumns + kPad];  // the filter, or dy
      Entry<Index> depths[kThreads];
    } loop;
    float sums[kRows][kColumns + 1];
  };
};

// A thread's rows (or columns) come in runs of up to 4, which it reads with one access.
template <int kCount>
CORTADO_DEVICE int owned(int thread, int i) {
  constexpr int kRun = kCount < 4 ? kCount : 4;
  return i / kRun * kSide * kRun + thread * kRun + i % kRun;
}

template <class Index, int kRows, int kColumns>
class Tile {
 public:
  static constexpr int kThreadRows = kRows / kSide;
  static constexpr int kThreadColumns = kColumns / kSide;

  CORTADO_DEVICE Tile(const Parameters& p, const ConvOperands& operands,
                      Shared<Index, kRows, kColumns>& shared, Index group, Index first_column)
      : p_(p), operands_(operands), shared_(shared), group_(group), first_column_(first_column) {}

  CORTADO_DEVICE void accumulate(Index first, Index end) {
    const auto load_step = [&](Index depth) {
      const int slot = (depth - first) % kThreads;
      if (slot == 0) {  // the table's last readers have passed a barrier
        shared_.loop.depths[threadIdx.x] =
            make_entry<Index>(p_.gemm, shared_.phase, is_wgrad(), depth + threadIdx.x, end);
        __syncthreads();
      }
      if (operands_.type == DataType::f32) {
        load<uint32_t>(slot, end - depth);
      } else {
        load<uint16_t>(slot, end - depth);
      }
    };
    // Each round loads one step and multiplies the one before.
    for (Index depth = first; depth < end + kDepth; depth += kDepth) {
      if (depth < end) load_step(depth);
      if (depth != first) multiply();
      if ((depth - first) % kLongestSum == 0 || depth >= end) close_piece();
      __syncthreads();  // all have read the operands that are replaced next
      if (depth < end) stage();
      __syncthreads();
    }
  }

  CORTADO_DEVICE void store(int rows, int64_t split) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
#pragma unroll
      for (int j = 0; j < kThreadColumns; ++j) {
        shared_.sums[owned<kThreadRows>(high(), i)][owned<kThreadColumns>(low(), j)] =
            totals_[i][j];
      }
    }
    __syncthreads();
    const ImplicitGemm& gemm = p_.gemm;
#pragma unroll 2
    for (int i = threadIdx.x; i < kRows * kColumns; i += kThreads) {
      const int row = p_.result_along_rows ? i % kRows : i / kColumns;
      const int j = p_.result_along_rows ? i / kRows : i % kColumns;
      if (row >= rows || first_column_ + j >= static_cast<Index>(gemm.columns)) continue;
      const Entry<Index>& entry = shared_.rows[row];
      if (is_wgrad()) {
        store_filter(operands_, split * p_.split_stride + (entry.other + filter_column(j)),
                     shared_.sums[row][j]);
      } else {
        store_target(operands_, entry.other + target_column(j),
                     entry.addend + channel(j) * static_cast<Index>(gemm.addend.channel),
                     channel(j), shared_.sums[row][j]);
      }
    }
  }

 private:
  CORTADO_DEVICE static int low() { return threadIdx.x % kSide; }
  CORTADO_DEVICE static int high() { return threadIdx.x / kSide; }
  CORTADO_DEVICE static int depth_of(bool along_depth) { return along_depth ? low() : high(); }
  CORTADO_DEVICE static int line_of(bool along_depth) { return along_depth ? high() : low(); }
  CORTADO_DEVICE bool is_wgrad() const { return p_.gemm.pass == ConvPass::wgrad; }

  CORTADO_DEVICE Index channel(int column) const {
    return group_ * p_.gemm.columns + first_column_ + column;
  }
  CORTADO_DEVICE Index target_column(int column) const {
    return channel(column) * p_.gemm.target.channel;
  }
  CORTADO_DEVICE Index filter_column(int column) const {
    return group_ * p_.gemm.filter_group_stride +
           (first_column_ + column) * p_.gemm.filter_column_stride;
  }

  template <class Word>
  CORTADO_DEVICE void load(int slot, Index depth_left) {
    const ImplicitGemm& gemm = p_.gemm;
    const TileLine<Index> depth = shared_.loop.depths[slot + depth_of(p_.source_along_depth)].line;
    const Index start = depth.source + group_ * gemm.channels * gemm.source.channel;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const TileLine<Index> row = shared_.rows[line_of(p_.source_along_depth) + i * kSide].line;
      bool inside = true;
#pragma unroll
      for (int axis = 0; axis < kConvAxes; ++axis) {
        inside &= row.place[axis] + depth.place[axis] < static_cast<Index>(gemm.source_size[axis]);
      }
      source_bits_[i] = load_bits<Word, Index>(operands_.source, start + row.source, inside);
    }
    const int plain_depth = depth_of(p_.plain_along_depth);
    const Index other = shared_.loop.depths[slot + plain_depth].other;
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) {
      const int column = line_of(p_.plain_along_depth) + i * kSide;
      plain_bits_[i] = load_bits<Word, Index>(
          is_wgrad() ? operands_.target : operands_.filter,
          other + (is_wgrad() ? target_column(column) : filter_column(column)),
          static_cast<Index>(plain_depth) < depth_left &&
              first_column_ + column < static_cast<Index>(gemm.columns));
    }
  }

  CORTADO_DEVICE void close_piece() {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
#pragma unroll
      for (int j = 0; j < kThreadColumns; ++j) {
        totals_[i][j] += sums_[i][j];
        sums_[i][j] = 0;
      }
    }
  }

  CORTADO_DEVICE void stage() {
    float* source = &shared_.loop.source[depth_of(p_.source_along_depth)][0];
    float* plain = &shared_.loop.plain[depth_of(p_.plain_along_depth)][0];
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      source[line_of(p_.source_along_depth) + i * kSide] =
          bits_to_float(operands_.type, source_bits_[i]);
    }
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) {
      plain[line_of(p_.plain_along_depth) + i * kSide] =
          bits_to_float(operands_.type, plain_bits_[i]);
    }
  }

  template <int kCount>
  CORTADO_DEVICE static void read_owned(const float* line, int thread, float (&values)[kCount]) {
    constexpr int kRun = kCount < 4 ? kCount : 4;
#pragma unroll
    for (int i = 0; i < kCount; i += kRun) {
      const auto run = Vector<float, kRun>::load(line, owned<kCount>(thread, i));
#pragma unroll
      for (int j = 0; j < kRun; ++j) values[i + j] = run[j];
    }
  }

  CORTADO_DEVICE void multiply() {
#pragma unroll 8
    for (int depth = 0; depth < kDepth; ++depth) {
      float a[kThreadRows];
      float b[kThreadColumns];
      read_owned(shared_.loop.source[depth], high(), a);
      read_owned(shared_.loop.plain[depth], low(), b);
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
#pragma unroll
        for (int j = 0; j < kThreadColumns; ++j) sums_[i][j] += a[i] * b[j];
      }
    }
  }

  const Parameters& p_;
  const ConvOperands& operands_;
  Shared<Index, kRows, kColumns>& shared_;
  Index group_;
  Index first_column_;
  uint32_t source_bits_[kThreadRows];
  uint32_t plain_bits_[kThreadColumns];
  float sums_[kThreadRows][kThreadColumns] = {};  // of the current piece
  float totals_[kThreadRows][kThreadColumns] = {};
};

template <class Index, int kRows, int kColumns>
__global__ void __launch_bounds__(kThreads, 2)
    general_implicit_gemm(const __grid_constant__ Parameters p,
                          const __grid_constant__ ConvOperands operands) {
  __shared__ Shared<Index, kRows, kColumns> shared;
  wait_for_previous_kernel();
  const ImplicitGemm& gemm = p.gemm;
  const bool is_wgrad = gemm.pass == ConvPass::wgrad;
  for (Index item = blockIdx.x; item < static_cast<Index>(p.items); item += gridDim.x) {
    Index rest = item;
    const Index first_column = split_off(rest, p.column_tiles) * kColumns;
    const Index group = split_off(rest, gemm.shape.groups);
    const Index phase = split_off(rest, gemm.phase_count());
    const Index first_row = split_off(rest, p.row_tiles) * kRows;
    const int64_t split = rest;

    __syncthreads();  // the last item's stores have read the tables
    if (threadIdx.x < kConvAxes) {
      const int axis = threadIdx.x;
      Index index = phase;
      for (int inner = kConvAxes - 1; inner > axis; --inner) split_off(index, gemm.phases[inner]);
      shared.phase.axis[axis] = gemm.phase_axis(axis, split_off(index, gemm.phases[axis]));
    }
    __syncthreads();
    const Index pixels = gemm.shape.n * shared.phase.pixels();
    const Index taps = gemm.channels * shared.phase.taps();
    const Index rows = is_wgrad ? taps : pixels;
    const Index depth = is_wgrad ? pixels : taps;
    if (first_row >= rows) continue;
    if (threadIdx.x < kRows) {
      shared.rows[threadIdx.x] =
          make_entry<Index>(gemm, shared.phase, !is_wgrad, first_row + threadIdx.x, rows);
    }

    const int64_t steps = ceil_div(depth, kDepth);
    const Index end = steps * (split + 1) / p.splits * kDepth;
    Tile<Index, kRows, kColumns> tile(p, operands, shared, group, first_column);
    tile.accumulate(steps * split / p.splits * kDepth, end < depth ? end : depth);
    tile.store(rows - first_row < kRows ? rows - first_row : kRows, split);
  }
}

}  // namespace cortado::conv::general
