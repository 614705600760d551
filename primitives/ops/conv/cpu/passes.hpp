// The CPU engine's passes, and what they share.
#pragma once

#include <algorithm>
#include <atomic>

#include "ops/conv/cpu/patch.hpp"
#include "ops/conv/operands.hpp"

namespace cortado::conv::cpu {

// The forward pass or the data gradient.
void run_image_pass(const ImplicitGemm& gemm, const ConvOperands& operands, const Kernels& kernels);
void run_filter_pass(const ImplicitGemm& gemm, const ConvOperands& operands,
                     const Kernels& kernels);

// How the channels map onto the inner loops. Columns come in panels, as many as one call covers. A
// depthwise layer has too few columns a group to fill a vector, so its groups become the columns.
struct Panels {
  Panels(const ImplicitGemm& gemm, const Kernels& table)
      : kernels(table),
        depthwise(gemm.channels == 1 && gemm.columns == 1 && gemm.shape.groups > 1),
        groups(depthwise ? 1 : gemm.shape.groups),
        columns(depthwise ? gemm.shape.groups : gemm.columns),
        filter_column_stride(depthwise ? gemm.filter_group_stride : gemm.filter_column_stride),
        width(
            std::min<int64_t>(round_up(columns, table.lanes), table.lanes * table.panel_vectors)) {}

  // Over all groups.
  int64_t count() const { return groups * ceil_div(columns, width); }
  // The share of the vectors' lanes that hold a column.
  double lanes_used() const {
    return static_cast<double>(columns) / static_cast<double>(round_up(columns, kernels.lanes));
  }
  // How deep a piece of a filter's panel should be. Besides the cache, rounding limits it: the
  // error of one chain of sums grows with its length.
  int64_t filter_piece() const {
    constexpr int64_t kPieceFloats = 5 << 10, kLongestSum = 160;
    return std::min(kPieceFloats / width, kLongestSum);
  }

  // Multiplies by `count` columns, whose panels of b are `panel_pitch` floats apart. The depth is
  // taken in pieces of about `piece`, so that a panel stays in the L1 cache while the rows go by.
  // With `whole.next_b`, each piece is fetched while the one before it is used.
  void multiply(const Product& whole, int64_t count, int64_t panel_pitch, int64_t piece) const {
    const int64_t depth = whole.depth.end;
    const int64_t pieces = std::max<int64_t>(ceil_div(depth, piece), 1);
    Product part = whole;
    for (int64_t i = 0; i < pieces; ++i, part.accumulate = true) {
      part.depth = {depth * i / pieces, depth * (i + 1) / pieces};
      for (int64_t column = 0; column < count; column += width) {
        part.a = whole.a + (depthwise ? column : 0);
        part.b = whole.b + column / width * panel_pitch;
        part.c = whole.c + column;
        if (whole.next_b != nullptr) {
          part.next_b = column + width < count ? part.b + panel_pitch + part.depth.first * width
                        : i + 1 < pieces       ? whole.b + part.depth.end * width
                                               : whole.next_b;
        }
        const int64_t vectors = ceil_div(std::min(width, count - column), kernels.lanes);
        (depthwise ? kernels.multiply_depthwise : kernels.multiply)[vectors - 1](part);
      }
    }
  }

  const Kernels& kernels;
  bool depthwise;
  int64_t groups;
  int64_t columns;
  int64_t filter_column_stride;
  int64_t width;
};

// Writes a phase's filter as [group][panel][tap][channel][column].
void pack_filter(const ImplicitGemm& gemm, const Phase& phase, const Panels& panels, DataType type,
                 const void* w, float* packed);
// The image pass of one phase, where `operands.filter` is packed so already.
void run_packed_pass(const ImplicitGemm& gemm, const ConvOperands& operands,
                     const Kernels& kernels);

// Where a tap of the phase lies in the filter.
inline int64_t filter_tap_offset(const Phase& phase, int64_t tap) {
  int64_t offset = 0;
  for (int axis = kConvAxes - 1; axis >= 0; --axis) {
    const PhaseAxis& a = phase.axis[axis];
    offset += a.filter_offset + tap % a.taps * a.filter_stride;
    tap /= a.taps;
  }
  return offset;
}

// Each thread makes a worker, and runs its own stretch of the items, whose data neighbours share.
// Then it helps with the others' stretches, so a slow core does less.
template <class MakeWorker>
void share_items(int64_t items, MakeWorker make_worker) {
  struct alignas(kLineFloats * sizeof(float)) Stretch {
    std::atomic<int64_t> taken = 0;
  };
  const int64_t threads = std::min<int64_t>(items, cpu_threads());
  std::vector<Stretch> stretches(threads);
  parallel_for(threads, 1, [&](int64_t thread, int64_t) {
    auto worker = make_worker();
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (thread + turn) % threads;
      const int64_t first = items * owner / threads, end = items * (owner + 1) / threads;
      for (int64_t item = 0; (item = first + stretches[owner].taken++) < end;) worker.run(item);
    }
  });
}

}  // namespace cortado::conv::cpu
