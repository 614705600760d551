// The `sm90_patch` engine for fprop and dgrad.
#include <algorithm>

#include "ops/conv/sm90/cost.hpp"
#include "ops/conv/sm90/patch/patch.cuh"
#include "plan/fitted.hpp"

namespace cortado::sm90 {
namespace {

size_t fixed_shared_bytes(const Task& task, const PatchParams& p, int columns) {
  return sanitizer_margin(64) + kPatchBarrierBytes +
         kConsumerWarps * epilogue_warp_bytes(task, {kJobBlocks, columns}) +
         p.slices * 2 * columns * kUnitBytes;
}

double estimate_seconds(const Task& task, const Device& device, const PatchParams& p, int columns,
                        dim3 grid) {
  // Products this narrow are bound by reading their operands from shared memory, 128 bytes a cycle.
  const double multiplying =
      kJobBlocks * p.slices * (fitted("patch.product_cycles", 20.7) + columns / 4.0);
  const double storing = epilogue_cycles(task, {kJobBlocks, columns});
  const double loading = patch_load_cycles(p.source) + fitted("patch.load_latency_cycles", 676);
  const double shared_traffic = multiplying + (p.stage_bytes + 3 * 256 * columns) / 128.0;
  const double job =
      std::max({shared_traffic, (multiplying + fitted("patch.storing", 0.669) * storing) / 2,
                (loading + multiplying) / p.stages});
  // A narrow filter is gathered an element at a time.
  const double filter = fitted("patch.filter_start_cycles", 809) +
                        p.slices * columns *
                            (p.source.narrow ? fitted("patch.narrow_filter_cycles", 7.01)
                                             : fitted("patch.filter_cycles", 1.49));
  const double start = std::max(loading, filter) + storing;
  const double busy =
      ceil_div(grid.y, device.processors) * (start + job * ceil_div(p.grid.jobs, grid.x));
  const double slack =
      p.source.narrow
          ? 1
          : fitted("patch.scattered_copies", 1.24);  // wide patches are copied in scattered pieces
  return fitted("patch.start_seconds", 1.73e-07) + sums_seconds(task) +
         slack * overlapped(busy * cycle_seconds(device), memory_seconds(task, device));
}

std::function<KernelText()> patch_text(const Task& task, int columns) {
  return text_with_formulas(task, "ops/conv/sm90/patch/patch_kernel.cuh", "sm90_patch",
                            sizeof(PatchParams), std::to_string(columns) + ", ");
}

Kernel make_kernel(const Task& task, const PatchParams& planned, int columns, dim3 grid) {
  const auto find = task.x.type == DataType::bf16 ? patch_kernel<bf16> : patch_kernel<f16>;
  const auto text = patch_text(task, columns);
  const PatchKernel kernel = text ? load_as<PatchKernel>(text(), 90)
                                  : find(columns, task.pass == ConvPass::dgrad, extras_of(task));
  return [=](const Arguments& arguments) {
    PatchParams p = planned;
    p.source.image = pixel_rows(task.source(), arguments);
    p.filter = arguments.data<uint16_t>(task.w);
    p.output = output_params(task, {kJobBlocks, columns}, arguments);
    const size_t shared_bytes = fixed_shared_bytes(task, p, columns) + p.stages * p.stage_bytes;
    launch(kernel, {grid, kPatchThreads, shared_bytes, true}, arguments.stream, p);
    finish_sums(task, grid.x, arguments);
  };
}

}  // namespace

Offer patch(const Task& task, const Device& device) {
  PatchParams p{};
  std::vector<PlacedUnit> units;
  std::string why = obstacle(task, device, Also::narrow_x);
  if (task.second.source) why = "it takes one source";
  if (why.empty()) why = describe_patch(task, p, units);
  if (!why.empty()) return decline(why);

  // A slice is two units, and the descriptor's stride between them cannot be negative. An odd last
  // unit is paired with itself and a filter of zeros.
  std::ranges::sort(units, {}, &PlacedUnit::offset);
  if (units.size() % 2 != 0) units.push_back({.offset = units.back().offset});
  p.slices = units.size() / 2;
  for (size_t i = 0; i < units.size(); ++i) p.units[i] = units[i].unit;
  for (int slice = 0; slice < p.slices; ++slice) {
    const uint32_t offset = units[2 * slice].offset;
    p.slice_offsets[slice] =
        offset / kUnitBytes | (units[2 * slice + 1].offset - offset) / kUnitBytes << 16;
  }
  p.stage_bytes = kJobBlocks * p.source.bytes();

  Offer offer{.declined = "the filter and two patches do not fit in shared memory"};
  for (const int columns : patch_widths(p.result_channels)) {
    const size_t fixed = fixed_shared_bytes(task, p, columns);
    p.column_tiles = Divisor(ceil_div(p.result_channels, columns));
    const int64_t tiles = task.shape.groups * p.column_tiles.value;
    if (fixed + 2 * p.stage_bytes > device.shared_bytes || tiles > 65535) continue;
    p.stages = std::min<size_t>((device.shared_bytes - fixed) / p.stage_bytes / 2 * 2, 8);
    const dim3 grid(std::clamp<int64_t>(device.processors / tiles, 1, p.grid.jobs), tiles);
    offer.candidates.push_back({.config = std::to_string(columns),
                                .seconds = estimate_seconds(task, device, p, columns, grid),
                                .workspace_bytes = partial_sums_bytes(task, grid.x),
                                .build = [=] { return make_kernel(task, p, columns, grid); },
                                .text = patch_text(task, columns)});
  }
  return offer;
}

}  // namespace cortado::sm90
