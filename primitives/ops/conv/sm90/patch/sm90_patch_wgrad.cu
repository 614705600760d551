// The `sm90_patch` engine for wgrad.
#include <algorithm>

#include "ops/conv/sm90/cost.hpp"
#include "ops/conv/sm90/patch/patch.cuh"
#include "plan/fitted.hpp"

namespace cortado::sm90 {
namespace {

constexpr int kBundleUnits = 8;

__global__ void __launch_bounds__(kMergeThreads, 1)
    merge_patch_wgrad(const __grid_constant__ PatchWgradParams p, int columns, uint32_t slots) {
  wait_for_previous_kernel();
  const uint32_t quads = p.block_bundles * columns / 8 * kWarpgroupThreads;
  const uint32_t element = blockIdx.x * blockDim.x + threadIdx.x;
  const float4 sums = merge_slots(p.partial + blockIdx.y * slots * quads + element, quads, slots);
  if (threadIdx.y > 0) return;

  uint32_t group = blockIdx.y;
  const int thread = element % kWarpgroupThreads;
  const int quad = element / kWarpgroupThreads;
  const int bundle = p.bundle_sets.split(group) * p.block_bundles + quad / (columns / 8);
  const int k = p.column_tiles.split(group) * columns + quad % (columns / 8) * 8 + thread % 4 * 2;
  if (k >= p.result_channels) return;
  const int filter_row = p.taps * p.source.channels;
  const float values[2][2] = {{sums.x, sums.y}, {sums.z, sums.w}};
  for (int half = 0; half < 2; ++half) {
    const FilterUnit unit = p.units[bundle * kBundleUnits + thread / kWarpSize * 2 + half];
    const int at = unit.element(p.source, p.tap_step, thread % kWarpSize / 4);
    for (int i = 0; i < 2 && at >= 0; ++i) {
      p.dw.store((group * p.result_channels + k + i) * filter_row + at, values[half][i]);
    }
  }
}

// Gathers runs of evenly spaced units into bundles. Returns their number, or 0 if too many.
int bundle_units(const std::vector<PlacedUnit>& units, PatchWgradParams& p) {
  int bundles = 0;
  for (size_t next = 0; next < units.size(); ++bundles) {
    if (bundles == kMaxUnits / kBundleUnits) return 0;
    const uint32_t offset = units[next].offset;
    const bool rising = next + 1 < units.size() && units[next + 1].offset > offset;
    const uint32_t stride = rising ? units[next + 1].offset - offset : 0;
    p.bundle_offsets[bundles] = offset;
    p.bundle_strides[bundles] = stride;
    for (int i = 0;
         i < kBundleUnits && next < units.size() && units[next].offset == offset + i * stride;
         ++i) {
      p.units[bundles * kBundleUnits + i] = units[next++].unit;
    }
  }
  return bundles;
}

// How far past its stage a short bundle reads.
size_t overrun_bytes(const PatchWgradParams& p) {
  return sanitizer_margin(64) +
         (kBundleUnits - 1) * size_t{*std::ranges::max_element(p.bundle_strides)};
}

size_t partial_bytes(const PatchWgradParams& p, int columns, dim3 grid) {
  return sizeof(float) * grid.x * grid.y * p.block_bundles * 64 * columns;
}

double estimate_wgrad_seconds(const Task& task, const Device& device, const PatchWgradParams& p,
                              int columns, dim3 grid) {
  const double multiplying =
      kJobBlocks * 4 * p.block_bundles * (fitted("patch.product_cycles", 20.7) + columns / 4.0);
  const double loading = patch_load_cycles(p.source) +
                         fitted("patch_wgrad.column_cycles", 23) * columns +
                         fitted("patch.load_latency_cycles", 676);
  const double job =
      std::max(multiplying + p.stage_bytes / 128.0, (loading + multiplying) / p.stages);
  const double ends =
      loading + p.block_bundles * 64 * columns / fitted("patch_wgrad.sums_a_cycle", 22.9);
  const double busy =
      ceil_div(grid.y, device.processors) * (ends + job * ceil_div(p.grid.jobs, grid.x));
  const double slack = p.source.scattered() ? 1 : fitted("patch_wgrad.unscattered", 0.88);
  return merge_seconds(partial_bytes(p, columns, grid), device) +
         slack *
             overlapped(fitted("patch_wgrad.busy", 1.1) * busy * cycle_seconds(device),
                        fitted("patch_wgrad.bytes", 1.85) * task.bytes() / device.bytes_per_second);
}

Kernel make_wgrad_kernel(const Task& task, const PatchWgradParams& planned, int columns,
                         dim3 grid) {
  const auto find =
      task.x.type == DataType::bf16 ? patch_wgrad_kernel<bf16> : patch_wgrad_kernel<f16>;
  const PatchWgradKernel kernel = find(columns, planned.block_bundles / planned.warpgroups);
  return [=](const Arguments& arguments) {
    PatchWgradParams p = planned;
    p.source.image = pixel_rows(task.x, arguments);
    p.dy = pixel_rows(task.y, arguments);
    p.dw = FilterGradient::of(task, arguments);
    p.partial = static_cast<float4*>(arguments.workspace);
    const size_t shared_bytes = kPatchBarrierBytes + p.stages * p.stage_bytes + overrun_bytes(p);
    launch(kernel,
           {grid, p.warpgroups * kWarpgroupThreads + p.stages * kWarpSize, shared_bytes, true},
           arguments.stream, p);
    const dim3 block = merge_block(grid.x);
    const dim3 merge_grid(p.block_bundles * columns / 8 * kWarpgroupThreads / block.x, grid.y);
    launch(merge_patch_wgrad, {.grid = merge_grid, .block = block, .early = true}, arguments.stream,
           p, columns, grid.x);
  };
}

}  // namespace

Offer patch_wgrad(const Task& task, const Device& device) {
  PatchWgradParams p{};
  std::vector<PlacedUnit> units;
  std::string why = obstacle(task, device, Also::narrow_x);
  if (task.has_ready_forms()) why = "it neither sums dy nor normalises x";
  if (why.empty()) why = describe_patch(task, device, p, units);
  if (!why.empty()) return decline(why);
  const int bundles = bundle_units(units, p);
  if (bundles == 0) return decline("the filter has too many separate parts");

  // The fewest thread blocks that hold the bundles, each with as few idle ones as may be.
  p.bundle_sets = Divisor(ceil_div(bundles, 9));
  const int wanted = ceil_div(bundles, p.bundle_sets.value);
  p.warpgroups = ceil_div(wanted, 3);
  p.block_bundles = p.warpgroups * std::max(ceil_div(wanted, p.warpgroups), 2);

  p.stage_bytes = round_up(kJobBlocks * (p.source.bytes() + kDyBlockBytes), 1024);

  Offer offer{.declined = "its stages or partial sums would be too large"};
  for (const int columns : patch_widths(p.result_channels)) {
    p.column_tiles = Divisor(ceil_div(p.result_channels, columns));
    const size_t fixed = kPatchBarrierBytes + overrun_bytes(p);
    const int64_t tiles = task.shape.groups * p.column_tiles.value * p.bundle_sets.value;
    if (fixed + 2 * p.stage_bytes > device.shared_bytes || tiles > 65535) continue;
    const size_t producers = std::min(
        (kPatchWgradThreads - p.warpgroups * kWarpgroupThreads) / kWarpSize, kMostPatchStages);
    p.stages = std::min((device.shared_bytes - fixed) / p.stage_bytes, producers);
    // Short sums gain less from more blocks than merging them costs.
    for (int64_t splits = std::clamp<int64_t>(device.processors / tiles, 1, p.grid.jobs);
         splits > 0; splits /= 2) {
      const dim3 grid(splits, tiles);
      if (partial_bytes(p, columns, grid) <= kMaxPartialBytes) {
        offer.candidates.push_back(
            {.config = std::to_string(columns) + "_split" + std::to_string(splits),
             .seconds = estimate_wgrad_seconds(task, device, p, columns, grid),
             .workspace_bytes = partial_bytes(p, columns, grid),
             .build = [=] { return make_wgrad_kernel(task, p, columns, grid); }});
      }
      if (p.grid.jobs / splits >= 4) break;
    }
  }
  return offer;
}

}  // namespace cortado::sm90
