// Which depthwise problems the tiled kernel takes, and how it is launched.
#include <algorithm>

#include "ops/conv/channel_sums.hpp"
#include "ops/conv/direct/direct.hpp"
#include "ops/conv/direct/plane.cuh"
#include "ops/conv/direct/tile_plans.hpp"
#include "ops/conv/split.hpp"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv::direct {
namespace {

constexpr int kLongestFilter = 13;
constexpr int kLongestSpan = 25;
constexpr int kLongestStride = 4;
constexpr size_t kMostTilings = 3;  // each costs the tuner a compilation

// In the order of Tiling::fetched_strides.
std::vector<Tensor> fetched_images(const FusedTask& task) {
  std::vector<Tensor> images = task.code.images;
  if (task.pass == ConvPass::wgrad || task.beta != 0) {
    images.insert(images.begin(), task.target());
  } else if (task.addend) {
    images.insert(images.begin(), task.addend);
  }
  return images;
}

// The most channels that one copy can take of every image, or 0.
int copied_channels(const FusedTask& task) {
  std::vector<Tensor> images = fetched_images(task);
  images.insert(images.end(), {task.x, task.y});
  images.insert(images.end(), task.code.outputs.begin(), task.code.outputs.end());
  for (auto vector = static_cast<int>(16 / size_of(task.x.type)); vector >= 2; vector /= 2) {
    if (std::ranges::all_of(images, [&](const Tensor& image) {
          return moves_in_vectors(image, task.shape.c, vector) && image.extent() <= INT32_MAX &&
                 conv_strides(image, task.shape).spatial[1] < (1 << 22);
        })) {
      return vector;
    }
  }
  return 0;
}

std::string obstacle_to_tiles(const FusedTask& task) {
  const ConvShape& shape = task.shape;
  const bool sums_dy = task.pass == ConvPass::wgrad && task.dshift && !task.norm &&
                       task.alpha == 1 && task.dshift.is_packed();
  if (task.has_ready_forms() && !sums_dy)
    return "it takes formulas, but no masks or second products";
  if (task.mean && !task.formulas.also.reductions.empty()) return "it takes statistics or sums";
  if (task.addend && task.beta != 0) return "it takes an addend or a beta, not both";
  if (!is_planar(shape) || shape.unshared) return "it takes shared filters over two axes";
  if (task.x.count() == 0 || task.y.count() == 0) return "a tensor is empty";
  for (const int axis : {1, 2}) {
    if (shape.filter[axis] > kLongestFilter || shape.stride[axis] > kLongestStride ||
        (shape.filter[axis] - 1) * shape.dilation[axis] >= kLongestSpan) {
      return "it takes up to " + std::to_string(kLongestFilter) + " taps over " +
             std::to_string(kLongestSpan) + " pixels, and strides up to " +
             std::to_string(kLongestStride);
    }
  }
  if (task.mean && !(task.mean.is_packed() && task.variance.is_packed()))
    return "per-channel vectors must be packed";
  return copied_channels(task) == 0 ? "the channels do not come in aligned pairs" : "";
}

Tiling shape_of(const FusedTask& task) {
  const ConvShape& shape = task.shape;
  const bool spreads = task.pass == ConvPass::dgrad;
  const auto axis = [&](int i) {
    const auto small = [&](const int64_t* values) { return static_cast<int>(values[i]); };
    return TileAxis{small(shape.filter),
                    small(shape.stride),
                    small(shape.dilation),
                    small(shape.pad),
                    spreads,
                    small(spreads ? shape.output : shape.input),
                    small(spreads ? shape.input : shape.output)};
  };
  const auto strides = [&](const Tensor& image) {
    const ConvStrides all = conv_strides(image, shape);
    return ImageStrides{static_cast<int>(all.outer), static_cast<int>(all.spatial[1]),
                        static_cast<int>(all.spatial[2])};
  };
  const std::vector<Tensor> fetched = fetched_images(task);
  Tiling t = {.h = axis(1),
              .w = axis(2),
              .channels = static_cast<int>(shape.c),
              .vector = copied_channels(task),
              .element_bytes = static_cast<int>(size_of(task.x.type)),
              .fetched = static_cast<int>(fetched.size()),
              .adds = task.pass != ConvPass::wgrad && fetched.size() > task.code.images.size(),
              .sums = task.mean || task.dshift,
              .activation = task.activation,
              .source = strides(task.source()),
              .target = strides(task.target())};
  std::ranges::transform(fetched, t.fetched_strides, strides);
  std::ranges::transform(task.code.outputs, t.outputs, strides);
  return t;
}

TileParams params_of(const TilePlan& plan, const SplitTask& split) {
  const ImplicitGemm& gemm = split.gemm();
  const int64_t* taps = gemm.shape.filter;
  const int64_t row = gemm.filter.spatial[1], column = gemm.filter.spatial[2];
  const int sign = gemm.shape.flip ? -1 : 1;
  const auto small = [](int64_t value) { return static_cast<int>(value); };
  return {.batch = small(gemm.shape.n),
          .tiles = small(plan.tiles),
          .workers = small(plan.workers),
          .filter_height = small(taps[1]),
          .first_tap = small(gemm.shape.flip ? (taps[1] - 1) * row + (taps[2] - 1) * column : 0),
          .tap_row = small(sign * row),
          .tap_column = small(sign * column),
          .filter_channel = small(gemm.filter_group_stride),
          .split_stride = small(split.stride()),
          .sums_offset = small(round_up(split.splits() * split.stride() * 4, 16))};
}

Candidate tiled_candidate(const FusedTask& task, const TilePlan& plan, const Device& device) {
  const Tiling& t = plan.tiling;
  const SplitTask split(task, task.pass == ConvPass::wgrad ? plan.workers : 1);
  const TileParams p = params_of(plan, split);
  const Launch how = {.grid = dim3(t.slabs() * p.workers, plan.row_groups),
                      .block = static_cast<unsigned>(t.threads()),
                      .shared_bytes = plan.shared_bytes,
                      .early = true};
  using Launcher = SplitTask::Launcher;
  const int architecture = device.architecture;
  const auto text = [task, t] { return text_of(task, t); };
  Candidate candidate = split.candidate(
      "tiles" + to_string(Dims{t.h.targets, t.w.targets, t.slab}) + "by" +
          to_string(Dims{t.images, t.h.threads, t.w.threads}),
      plan.seconds + sums_seconds(task), device, text, [=]() -> Launcher {
        const auto kernel = load_as<void (*)(TileParams, ConvOperands)>(text(), architecture);
        return [=](const ConvOperands& operands, const Arguments& arguments) {
          launch(kernel, how, arguments.stream, p, operands);
        };
      });
  if (!task.takes_sums()) return candidate;
  candidate.workspace_bytes = p.sums_offset + partial_sums_bytes(task, p.workers);
  candidate.build = [build = candidate.build, task, p]() -> Kernel {
    return [=, convolve = build()](const Arguments& arguments) {
      convolve(arguments);
      finish_sums(task, p.workers,
                  {arguments.bindings, static_cast<char*>(arguments.workspace) + p.sums_offset,
                   arguments.stream});
    };
  };
  return candidate;
}

}  // namespace

Offer offer_depthwise_tiles(const FusedTask& task, const Device& device) {
  if (std::string why = obstacle_to_tiles(task); !why.empty()) return decline(why);
  std::vector<TilePlan> plans = plan_tiles(
      task, shape_of(task), task.pass == ConvPass::wgrad ? most_splits(task) : INT32_MAX, device);
  // Where the launch takes as long as the work, tuning has nothing to find.
  const bool tiny = !plans.empty() && plans[0].seconds < 4 * kLaunchSeconds;
  plans.resize(std::min(plans.size(), tiny ? 1 : kMostTilings));
  // There a weight gradient may be faster on few blocks than with a second launch.
  if (tiny && task.pass == ConvPass::wgrad && plans[0].workers > 1) {
    const std::vector<TilePlan> unsplit = plan_tiles(task, shape_of(task), 1, device);
    if (!unsplit.empty()) plans.push_back(unsplit[0]);
  }
  Offer offered = decline("no tile fits a multiprocessor");
  for (const TilePlan& plan : plans)
    offered.candidates.push_back(tiled_candidate(task, plan, device));
  return offered;
}

}  // namespace cortado::conv::direct
