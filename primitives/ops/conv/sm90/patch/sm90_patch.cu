// The `sm90_patch` engine for fprop and dgrad.
#include <algorithm>

#include "ops/conv/sm90/cost.hpp"
#include "ops/conv/sm90/patch/patch.cuh"
#include "plan/fitted.hpp"

namespace cortado::sm90 {
namespace {

// What the kernel is compiled for.
struct PatchTile {
  int columns;
  int consumers;  // warpgroups

  Slabs slabs() const { return {kJobBlocks, columns}; }
  std::string name() const { return std::to_string(columns) + (consumers > 2 ? "_by4" : ""); }
};

std::vector<PatchTile> patch_tiles(const Task& task, int result_channels) {
  std::vector<PatchTile> tiles;
  for (const int columns : patch_widths(result_channels)) tiles.push_back({columns, 2});
  // Four consumers have no registers for more columns, or for sums.
  if (result_channels <= 32 && !task.takes_sums()) tiles.push_back({tiles[0].columns, 4});
  return tiles;
}

size_t fixed_shared_bytes(const Task& task, const PatchParams& p, PatchTile tile) {
  return sanitizer_margin(64) + kPatchBarrierBytes +
         4 * tile.consumers * epilogue_warp_bytes(task, tile.slabs()) +
         p.slices * 2 * tile.columns * kUnitBytes;
}

double estimate_seconds(const Task& task, const Device& device, const PatchParams& p,
                        PatchTile tile, dim3 grid) {
  const int columns = tile.columns;
  // Products this narrow are bound by reading their operands from shared memory, 128 bytes a cycle.
  const double multiplying =
      kJobBlocks * p.slices * (fitted("patch.product_cycles", 20.7) + columns / 4.0);
  const double storing = epilogue_cycles(task, tile.slabs());
  const double loading = patch_load_cycles(p.source) + fitted("patch.load_latency_cycles", 676);
  const double shared_traffic = multiplying + (p.stage_bytes + 3 * 256 * columns) / 128.0;
  const double at_once = tile.consumers > 2 ? fitted("patch.four_consumers", 2.7) : 2;
  const double job =
      std::max({shared_traffic, (multiplying + fitted("patch.storing", 0.669) * storing) / at_once,
                (loading + multiplying) / p.stages});
  // A narrow filter is gathered an element at a time.
  const double filter = fitted("patch.filter_start_cycles", 809) +
                        p.slices * columns *
                            (p.source.narrow ? fitted("patch.narrow_filter_cycles", 7.01)
                                             : fitted("patch.filter_cycles", 1.49));
  const double start = std::max(loading, filter) + storing +
                       fitted("patch.consumer_start_cycles", 200) * (tile.consumers - 2);
  const double busy =
      ceil_div(grid.y, device.processors) * (start + job * ceil_div(p.grid.jobs, grid.x));
  const double slack =
      p.source.scattered() ? fitted("patch.scattered_copies", 1.24) : fitted("patch.slack", 1.1);
  return fitted("patch.start_seconds", 1.73e-07) + sums_seconds(task) +
         slack * overlapped(busy * cycle_seconds(device), memory_seconds(task, device));
}

std::function<KernelText()> patch_text(const Task& task, PatchTile tile) {
  return text_with_formulas(
      task, "ops/conv/sm90/patch/patch_kernel.cuh", "sm90_patch", sizeof(PatchParams),
      std::to_string(tile.columns) + ", " + std::to_string(tile.consumers) + ", ");
}

Kernel make_kernel(const Task& task, const PatchParams& planned, PatchTile tile, dim3 grid) {
  const auto find = task.x.type == DataType::bf16 ? patch_kernel<bf16> : patch_kernel<f16>;
  const auto text = patch_text(task, tile);
  const PatchKernel kernel =
      text ? load_as<PatchKernel>(text(), 90)
           : find(tile.columns, tile.consumers, task.pass == ConvPass::dgrad, extras_of(task));
  return [=](const Arguments& arguments) {
    PatchParams p = planned;
    p.source.image = pixel_rows(task.source(), arguments);
    p.filter = arguments.data<uint16_t>(task.w);
    p.output = output_params(task, tile.slabs(), arguments);
    const size_t shared_bytes = fixed_shared_bytes(task, p, tile) + p.stages * p.stage_bytes;
    launch(kernel, {grid, (tile.consumers + 2U) * kWarpgroupThreads, shared_bytes, true},
           arguments.stream, p);
    finish_sums(task, grid.x, arguments);
  };
}

}  // namespace

Offer patch(const Task& task, const Device& device) {
  PatchParams p{};
  std::vector<PlacedUnit> units;
  std::string why = obstacle(task, device, Also::narrow_x);
  if (task.second.source) why = "it takes one source";
  if (why.empty()) why = describe_patch(task, device, p, units);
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
  for (const PatchTile tile : patch_tiles(task, p.result_channels)) {
    const size_t fixed = fixed_shared_bytes(task, p, tile);
    p.column_tiles = Divisor(ceil_div(p.result_channels, tile.columns));
    const int64_t tiles = task.shape.groups * p.column_tiles.value;
    if (fixed + tile.consumers * p.stage_bytes > device.shared_bytes || tiles > 65535) continue;
    p.stages = std::min<size_t>((device.shared_bytes - fixed) / p.stage_bytes, kMostPatchStages);
    p.stages -= p.stages % tile.consumers;
    const dim3 grid(std::clamp<int64_t>(device.processors / tiles, 1, p.grid.jobs), tiles);
    offer.candidates.push_back({.config = tile.name(),
                                .seconds = estimate_seconds(task, device, p, tile, grid),
                                .workspace_bytes = partial_sums_bytes(task, grid.x),
                                .build = [=] { return make_kernel(task, p, tile, grid); },
                                .text = patch_text(task, tile)});
  }
  return offer;
}

}  // namespace cortado::sm90
