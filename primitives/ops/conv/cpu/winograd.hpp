// Winograd's method for 3x3 filters. An m x m tile of outputs needs (m + 2)^2 inputs. Inputs and
// filter are each moved into a form in which the tile takes just (m + 2)^2 multiplications for a
// pair of channels, and the sums are moved back. That is 2.25 times fewer for m = 2, and 4 times
// for m = 4, at the price of a larger filter and a few times the rounding error.
#pragma once

#include <array>

#include "ops/conv/cpu/passes.hpp"

namespace cortado::conv::cpu {

constexpr std::array<int64_t, 2> kWinogradTiles = {2, 4};

// A plain 3x3 forward convolution in f32, with channels last. They and the panels come in 16s.
bool suits_winograd(const ConvTask& task, const Panels& panels);

// Over the whole batch.
inline int64_t winograd_tiles(const ConvShape& shape, int64_t tile) {
  return shape.n * ceil_div(shape.output[1], tile) * ceil_div(shape.output[2], tile);
}

// Writes [panel][(tile + 2)^2][channel][column].
void pack_for_winograd(const ImplicitGemm& gemm, const Panels& panels, const float* w, int64_t tile,
                       float* packed);
// `operands.filter` is packed so.
void run_winograd(const ImplicitGemm& gemm, const ConvOperands& operands, const Kernels& kernels,
                  int64_t tile);

}  // namespace cortado::conv::cpu
