// The sm80 engine's host side: which tiles can take a problem, and what their kernels are told.
#include <numeric>

#include "ops/conv/channel_sums.hpp"
#include "ops/conv/engines.hpp"
#include "ops/conv/sm80/costs.hpp"
#include "ops/conv/sm80/kernels.cuh"
#include "ops/conv/sm80/row_writer.cuh"
#include "ops/conv/split.hpp"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv {
namespace sm80 {
namespace {

int chunk_of(const ConvTask& task) { return kChunkBytes / size_of(task.x.type); }

// The most bytes of a group's channels that one load can take.
int access_bytes(const Tensor& tensor, int64_t group_channels) {
  const int element = static_cast<int>(size_of(tensor.type));
  for (const int bytes : {kChunkBytes, 4}) {
    if (moves_in_vectors(tensor, group_channels, bytes / element)) return bytes;
  }
  return element;
}

// All but its map and its addresses.
Product product_of(const ConvTask& task, const ImplicitGemm& gemm) {
  return {.source_group_stride = static_cast<uint32_t>(gemm.channels * gemm.source.channel),
          .filter_group_stride = static_cast<uint32_t>(gemm.filter_group_stride),
          .filter_column_stride = static_cast<uint32_t>(gemm.filter_column_stride),
          .source_access = access_bytes(task.source(), gemm.channels),
          .plain_access = task.pass == ConvPass::wgrad
                              ? access_bytes(task.y, gemm.columns)
                              : access_bytes(task.w, gemm.shape.group_c())};
}

Launch launch_of(const Occupancy& occupancy, int64_t blocks) {
  return {static_cast<unsigned>(blocks), static_cast<unsigned>(occupancy.shape.threads()),
          occupancy.shared_bytes(), true};
}

// The task's convolutions: its own, and then the second product if it has one.
std::vector<ConvTask> convolutions(const FusedTask& task) {
  const SecondProduct& second = task.second;
  if (!second.source) return {task};
  if (task.pass == ConvPass::fprop)
    return {task, ConvTask(ConvForward{second.source, second.w, task.y})};
  return {task,
          ConvTask(ConvBackwardData{second.source, second.w, task.x, {.stride = second.stride}})};
}

// The launches of a forward pass or a data gradient, one for every few phases. Their tiles and
// their addresses are left out.
std::vector<ImageParams> image_launches(const FusedTask& task, bool in_rows) {
  const std::vector<ConvTask> parts = convolutions(task);
  const ImplicitGemm last(parts.back());
  std::vector<ImageParams> launches;
  for (size_t i = 0; i < parts.size(); ++i) {
    ImplicitGemm gemm(parts[i]);
    if (in_rows) gemm.number_pixels();
    const std::vector<LineMap> maps = LineMap::cover(gemm, chunk_of(task), &last);
    launches.resize(maps.size(), {.groups = Divisor(task.shape.groups),
                                  .columns = static_cast<uint32_t>(gemm.columns),
                                  .in_rows = in_rows,
                                  .channel_strides = channel_strides(gemm)});
    for (size_t j = 0; j < maps.size(); ++j) {
      launches[j].products[i] = product_of(parts[i], gemm);
      launches[j].products[i].map = maps[j];
    }
  }
  return launches;
}

// How many blocks share the tiles of one column tile and group, of which there are `kinds`.
int64_t count_workers(int64_t tiles, int64_t kinds, int64_t phases, double tile_steps,
                      const Occupancy& occupancy, const Device& device) {
  // One wave starts fewest blocks, but several may share out the tiles more evenly.
  constexpr int64_t kMostWaves = 4;
  constexpr double kStartSteps = 3;
  int64_t best = 1;
  double fewest = INFINITY;
  for (int64_t waves = 1; waves <= kMostWaves; ++waves) {
    int64_t workers =
        std::clamp<int64_t>(waves * occupancy.resident * device.processors / kinds, 1, tiles);
    // Phases differ in work, so a block must not meet the same few again and again.
    while (workers < tiles && std::gcd(workers, phases) != 1) --workers;
    const double steps = std::max<int64_t>(ceil_div(workers * kinds, device.processors), 2) *
                         (ceil_div(tiles, workers) * tile_steps + kStartSteps);
    if (steps < 0.97 * fewest) std::tie(best, fewest) = std::pair(workers, steps);
  }
  return best;
}

Candidate image_candidate(const FusedTask& task, std::vector<ImageParams> launches, int index,
                          const Occupancy& occupancy, const Device& device) {
  const Shape& shape = occupancy.shape;
  const int64_t column_tiles = ceil_div(launches[0].columns, shape.columns);
  const int64_t kinds = column_tiles * task.shape.groups;
  double seconds = 0;
  int sum_rows = 0;  // one for each worker of each launch
  for (ImageParams& p : launches) {
    const auto& [first, second] = p.products;
    const int64_t phases = first.map.phase_count.value;
    Work work{.bytes = task.bytes() / launches.size(),
              .source_access = first.source_access,
              .plain_access = first.plain_access,
              .in_rows = p.in_rows};
    const int step_chunks = shape.step_bytes / kChunkBytes;
    for (int64_t i = 0; i < phases; ++i) {
      const double steps = ceil_div(std::max(first.map.phases[i].chunks, 1U), step_chunks) +
                           ceil_div(second.map.phases[i].chunks, step_chunks);
      work.mean_steps += steps / phases;
      work.most_steps = std::max(work.most_steps, steps);
      p.tiles =
          std::max<int64_t>(p.tiles, ceil_div(first.map.phases[i].pixels, shape.rows) * phases);
    }
    p.column_tiles = Divisor(column_tiles);
    p.stages = occupancy.stages;
    p.workers = count_workers(p.tiles, kinds, phases, work.mean_steps, occupancy, device);
    p.first_sum_row = std::exchange(sum_rows, sum_rows + p.workers);
    work.tiles = 1.0 * p.tiles * kinds;
    work.blocks = 1.0 * p.workers * kinds;
    seconds += estimate_seconds(task, occupancy, work, device);
  }

  const bool backward = task.pass == ConvPass::dgrad;
  std::function<KernelText()> text;
  if (task.formulas.any()) {
    text = [=] {
      return task.code.kernel("ops/conv/sm80/image_kernel.cuh",
                              instance("cortado::conv::sm80::sm80_implicit_gemm", task.x.type,
                                       backward ? "true" : "false", index),
                              sizeof(ImageParams) + sizeof(ConvOperands));
    };
  }
  const auto build = [=, architecture = device.architecture]() -> Kernel {
    const ImageKernel kernel = text ? load_as<ImageKernel>(text(), architecture)
                                    : dispatch_floating(task.x.type, [&](auto t) {
                                        return Kernels<decltype(t)>::image(backward, index);
                                      });
    return [=](const Arguments& arguments) {
      ConvOperands operands(task, arguments);
      operands.formulas = task.code.operands(arguments);
      for (ImageParams p : launches) {
        p.products[0].source = operands.source;
        p.products[0].plain = operands.filter;
        p.products[1].source = arguments.data(task.second.source);
        p.products[1].plain = arguments.data(task.second.w);
        if (p.in_rows) p.output = output_params(task, arguments);
        launch(kernel, launch_of(occupancy, p.workers * kinds), arguments.stream, p, operands);
      }
      finish_sums(task, sum_rows, arguments);
    };
  };
  return {.config = occupancy.name(),
          .seconds = seconds,
          .workspace_bytes = partial_sums_bytes(task, sum_rows),
          .build = build,
          .text = text};
}

Offer offer_image(const FusedTask& task, const Device& device) {
  const std::string why = obstacle_to_row_writer(task);
  if (!why.empty() && !obstacle_to_target_writer(task).empty()) return decline(why);
  for (const ConvTask& part : convolutions(task)) {
    if (std::string obstacle = LineMap::obstacle(part); !obstacle.empty()) return decline(obstacle);
  }
  const std::vector<ImageParams> launches = image_launches(task, why.empty());
  const bool ragged =
      !why.empty() || std::ranges::any_of(launches[0].products, [](const Product& p) {
        return p.source_access % kChunkBytes != 0 || p.plain_access % kChunkBytes != 0;
      });
  Offer result;
  for (int index = 0; index < std::ssize(kImageShapes); ++index) {
    if (kImageShapes[index].ragged != ragged) continue;
    result.candidates.push_back(
        image_candidate(task, launches, index, Occupancy(kImageShapes[index], device), device));
  }
  return result;
}

Candidate filter_candidate(const FusedTask& task, int index, const Occupancy& occupancy,
                           int64_t row_tiles, int64_t column_tiles, int64_t splits, double steps,
                           const Device& device) {
  const SplitTask split(task, splits);
  const ImplicitGemm& gemm = split.gemm();
  FilterParams p = {.product = product_of(task, gemm),
                    .row_tiles = Divisor(row_tiles),
                    .column_tiles = Divisor(column_tiles),
                    .groups = Divisor(task.shape.groups),
                    .splits = Divisor(splits),
                    .split_stride = static_cast<uint32_t>(split.stride()),
                    .filters = static_cast<uint32_t>(gemm.columns),
                    .dy_channel_stride = static_cast<uint32_t>(gemm.target.channel),
                    .stages = occupancy.stages,
                    .in_vectors = gemm.channels % chunk_of(task) == 0 &&
                                  (splits > 1 || (task.w.type == DataType::f32 && task.beta == 0 &&
                                                  moves_in_vectors(task.w, gemm.channels, 4))),
                    .sums_alpha = task.alpha};
  p.product.map = LineMap::cover(gemm, chunk_of(task))[0];
  const int64_t blocks = row_tiles * column_tiles * task.shape.groups * splits;
  const Work work{.tiles = 1.0 * blocks,
                  .blocks = 1.0 * blocks,
                  .mean_steps = steps / splits,
                  .most_steps = std::ceil(steps / splits),
                  .bytes = task.bytes() + 4.0 * splits * split.stride(),
                  .source_access = p.product.source_access,
                  .plain_access = p.product.plain_access};
  const size_t sums_offset = round_up(splits * split.stride() * sizeof(float), sizeof(double2));
  const auto start = [=, how = launch_of(occupancy, blocks)](const ConvOperands& operands,
                                                             const Arguments& arguments) {
    FilterParams own = p;
    own.product.source = task.norm ? arguments.data(task.norm->x) : operands.source;
    own.product.plain = task.norm && task.x == task.y ? nullptr : operands.target;
    if (task.dshift)
      own.partial_sums =
          reinterpret_cast<double2*>(static_cast<char*>(arguments.workspace) + sums_offset);
    dispatch_floating(task.x.type, [&]<class T>(T /*type*/) {
      if (task.norm) {
        launch(Kernels<T>::normalizing(index), how, arguments.stream, own, operands,
               {arguments, *task.norm});
      } else {
        launch(Kernels<T>::filter(index), how, arguments.stream, own, operands);
      }
    });
    finish_sums(task, splits, {arguments.bindings, own.partial_sums, arguments.stream});
  };
  Candidate candidate =
      split.candidate(occupancy.name(), estimate_seconds(task, occupancy, work, device), device, {},
                      [start]() -> SplitTask::Launcher { return start; });
  if (task.dshift) candidate.workspace_bytes = sums_offset + partial_sums_bytes(task, splits);
  return candidate;
}

std::string obstacle_to_filter(const FusedTask& task) {
  if (task.formulas.any()) return "it takes no prologue";
  if (task.dshift && !task.dshift.is_packed()) return "per-channel vectors must be packed";
  if (!task.norm) return LineMap::obstacle(task);
  const BatchNormForward& norm = *task.norm;
  for (const std::string& why :
       {why_not_octets({norm.x, norm.y, norm.mean, norm.variance, norm.scale, norm.shift}),
        norm.mask ? norm::why_not_mask_rows(norm.mask) : "", LineMap::obstacle(task)}) {
    if (!why.empty()) return why;
  }
  return "";
}

Offer offer_filter(FusedTask task, const Device& device) {
  const bool squares = task.norm && task.x == task.y;
  if (task.norm) task.x = task.norm->x;
  if (squares) task.y = task.x;
  if (std::string why = obstacle_to_filter(task); !why.empty()) return decline(why);
  const ImplicitGemm gemm(task);
  const Product product = product_of(task, gemm);
  const bool ragged = product.source_access != kChunkBytes || product.plain_access != kChunkBytes;
  const int64_t columns = task.shape.taps() * round_up(gemm.channels, chunk_of(task));
  const int64_t pixel_bytes = task.shape.n * task.shape.output_pixels() * size_of(task.x.type);
  Offer result = decline("no tile takes it");
  for (int index = 0; index < std::ssize(kFilterShapes); ++index) {
    const Shape& shape = kFilterShapes[index];
    const int64_t row_tiles = ceil_div(gemm.columns, shape.rows);
    const int64_t column_tiles = ceil_div(columns, shape.columns);
    const int64_t tiles = row_tiles * column_tiles * task.shape.groups;
    if (shape.ragged != ragged || (task.norm && !shape.normalizes) ||
        (squares && (tiles > 1 || shape.rows != shape.columns))) {
      continue;
    }
    const int64_t steps = ceil_div(pixel_bytes, shape.step_bytes);
    const Occupancy occupancy(shape, device);
    for (const int64_t splits :
         split_counts(task, tiles, steps, occupancy.resident * device.processors)) {
      result.candidates.push_back(
          filter_candidate(task, index, occupancy, row_tiles, column_tiles, splits, steps, device));
    }
  }
  if (!result.candidates.empty()) result.declined.clear();
  return result;
}

}  // namespace
}  // namespace sm80

Offer sm80_engine(const FusedTask& task, const Device& device) {
  if (std::string why = obstacle_to_mma(device, task.x.type); !why.empty()) return decline(why);
  if (task.x.type == DataType::f32 && task.math != Math::tf32)
    return decline("f32 needs math=tf32");
  return task.pass == ConvPass::wgrad ? sm80::offer_filter(task, device)
                                      : sm80::offer_image(task, device);
}

}  // namespace cortado::conv
