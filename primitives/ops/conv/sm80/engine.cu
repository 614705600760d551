// The sm80 engine's host side: which tiles can take a problem, and what each would cost.
#include "ops/conv/cost.hpp"
#include "ops/conv/engines.hpp"
#include "ops/conv/sm80/parameters.cuh"
#include "ops/conv/split.hpp"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv {
namespace sm80 {
namespace {

// The most bytes of a group's channels that one load can take.
int access_bytes(const Tensor& tensor, int64_t group_channels) {
  const int element = static_cast<int>(size_of(tensor.type));
  for (const int bytes : {kChunkBytes, 4}) {
    if (moves_in_vectors(tensor, group_channels, bytes / element)) return bytes;
  }
  return element;
}

// How a problem falls into one variant's tiles.
struct Tiling {
  Tiling(const ConvTask& task, const ImplicitGemm& gemm, const Variant& variant) {
    const int64_t chunk = kChunkBytes / size_of(task.x.type);
    const int64_t step = kStepBytes / size_of(task.x.type);
    const int64_t pixels = gemm.shape.n * gemm.phase(0).pixels();
    const auto depth = [&](int64_t phase) {
      return gemm.phase(phase).taps() * round_up(gemm.channels, chunk);
    };
    const bool is_wgrad = task.pass == ConvPass::wgrad;
    row_tiles = ceil_div(is_wgrad ? depth(0) : pixels, variant.rows);
    column_tiles = ceil_div(gemm.columns, variant.columns);
    phase_blocks = row_tiles * column_tiles * gemm.shape.groups;
    for (int64_t phase = 0; phase < gemm.phase_count(); ++phase) {
      const int64_t steps = ceil_div(is_wgrad ? pixels : depth(phase), step);
      mean_steps += static_cast<double>(steps) / gemm.phase_count();
      most_steps = std::max(most_steps, static_cast<double>(steps));
    }
  }

  int64_t row_tiles;
  int64_t column_tiles;
  int64_t phase_blocks;  // of one split
  double mean_steps = 0;
  double most_steps = 0;
};

NamedKernel<Parameters> named(const ConvTask& task, const Variant& v) {
  return {v.kernel, "ops/conv/sm80/kernel.cuh",
          instance("sm80::sm80_implicit_gemm", task.x.type,
                   task.pass == ConvPass::dgrad ? "cortado::ConvPass::dgrad"
                                                : "cortado::ConvPass::fprop",
                   instance("cortado::conv::sm80::TileShape", v.rows, v.columns, v.row_warps,
                            v.threads / kWarpSize / v.row_warps, v.resident, v.stages, v.ragged))};
}

double estimate(const ConvTask& task, const SplitTask& split, const Variant& variant,
                const Tiling& tiling, const Parameters& p, size_t element_bytes,
                const Device& device) {
  // mma.sync leaves part of Hopper's tensor rate unused. A step is the same work in every type.
  const double rate = device.tensor_flops * (device.architecture == 90 ? 0.6 : 0.85);
  const double multiply = 2.0 * variant.rows * variant.columns * (kStepBytes / 2) / rate;
  // The operands come from the L2 cache, at about twice the memory's rate. Narrow loads are slower.
  const auto slowdown = [](int access) { return access == kChunkBytes ? 1 : access == 4 ? 2 : 4; };
  // So are groups that end in mid-line (H100, groups of 24 in bf16).
  const double split_runs =
      task.shape.groups > 1 && split.gemm().channels * element_bytes % 32 != 0 ? 1.5 : 1;
  const double copy =
      (variant.rows * slowdown(p.source_access) + variant.columns * slowdown(p.plain_access)) *
      kStepBytes / (2 * device.bytes_per_second) * split_runs;
  const double step = std::max(multiply, copy) * device.processors * (variant.ragged ? 1.1 : 1);
  const bool is_wgrad = split.gemm().pass == ConvPass::wgrad;
  const double store_bytes = is_wgrad ? 8 : p.target_in_chunks ? element_bytes : 16;
  const double store = store_bytes * variant.rows * variant.columns * device.processors /
                       (2 * device.bytes_per_second);
  const double steps = tiling.mean_steps / split.splits();
  const bool waits_for_loads = p.source_access == 2 || p.plain_access == 2;
  const double step_latency = waits_for_loads ? 1e-6 : 0.25e-6 + multiply * device.processors;
  const double blocks = 1.0 * tiling.phase_blocks * split.gemm().phase_count() * split.splits();
  const int resident = resident_blocks(device, variant.shared_bytes, variant.resident);
  // In one wave, the phase with the most taps sets the pace; over many, the average does.
  const double waves = std::ceil(blocks / (resident * device.processors));
  // The addend is loaded only when it is needed, so its latency shows.
  const bool adds = !is_wgrad && (task.addend || task.beta != 0);
  return launch_seconds(
      {.blocks = blocks,
       .resident = resident,
       .busy_seconds = steps * step + store,
       .latency_seconds =
           2e-6 + std::max(steps, tiling.most_steps / split.splits() / waves) * step_latency +
           store,
       .bytes = 1.08 * split.bytes() + (adds ? element_bytes * task.target().count() * 0.8 : 0)},
      device);
}

}  // namespace
}  // namespace sm80

