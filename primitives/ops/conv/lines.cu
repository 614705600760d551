#include <algorithm>
#include <bit>

#include "ops/conv/lines.cuh"

namespace cortado::conv {
namespace {

// Each launch of a few phases costs its own start-up.
constexpr int64_t kMostPhasesInAll = 256;

// The width of an axis's field. No coordinate is further from a border than the padded input is
// long. An axis of one pixel needs no field.
int field_bits(const ConvShape& shape, int axis) {
  const int64_t padded = shape.input[axis] + shape.pad[axis] + shape.pad_after[axis];
  return padded == 1 ? 0 : std::bit_width(static_cast<uint64_t>(padded)) + 1;
}

Line make_line(int64_t source, int64_t place, int64_t other, int64_t extra) {
  return {static_cast<uint32_t>(source), static_cast<uint32_t>(place), static_cast<uint32_t>(other),
          static_cast<uint32_t>(extra)};
}

}  // namespace

std::string LineMap::obstacle(const ConvTask& task) {
  const ConvShape& shape = task.shape;
  if (shape.unshared) return "the filter is unshared";
  if (task.x.count() == 0 || task.y.count() == 0) return "an operand is empty";
  if (!task.has_32_bit_offsets()) return "a tensor has 2^31 elements or more";
  if (field_bits(shape, 0) + field_bits(shape, 1) + field_bits(shape, 2) > 32) {
    return "one image's coordinates do not fit 32 bits";
  }
  if (ImplicitGemm(task).phase_count() > kMostPhasesInAll) {
    return "the strides multiply to more than " + std::to_string(kMostPhasesInAll);
  }
  return "";
}

std::vector<LineMap> LineMap::cover(const ImplicitGemm& gemm, int chunk_channels,
                                    const ImplicitGemm* other) {
  const bool follows = other != nullptr && other->phase_count() > gemm.phase_count();
  const int64_t phase_count = (follows ? *other : gemm).phase_count();
  const auto phase_at = [&](int64_t index) {
    Phase phase = (follows ? *other : gemm).phase(index);
    for (PhaseAxis& a : phase.axis) {
      if (follows) a = {a.rows, 1, a.first, a.spacing, 0, a.first, a.spacing};
    }
    return phase;
  };
  LineMap common = {
      .image_step = make_line(gemm.source.outer, 0, gemm.target.outer, gemm.addend.outer),
      .channel_step = make_line(gemm.source.channel, 0, gemm.filter_channel_stride, 0),
      .channels = static_cast<uint32_t>(gemm.channels),
      .chunk_channels = static_cast<uint32_t>(chunk_channels),
      .tap_chunks = Divisor(ceil_div(gemm.channels, chunk_channels))};
  // What one pixel along each axis adds to a Line's source side, and to its target side.
  Line source_steps[kConvAxes];
  Line target_steps[kConvAxes];
  for (int axis = 0, shift = 0; axis < kConvAxes; ++axis) {
    const int bits = field_bits(gemm.shape, axis);
    const int64_t unit = bits == 0 ? 0 : int64_t{1} << shift;
    shift += bits;
    const int64_t sign = (unit << bits) / 2;
    common.signs += sign;
    common.mirror += 2 * sign + (gemm.source_size[axis] - 1) * unit;
    source_steps[axis] = make_line(gemm.source.spatial[axis], unit, 0, 0);
    target_steps[axis] = make_line(0, 0, gemm.target.spatial[axis], gemm.addend.spatial[axis]);
    const PhaseAxis a = phase_at(0).axis[axis];  // the steps are the same in every phase
    common.row_steps[axis].add(a.step, source_steps[axis]);
    common.row_steps[axis].add(a.spacing, target_steps[axis]);
    common.tap_steps[axis].add(a.tap_step, source_steps[axis]);
    common.tap_steps[axis].other = a.filter_stride;
  }

  std::vector<LineMap> maps(ceil_div(phase_count, kMostPhases), common);
  for (int64_t index = 0; index < phase_count; ++index) {
    const Phase phase = phase_at(index);
    LineMap& map = maps[index / kMostPhases];
    map.phase_count = Divisor(index % kMostPhases + 1);
    PhaseLines& lines = map.phases[index % kMostPhases];
    lines.first_pixel.place = common.signs;
    lines.pixels = gemm.shape.n * phase.pixels();
    lines.chunks = phase.taps() * common.tap_chunks.value;
    for (int axis = 0; axis < kConvAxes; ++axis) {
      const PhaseAxis& a = phase.axis[axis];
      lines.first_pixel.add(a.origin, source_steps[axis]);
      lines.first_pixel.add(a.first, target_steps[axis]);
      lines.first_tap += a.filter_offset;
      lines.rows[axis] = Divisor(a.rows);
      lines.taps[axis] = Divisor(std::max<int64_t>(a.taps, 1));
    }
  }
  return maps;
}

}  // namespace cortado::conv
