// Works out the patch of a problem, and where each part of the filter meets it.
#include <algorithm>
#include <numeric>

#include "ops/conv/sm90/patch/patch.cuh"
#include "ops/conv/sm90/sliding.hpp"
#include "plan/fitted.hpp"

namespace cortado::sm90 {

std::string describe_patch(const Task& task, const Device& device, PatchCommon& p,
                           std::vector<PlacedUnit>& units) {
  const ConvShape& shape = task.shape;
  const bool backward = task.pass == ConvPass::dgrad;
  if (shape.axes == 3) return "it takes one or two spatial axes";
  if (backward && (shape.stride[1] > 1 || shape.stride[2] > 1))
    return "its data gradient takes stride 1";
  for (int axis = 1; axis < kConvAxes; ++axis) {
    if (std::max({shape.stride[axis], shape.dilation[axis], shape.filter[axis], shape.pad[axis],
                  shape.pad_after[axis]}) > 128 ||
        shape.input[axis] > (1 << 24)) {
      return "the patch would be too large";
    }
  }
  const auto [source_size, result_size, reach, first, source_channels, result_channels, reversed] =
      Sliding(task);

  p.grid = {.across = Divisor(ceil_div(result_size[2], kBlockSide)),
            .down = Divisor(ceil_div(result_size[1], kBlockSide)),
            .height = static_cast<int>(result_size[1]),
            .width = static_cast<int>(result_size[2])};
  p.grid.blocks = shape.n * p.grid.across.value * p.grid.down.value;
  p.grid.jobs = ceil_div(p.grid.blocks, kJobBlocks);
  p.tap_step = reversed ? -1 : 1;
  p.taps = shape.taps();
  p.result_channels = result_channels;

  PatchLayout& layout = p.source;
  layout.height = source_size[1];
  layout.width = source_size[2];
  layout.channels = source_channels;
  layout.stride_h = shape.stride[1];
  layout.stride_w = shape.stride[2];
  layout.first_h = first[1];
  layout.narrow = layout.channels < 8;
  layout.unit_pixels = layout.narrow && shape.dilation[2] == 1 ? 8 / layout.channels : 1;
  layout.rows = (kBlockSide - 1) * layout.stride_h + reach[1] + 1;
  layout.octets = Divisor(ceil_div(layout.channels, 8));
  const int unit_step = layout.unit_pixels * shape.dilation[2];  // in pixels, along a filter row
  layout.phase_step = std::gcd(unit_step, layout.stride_w);
  const auto even = [&](int pixels) { return pixels * layout.channels % 2 == 0; };
  layout.paired = layout.narrow && task.x.alignment() >= 4 && even(layout.width) &&
                  even(layout.phase_step) && even(layout.unit_pixels);
  // A pixel with no tap, put before each filter row, moves the units to even addresses.
  const int lead = layout.paired && !even(first[2]) ? 1 : 0;
  layout.first_w = first[2] - lead;
  const int row_units = ceil_div(lead + shape.filter[2], layout.unit_pixels);
  if (row_units * shape.filter[1] * layout.octets.value > kMaxUnits)
    return "the filter is too large to keep on the chip";
  const int last_start = (row_units - 1) * unit_step;
  layout.phases =
      Divisor(std::min(layout.stride_w, last_start + layout.phase_step) / layout.phase_step);
  layout.columns = Divisor(kBlockSide + last_start / layout.stride_w);
  // Eight lanes store at once: all octets of a few pixels. These planes keep them to different
  // banks.
  const int pixels_at_once = layout.octets.value == 2 ? 4 : layout.octets.value == 4 ? 2 : 1;
  layout.plane_bytes =
      (ceil_div(layout.columns.value, pixels_at_once) | 1) * pixels_at_once * kUnitBytes;
  // Registers pay where a block has jobs enough to hide their rounds. From the third round on, a
  // producer keeps up only if they hit L2 (H200, 3x3 filters of 16 to 128 channels).
  const bool steady = p.grid.jobs * shape.groups >= 4 * int64_t{device.processors};
  layout.by_registers =
      layout.narrow ? !layout.paired : steady && layout.rows <= kPatchRowsInFlight;
  const bool dense = task.source().strides.back() <= 2 * layout.channels;
  if (layout.by_registers && !layout.narrow && layout.rounds() > 2 && dense && shape.groups == 1)
    layout.prefetched_pixels = (kBlockSide - 1) * layout.stride_w + reach[2] + 1;

  for (int t = 0; t < row_units; ++t) {
    const int first_tap = t * layout.unit_pixels - lead;
    const int phase = t * unit_step % layout.stride_w / layout.phase_step;
    uint8_t pixels = 0;
    for (int i = 0; i < layout.unit_pixels; ++i)
      pixels |= (first_tap + i >= 0 && first_tap + i < shape.filter[2]) << i;
    for (int r = 0; r < shape.filter[1]; ++r) {
      const int tap = r * shape.filter[2] + first_tap;
      const uint32_t row_start = (phase * layout.rows + r * shape.dilation[1]) * layout.row_bytes();
      for (uint32_t octet = 0; octet < layout.octets.value; ++octet) {
        units.push_back({{static_cast<int16_t>(reversed ? p.taps - 1 - tap : tap),
                          static_cast<uint8_t>(octet), pixels},
                         row_start + octet * layout.plane_bytes +
                             t * unit_step / layout.stride_w * kUnitBytes});
      }
    }
  }
  if (layout.octets.value > 255 ||
      double{1} * layout.phases.value * layout.rows * layout.row_bytes() > (1 << 16)) {
    return "the patch would be too large";
  }
  return "";
}

std::vector<int> patch_widths(int result_channels) {
  if (result_channels <= 16) return {16};
  return result_channels <= 32 ? std::vector{32, 16} : std::vector{64, 32};
}

double patch_load_cycles(const PatchLayout& layout) {
  const double rows = layout.by_registers ? fitted("patch.batch_cycles", 700) *
                                                ceil_div(layout.rows, kPatchRowsInFlight)
                                          : fitted("patch.row_cycles", 18.9) * layout.rows;
  return layout.rounds() * (fitted("patch.round_cycles", 340) + rows);
}

}  // namespace cortado::sm90
