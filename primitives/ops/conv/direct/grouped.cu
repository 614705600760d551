// Which small groups the kernels take, how they are tiled, and what they would cost.
#include <bit>

#include "ops/conv/cost.hpp"
#include "ops/conv/direct/direct.hpp"
#include "ops/conv/direct/grouped_kernel.cuh"
#include "ops/conv/split.hpp"

namespace cortado::conv::direct {
namespace {

Taps list_taps(const ImplicitGemm& gemm, int64_t index, const PatchTiling& tiling, int pitch) {
  Taps taps = {.phase = PatchPhase(gemm, index)};
  const PatchAxis& h = taps.phase.h;
  const PatchAxis& w = taps.phase.w;
  for (int r = 0; r < h.taps; ++r) {
    for (int s = 0; s < w.taps; ++s, ++taps.count) {
      taps.patch_offset[taps.count] =
          (h.tap_place(r) * tiling.patch_width.value + w.tap_place(s)) * pitch;
      taps.filter_offset[taps.count] = h.tap_offset(r) + w.tap_offset(s);
    }
  }
  return taps;
}

auto select_kernel(const ConvTask& task, int span) {
  return dispatch_floating(task.x.type, [&]<class T>(T) {
    if (task.pass == ConvPass::wgrad)
      return span == 16 ? grouped_filter<T, 16> : grouped_filter<T, 32>;
    return span == 16 ? grouped_image<T, 16> : grouped_image<T, 32>;
  });
}

std::string obstacle(const ConvTask& task, const ImplicitGemm& gemm) {
  const ConvShape& shape = task.shape;

  if (gemm.channels != gemm.columns || gemm.channels > 32 ||
      !std::has_single_bit(static_cast<uint64_t>(gemm.channels))) {
    return "groups must have 1, 2, 4, 8, 16 or 32 channels, in and out alike";
  }
  if (shape.c % kWarpChannels != 0) return "small groups need a multiple of 16 channels in all";
  if (!is_planar(shape) || shape.taps() > kMostTaps || gemm.phase_count() > kMostPhases) {
    return "small groups take two spatial axes, 9 taps and a data gradient of stride 2 at most";
  }
  for (const Tensor* image : {&task.x, &task.y, &task.addend}) {
    if (!moves_in_vectors(*image, shape.c, 16 / size_of(task.x.type))) {
      return "the channels do not come in aligned runs of 16 bytes";
    }
  }
  return "";
}

}  // namespace

Offer offer_grouped(const ConvTask& task, const Device& device) {
  const ImplicitGemm gemm(task);
  if (std::string reason = obstacle(task, gemm); !reason.empty()) return decline(reason);
  const bool is_wgrad = task.pass == ConvPass::wgrad;
  const int element_bytes = size_of(task.x.type);
  const int span = std::max<int>(gemm.channels, kWarpChannels);
  const int pitch = pixel_pitch(element_bytes, is_wgrad);
  const int resident = planned_resident(element_bytes, span);
  const int spare_slots = element_bytes == 2 && resident == 2 ? 100 : 0;
  const int64_t slabs = ceil_div(gemm.shape.c, kSlab);
  const int64_t kinds = slabs * gemm.phase_count();
  const int64_t slots = resident * device.processors;
  const std::optional<PatchTiling> tiling = PatchTiling::choose(
      gemm, {.rows = is_wgrad ? 112 : 256,
             .row_multiple = 16,
             .slots = (is_wgrad ? (element_bytes == 2 ? 216 : 190) : 340) + spare_slots,
             .slot_cost = 0.7,
             .workers = std::max<int64_t>(slots / kinds, 1)});
  if (!tiling) return decline("the filter's span does not fit shared memory");
  int64_t workers = count_workers(tiling->tiles, kinds, slots);
  if (is_wgrad) workers = std::min(workers, most_splits(task));

  const SplitTask split(task, is_wgrad ? workers : 1);
  GroupedParams p = {
      .tiling = *tiling,
      .slabs = Divisor(slabs),
      .phase_count = Divisor(gemm.phase_count()),
      .workers = static_cast<uint32_t>(workers),
      .channels = static_cast<uint32_t>(gemm.shape.c),
      .group_shift = static_cast<uint32_t>(std::countr_zero(static_cast<uint64_t>(gemm.channels))),
      .split_stride = static_cast<uint32_t>(split.stride()),
      .filter_group_stride = static_cast<uint32_t>(split.gemm().filter_group_stride),
      .filter_column_stride = static_cast<uint32_t>(split.gemm().filter_column_stride),
      .filter_channel_stride = static_cast<uint32_t>(split.gemm().filter_channel_stride)};
  for (int64_t i = 0; i < gemm.phase_count(); ++i)
    p.phases[i] = list_taps(split.gemm(), i, *tiling, pitch);
  const Launch how = {.grid = static_cast<unsigned>(kinds * workers),
                      .block = kGroupedThreads,
                      .shared_bytes = tiling->rows * sizeof(PatchRow) +
                                      (tiling->slots + (is_wgrad ? tiling->rows : 0)) * pitch,
                      .early = true};
  constexpr size_t kStaticBytes = 10 << 10;
  if (how.shared_bytes + (is_wgrad ? kStaticBytes : 0) > device.shared_bytes) {
    return decline("the patch does not fit shared memory");
  }
  const auto ahead = select_kernel(task, span);

  // Shared memory is the limit. It moves a pixel's 16-bit slab in 1.6 cycles (H100, ResNeXt-50).
  const double taps = is_wgrad ? kMostTaps : 1.0 * gemm.shape.taps() / gemm.phase_count();
  const double tile_seconds = 1.6 * (tiling->rows * (taps * span / 16 + 4) + 2 * tiling->slots) *
                              element_bytes / 2 * cycle_seconds(device);
  const double rounds = ceil_div(tiling->tiles, workers);
  const double seconds =
      launch_seconds({.blocks = 1.0 * kinds * workers,
                      .resident = resident_blocks(device, how.shared_bytes, resident),
                      .busy_seconds = rounds * tile_seconds,
                      .latency_seconds = 3e-6 + rounds * (1.5e-6 + 1.5 * tile_seconds),
                      .bytes = split.bytes()},
                     device);
  return {.candidates = {split.candidate(
              "grouped", seconds, device,
              NamedKernel<GroupedParams>{ahead, "ops/conv/direct/grouped_kernel.cuh",
                                         instance("direct::grouped_image", task.x.type, span)},
              [=](auto kernel, const ConvOperands& operands, const Arguments& arguments) {
                launch(kernel, how, arguments.stream, p, operands);
              })}};
}

}  // namespace cortado::conv::direct
