#include <algorithm>
#include <optional>

#include "ops/conv/cost.hpp"
#include "ops/conv/direct/tile_plans.hpp"
#include "plan/fitted.hpp"

namespace cortado::conv::direct {
namespace {

constexpr int kMostSummedTaps = 52;  // two registers each

// Of these sizes, those that waste little more of `size` than the best does.
std::vector<int> fitting(int size, std::vector<int> sizes) {
  const auto padded = [&](int each) { return round_up(size, each); };
  const int least = padded(std::ranges::min(sizes, {}, padded));
  std::erase_if(sizes, [&](int each) { return padded(each) > 1.17 * least; });
  return sizes;
}

std::vector<int> target_counts(const TileAxis& axis, std::vector<int> counts) {
  if (axis.spreads && axis.stride > 1) {
    // Such a thread has few products for each target, so it can take more.
    for (int& count : counts) count *= axis.stride;
    std::erase_if(counts, [&](int count) { return count > std::max(14, axis.stride); });
  }
  return counts.empty() ? std::vector{axis.stride} : fitting(axis.target_size, counts);
}

// The passes that shared memory makes for a warp's read of the patch.
int bank_passes(const Tiling& t) {
  const int words = t.slab * t.element_bytes / 4;  // in a pixel
  if (words % 32 == 0) return t.element_bytes / 2;
  int uses[32] = {};
  for (int lane = 0; lane < std::min(ceil_div(64, t.slab), t.lanes()); ++lane) {
    const int pixel =
        lane / t.w.threads * t.h.step() * t.w.patch() + lane % t.w.threads * t.w.step();
    const int count = std::min(t.slab / 2, 32 - lane * t.slab / 2) * t.element_bytes / 2;
    for (int word = 0; word < count; ++word) ++uses[(pixel * words + word) % 32];
  }
  return std::ranges::max(uses);
}

class Model {
 public:
  Model(const FusedTask& task, int64_t most_workers, const Device& device)
      : task_(task),
        device_(device),
        most_workers_(most_workers),
        is_wgrad_(task.pass == ConvPass::wgrad),
        bytes_(task.bytes()) {}

  std::optional<TilePlan> plan(const Tiling& t) const {
    TilePlan plan{.tiling = t, .shared_bytes = shared_bytes(t)};
    const int warps = ceil_div(t.threads(), 32);
    const int by_registers = 65536 / (warps * 32 * round_up(registers(t), 8));
    if (by_registers == 0 || registers(t) > 255 || plan.shared_bytes > device_.shared_bytes)
      return std::nullopt;
    // Turing holds 1024 threads.
    const int resident = plan.tiling.resident =
        resident_blocks(device_, plan.shared_bytes, std::min({by_registers, 32 / warps, 8}));
    plan.row_groups = static_cast<int>(ceil_div(task_.shape.filter[1], t.h.taps));
    plan.tiles = ceil_div(task_.shape.n, t.images) * t.h.tiles() * t.w.tiles();
    const int64_t kinds = int64_t{t.slabs()} * plan.row_groups;
    const int64_t most =
        std::clamp<int64_t>(resident * device_.processors / kinds, 1, most_workers_);
    const int64_t rounds = ceil_div(plan.tiles, most);
    plan.workers = ceil_div(plan.tiles, rounds);

    // Warps hide each other's waits, and blocks each other's barriers.
    const double blocks = static_cast<double>(kinds * plan.workers);
    const double sharing = std::min<double>(resident, std::ceil(blocks / device_.processors));
    const double idle = 1 + kIdleWarps / (sharing * warps) + kIdleBlocks / sharing;
    const double tile_seconds = cycles(t) * warps * idle * cycle_seconds(device_);
    const double copied =
        static_cast<double>(kinds * plan.tiles) * t.stage_size() * t.element_bytes;
    const int run = t.slab * t.element_bytes;  // of consecutive bytes
    const double locality = t.slabs() == 1 ? 1 : 1 + kShortRun / run + (run % 32 != 0 ? 0.2 : 0);
    const double merging = is_wgrad_ ? t.h.taps * (0.15e-6 + t.lanes() * 0.01e-6) : 0;
    plan.seconds = launch_seconds(
        {.blocks = blocks,
         .resident = resident,
         .busy_seconds = static_cast<double>(rounds) * tile_seconds,
         .latency_seconds = 1.5e-6 + merging + static_cast<double>(rounds) * kRoundSeconds,
         .bytes = std::max(bytes_ * locality, kHaloPrice * copied)},
        device_);
    return plan;
  }

 private:
  size_t shared_bytes(const Tiling& t) const {
    const int stages = round_up(2 * t.stage_size(), 8) * t.element_bytes;
    const int tables =
        (std::max(task_.code.prologue.held, 1) + (is_wgrad_ ? 0 : t.h.taps * t.w.taps)) * t.slab *
        4;
    const int merging = t.lanes() * t.slab * std::max(is_wgrad_ ? 4 * t.w.taps : 0, 16);
    return std::max(stages + tables, merging);
  }

  int registers(const Tiling& t) const {
    const int rows = std::min(t.h.targets, t.h.taps);  // that meet one row of the source
    const int standing = is_wgrad_ ? 2 * t.h.taps * t.w.taps : 2 * task_.code.epilogue.held + 8;
    const int multiplying =
        is_wgrad_ ? 2 * rows * t.w.targets : 2 * t.h.targets * t.w.targets + 2 * rows * t.w.taps;
    return 32 + standing + std::max(multiplying, (task_.code.prologue.held + 2) * t.vector);
  }