Offer sm80_engine(const FusedTask& task, const Device& device) {
  using namespace sm80;
  if (std::string why = obstacle_to_target_writer(task); !why.empty()) return decline(why);
  if (const std::string why = obstacle_to_sm80(device); !why.empty()) return decline(why);
  const DataType type = task.x.type;
  if (type == DataType::f32 && task.math != Math::tf32) return decline("f32 needs math=tf32");
  if (std::string obstacle = LineMap::obstacle(task); !obstacle.empty()) return decline(obstacle);

  const ImplicitGemm gemm(task);
  const bool is_wgrad = task.pass == ConvPass::wgrad;
  const int chunk = kChunkBytes / size_of(type);
  Parameters p = {
      .groups = Divisor(gemm.shape.groups),
      .columns = static_cast<uint32_t>(gemm.columns),
      .source_group_stride = static_cast<uint32_t>(gemm.channels * gemm.source.channel),
      .target_column_stride = static_cast<uint32_t>(gemm.target.channel),
      .addend_column_stride = static_cast<uint32_t>(gemm.addend.channel),
      .source_access = access_bytes(task.source(), gemm.channels),
      .plain_access = is_wgrad ? access_bytes(task.y, gemm.columns)
                               : access_bytes(task.w, gemm.shape.group_c()),
      .target_in_chunks = is_wgrad || (moves_in_vectors(task.target(), gemm.columns, chunk) &&
                                       moves_in_vectors(task.addend, gemm.columns, chunk))};
  const bool ragged =
      p.source_access != kChunkBytes || p.plain_access != kChunkBytes || !p.target_in_chunks;

  Offer result = decline("the problem needs more blocks than a launch has");
  for (const Variant& variant : dispatch_floating(
           type, [&](auto t) { return variants<decltype(t)>(task.pass, device.shared_bytes); })) {
    if (variant.ragged != ragged || variant.shared_bytes > device.shared_bytes) continue;
    const Tiling tiling(task, gemm, variant);
    if (tiling.phase_blocks > INT32_MAX / LineMap::kMostPhases) continue;
    const int resident = resident_blocks(device, variant.shared_bytes, variant.resident);
    for (const int64_t splits :
         split_counts(task, tiling.phase_blocks, tiling.mean_steps, resident * device.processors)) {
      const SplitTask split(task, splits);
      p.column_tiles = Divisor(tiling.column_tiles);
      p.row_tiles = Divisor(tiling.row_tiles);
      p.splits = Divisor(splits);
      p.split_stride = split.stride();
      p.filter_group_stride = split.gemm().filter_group_stride;
      p.filter_column_stride = split.gemm().filter_column_stride;
      const std::vector<LineMap> maps = LineMap::cover(split.gemm(), chunk);
      const unsigned blocks = tiling.phase_blocks * splits;
      result.candidates.push_back(split.candidate(
          std::to_string(variant.rows) + "x" + std::to_string(variant.columns),
          estimate(task, split, variant, tiling, p, size_of(type), device) +
              (maps.size() - 1) * kLaunchSeconds,
          device, named(task, variant),
          [p, maps, variant, blocks](auto kernel, const ConvOperands& operands,
                                     const Stream& stream) {
            Parameters part = p;
            for (const LineMap& map : maps) {
              part.map = map;
              launch(kernel,
                     {blocks * map.phase_count.value, static_cast<unsigned>(variant.threads),
                      variant.shared_bytes, true},
                     stream, part, operands);
            }
          }));
    }
  }
  if (!result.candidates.empty()) result.declined.clear();
  return result;
}

}  // namespace cortado::conv
