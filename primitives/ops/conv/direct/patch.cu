#include <cstdlib>

#include "ops/conv/direct/patch.cuh"

namespace cortado::conv::direct {

PatchAxis::PatchAxis(const ImplicitGemm& gemm, const Phase& phase, int axis) {
  const PhaseAxis& a = phase.axis[axis];
  rows = a.rows;
  taps = a.taps;
  source_size = gemm.source_size[axis];
  first_tap_place = a.tap_step < 0 && taps > 0 ? (1 - taps) * a.tap_step : 0;
  origin = a.origin - first_tap_place;
  step = a.step;
  tap_step = a.tap_step;
  first = a.first;
  spacing = a.spacing;
  filter_offset = a.filter_offset;
  filter_stride = a.filter_stride;
}

std::optional<PatchTiling> PatchTiling::choose(const ImplicitGemm& gemm,
                                               const PatchLimits& limits) {
  constexpr double kTileCost = 48;  // its barriers and the wait for its loads, counted in rows
  const Phase largest = gemm.phase(0);
  int64_t reach[kConvAxes] = {1, 1, 1};  // from a row's first tap to its last, in any phase
  for (int axis = 1; axis < kConvAxes; ++axis) {
    for (int64_t index = 0; index < gemm.phases[axis]; ++index) {
      const PhaseAxis a = gemm.phase_axis(axis, index);
      reach[axis] = std::max(reach[axis], (a.taps - 1) * std::abs(a.tap_step) + 1);
    }
  }
  const auto span = [&](int axis, int64_t rows) {
    return (rows - 1) * largest.axis[axis].step + reach[axis];
  };

  const int64_t all_h = largest.axis[1].rows;
  const int64_t all_w = largest.axis[2].rows;
  std::optional<PatchTiling> best;
  double least = 0;
  for (int64_t w = std::min<int64_t>(all_w, limits.rows); w >= 1; --w) {
    for (int64_t h = std::min(all_h, limits.rows / w); h >= 1; --h) {
      const int64_t most_images = h == all_h && w == all_w ? gemm.shape.n : 1;
      for (int64_t images = 1; images <= most_images; ++images) {
        const int64_t rows = round_up(images * h * w, limits.row_multiple);
        const int64_t slots = images * span(1, h) * span(2, w);
        if (rows > limits.rows || slots > limits.slots) break;
        const int64_t tiles = ceil_div(gemm.shape.n, images) * largest.axis[0].rows *
                              ceil_div(all_h, h) * ceil_div(all_w, w);
        const double cost =
            ceil_div(tiles, limits.workers) * (rows + slots * limits.slot_cost + kTileCost);
        if (best && cost >= least) continue;
        least = cost;
        best = {.source = PlaneStrides(gemm.source),
                .target = PlaneStrides(gemm.target),
                .addend = PlaneStrides(gemm.addend),
                .batch = static_cast<uint32_t>(gemm.shape.n),
                .images = static_cast<uint32_t>(images),
                .height = Divisor(h),
                .width = Divisor(w),
                .patch_height = Divisor(span(1, h)),
                .patch_width = Divisor(span(2, w)),
                .planes = Divisor(largest.axis[0].rows),
                .tiles_h = Divisor(ceil_div(all_h, h)),
                .tiles_w = Divisor(ceil_div(all_w, w)),
                .tiles = static_cast<uint32_t>(tiles),
                .rows = static_cast<uint32_t>(rows),
                .slots = static_cast<uint32_t>(slots)};
      }
    }
  }
  return best;
}

}  // namespace cortado::conv::direct