  // Of a multiprocessor, for one warp's share of a tile: to issue its instructions on one of the
  // four schedulers, or to serve its reads of shared memory.
  double cycles(const Tiling& t) const {
    const FormulaCode& code = task_.code;
    const double targets = t.h.targets * t.w.targets, taps = t.h.taps * t.w.taps;
    const double products = 2 * targets * taps / (t.h.spreads ? t.h.stride * t.w.stride : 1);
    const double reads = t.h.sources() * t.w.sources() + t.fetched * targets;
    const double finishing =
        is_wgrad_
            ? 0
            : taps + targets * (2 * code.epilogue.instructions + 2.0 * (1 + code.outputs.size()) +
                                (t.sums ? 8 : 0) + (task_.formulas.has_epilogue() ? 2 : 0));
    const double patch = t.images * Sweep(t.h.patch(), t.w.patch(), t.copied_pixels()).rounds;
    const double tile = t.images * Sweep(t.h.tile(), t.w.tile(), t.copied_pixels()).rounds;
    const double prologue = task_.formulas.has_prologue()
                                ? patch * (6 + t.vector * (code.prologue.instructions + 1.5)) + 30
                                : 0;
    const double issued = products + reads * (t.element_bytes == 2 ? 3 : 1) + finishing + prologue +
                          kCopyInstructions * (patch + t.fetched * tile) + kTileInstructions;
    const double shared = reads * bank_passes(t) + (is_wgrad_ ? 0 : 2 * taps + targets) +
                          4 * ((prologue > 0 ? 3 : 1) * patch + t.fetched * tile);
    // The loop is unrolled, and past some length it misses the instruction cache.
    const double misses = std::clamp(issued / kCachedInstructions, 1.0, 1.4);
    const double short_runs = 1 + 0.4 * kShortRun / (t.slab * t.element_bytes);
    return overlapped(misses * issued / 4, shared) * short_runs * kCycleShare;
  }

  // Fitted to eight tilings of each of 34 layers of ConvNeXt, EfficientNet and MobileNet on an
  // H100.
  const double kIdleWarps = fitted("depthwise.idle_warps", 3);
  const double kIdleBlocks = fitted("depthwise.idle_blocks", 0.2);
  const double kShortRun = fitted("depthwise.short_run", 8);
  const double kRoundSeconds = fitted("depthwise.round_seconds", 1e-6);
  const double kHaloPrice = fitted("depthwise.halo", 0.55);
  const double kCachedInstructions = fitted("depthwise.cached_instructions", 2100);
  const double kCycleShare = fitted("depthwise.cycles", 0.82);
  const double kCopyInstructions = fitted("depthwise.copy_instructions", 6);
  const double kTileInstructions = fitted("depthwise.tile_instructions", 70);

  const FusedTask& task_;
  const Device& device_;
  int64_t most_workers_;
  bool is_wgrad_;
  double bytes_;
};

// Tries the ways to lay out a block's threads, once a thread's targets and the slab are set.
void arrange_threads(const Model& model, Tiling t, int64_t batch, std::optional<TilePlan>& best) {
  const int down = ceil_div(t.h.target_size, t.h.targets);
  const int across = ceil_div(t.w.target_size, t.w.targets);
  for (const int columns : fitting(across, {1, 2, 3, 4})) {
    for (const int rows : fitting(down, {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16})) {
      t.w.threads = columns;
      t.h.threads = rows;
      for (t.images = 1; t.threads() <= 512; t.images *= 2) {
        const bool whole_images = rows >= down && columns >= across;
        const bool can_grow = whole_images && t.images < std::min<int64_t>(batch, 8);
        const bool too_few = t.threads() < 64 && (can_grow || (!whole_images && best));
        const std::optional<TilePlan> plan = too_few ? std::nullopt : model.plan(t);
        if (plan && (!best || plan->seconds < best->seconds)) best = plan;
        if (!can_grow) break;
      }
    }
  }
}

}  // namespace

std::vector<TilePlan> plan_tiles(const FusedTask& task, const Tiling& shape, int64_t most_workers,
                                 const Device& device) {
  const Model model(task, most_workers, device);
  Tiling t = shape;
  if (task.pass == ConvPass::wgrad)
    t.h.taps = ceil_div(t.h.taps, ceil_div(t.h.taps, std::max(kMostSummedTaps / t.w.taps, 1)));
  std::vector<int> slabs;
  for (int slab = 16; slab <= 64; slab += 8) slabs.push_back(slab);
  slabs = t.channels <= 16 ? std::vector{t.channels} : fitting(t.channels, slabs);

  std::vector<TilePlan> plans;
  for (const int slab : slabs) {
    t.slab = slab;
    for (const int rows : target_counts(t.h, {1, 2, 4, 7})) {
      t.h.targets = rows;
      std::optional<TilePlan> best;
      for (const int columns : target_counts(t.w, {2, 4, 5, 6, 7, 8})) {
        t.w.targets = columns;
        // The products are unrolled, and should fit the instruction cache.
        if (rows * columns * t.h.taps * t.w.taps <= 2400 || rows <= t.h.stride)
          arrange_threads(model, t, task.shape.n, best);
      }
      if (best) plans.push_back(*best);
    }
  }
  std::ranges::stable_sort(plans, {}, &TilePlan::seconds);
  return plans;
}

}  // namespace cortado::conv::direct
