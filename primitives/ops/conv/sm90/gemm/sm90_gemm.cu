// The `sm90` engine for fprop and dgrad: which windows and taps the kernel visits, which tiles are
// on offer and what each should cost.
#include <algorithm>
#include <numeric>
#include <optional>

#include "ops/conv/sm90/cost.hpp"
#include "ops/conv/sm90/filters.hpp"
#include "ops/conv/sm90/gemm/gemm.cuh"
#include "ops/conv/sm90/split/split.cuh"
#include "plan/fitted.hpp"

namespace cortado::sm90 {
namespace {

constexpr int64_t kMostGemmStages = 12;

// Cuts a matrix product's pixels into the phases of its second source.
void follow_second_stride(const Task& task, GemmParams& p, int64_t* reach) {
  const Dims& strides = task.second.stride;
  for (int i = 0, axis = kConvAxes - strides.size(); axis < kConvAxes; ++i, ++axis) {
    AxisTaps& along = p.axes[axis];
    along.phases = Divisor(strides[i]);
    for (int r = 0; r < strides[i]; ++r) along.of[r] = {.taps = 1, .first_offset = r};
    p.windows.count[axis] = Divisor(ceil_div<int64_t>(along.result_size, strides[i]));
    p.windows.step[axis] = strides[i];
    reach[axis] = strides[i] - 1;
  }
}

// Fills in the windows and taps. Returns false if TMA cannot address them.
bool describe_taps(const Task& task, GemmParams& p) {
  const ConvShape& shape = task.shape;
  const bool backward = task.pass == ConvPass::dgrad;
  p.windows = forward_windows(shape);
  int64_t reach[kConvAxes];
  int64_t index_pitch = shape.taps();
  for (int axis = 0; axis < kConvAxes; ++axis) {
    const int64_t taps = shape.filter[axis];
    const int64_t dilation = taps == 1 ? 1 : shape.dilation[axis];
    const int64_t phases = backward ? shape.stride[axis] : 1;
    if (phases > AxisTaps::kMaxPhases || std::max(taps * dilation, shape.pad[axis]) > 2048)
      return false;
    index_pitch /= taps;
    // Where tap r reads, for position 0 of a phase; nothing if the phase does not meet the tap.
    const auto source = [&](int64_t remainder, int64_t r) -> std::optional<int64_t> {
      if (!backward) return r * dilation - shape.pad[axis];
      const int64_t scaled = remainder + shape.pad[axis] - r * dilation;
      return scaled % phases == 0 ? std::optional(scaled / phases) : std::nullopt;
    };
    int64_t lowest = INT32_MAX;
    int64_t highest = INT32_MIN;
    for (int64_t i = 0; i < phases * taps; ++i) {
      if (const auto at = source(i / taps, i % taps)) {
        lowest = std::min(lowest, *at);
        highest = std::max(highest, *at);
      }
    }
    reach[axis] = highest - lowest;

    AxisTaps& along = p.axes[axis];
    const int64_t tap_step = phases / std::gcd(phases, dilation);
    along.phases = Divisor(phases);
    along.offset_step = backward ? -tap_step * dilation / phases : dilation;
    along.index_step = (shape.flip ? -tap_step : tap_step) * index_pitch;
    along.result_size = backward ? shape.input[axis] : shape.output[axis];
    for (int64_t i = 0; i < phases * taps; ++i) {
      const int64_t r = i % taps;
      const auto at = source(i / taps, r);
      AxisTaps::Class& of = along.of[i / taps];
      if (!at || of.taps++ > 0) continue;
      of.first_offset = *at - lowest;
      of.first_index = (shape.flip ? taps - 1 - r : r) * index_pitch;
    }
    p.windows.first[axis] = lowest;
    if (backward) {
      p.windows.count[axis] = Divisor(ceil_div(shape.input[axis], phases));
      p.windows.step[axis] = 1;
    }
  }
  for (const int64_t stride : task.second.stride) {
    if (stride > AxisTaps::kMaxPhases) return false;
  }
  if (is_matrix_product(task)) follow_second_stride(task, p, reach);
  p.windows.total = shape.n;
  for (int axis = 0; axis < kConvAxes; ++axis) {
    p.windows.total *= p.windows.count[axis].value;
    p.phases = Divisor(p.phases.value * p.axes[axis].phases.value);
  }
  return tma_can_address(p.windows, backward ? shape.output : shape.input, reach);
}

double estimate_seconds(const Task& task, const Device& device, const GemmParams& p, GemmTile tile,
                        int blocks, bool counted) {
  // A step is bound by the tensor cores or by TMA, which is slower in 3-D and with ragged rows.
  const size_t element_bytes = size_of(task.x.type);
  const bool ragged_filter =
      task.pass == ConvPass::dgrad && element_bytes == 2 && p.result_channels % kRowElements != 0;
  const double columns = tile.columns * (p.kept_steps > 0 ? 1.0 * blocks / p.tiles : 1);  // loaded
  const double loading = fitted("gemm.row_load_cycles", 0.858) *
                         (tile.rows() * (1 + fitted("gemm.padding", 0.418) * padding_share(task) +
                                         (p.windows.volume ? fitted("gemm.volume", 0.35) : 0)) +
                          columns * (ragged_filter ? fitted("gemm.ragged_filter", 3.79) : 1));
  const double last_loading =
      loading * (1 + ragged_box_delay(p.sources[0].channels * element_bytes));
  const double slice = tile.rows() * tile.columns / 128.0;
  // Over all phases. Only a second source's stride makes a tap serve more than one.
  const double taps = is_matrix_product(task) ? p.phases.value : task.shape.taps();
  const double whole_steps = taps * (p.chunks[0] - 1) + p.chunks[1];
  const double latency = fitted("gemm.step_cycles", 207);
  const double multiplying = whole_steps * std::max(4 * slice, latency + loading) +
                             taps * std::max(p.last_slices * slice, latency + last_loading);
  const double storing = epilogue_cycles(task, {tile.blocks, tile.columns});
  const double longest = ceil_div(p.tiles, blocks) *
                             std::max(multiplying, (multiplying + p.phases.value * storing) / 2) +
                         storing;
  const double working =
      slice * p.tiles * (4 * whole_steps + taps * p.last_slices) / device.processors;
  // Blocks that keep a ragged tile of columns finish early, and the others gain nothing by that.
  const bool even = p.result_channels < tile.columns || p.result_channels % tile.columns == 0;
  const double rows = (tile.rows() + (even ? columns : tile.columns)) * p.tiles *
                      (whole_steps + taps) / device.processors;
  return fitted("gemm.start_seconds", 1.14e-06) + sums_seconds(task) +
         (counted ? fitted("gemm.counter_seconds", 1.19e-06) : 0) +
         (transposes_filter(task) ? kLaunchSeconds : 0) +
         overlapped((fitted("gemm.longest_path", 0.617) * longest +
                     fitted("gemm.average_work", 0.163) * working +
                     fitted("gemm.average_row_cycles", 0.852) * rows) *
                        cycle_seconds(device),
                    overlapped(memory_seconds(task, device, !counted),
                               ragged_miss_seconds(p.sources[0].channels * element_bytes,
                                                   p.windows.total, device)));
}

void map_source(const Task& task, const Tensor& image, const Tensor& w, const void* filter,
                const Windows& windows, GemmTile tile, const Arguments& arguments,
                GemmSource& source) {
  source.image = windows_map(windows, image, arguments.data(image), tile.rows());
  ConvShape shape = task.shape;
  (task.pass == ConvPass::dgrad ? shape.k : shape.c) = image.sizes[1];
  if (&w == &task.second.w) std::ranges::fill(shape.filter, 1);
  if (transposes_filter(task)) {
    std::swap(shape.c, shape.k);
  } else if (task.pass == ConvPass::dgrad) {
    source.filter = filter_map(shape, w.type, filter, kRowElements);
    return;
  }
  source.filter = filter_map(shape, w.type, filter, tile.columns);
  if (const int ragged = shape.group_k() % tile.columns; ragged > 0)
    source.filter_end = filter_map(shape, w.type, filter, ragged);
}

std::function<KernelText()> gemm_text(const Task& task, GemmTile tile) {
  return text_with_formulas(
      task, "ops/conv/sm90/gemm/gemm_kernel.cuh", "sm90_implicit_gemm", sizeof(GemmParams),
      std::to_string(tile.blocks) + ", " + std::to_string(tile.columns) + ", ");
}

Kernel make_kernel(const Task& task, const GemmParams& planned, int tile_index, int blocks,
                   bool counted) {
  const GemmTile tile = kGemmTiles[tile_index];
  const GemmKernel kernel = dispatch_floating(task.x.type, [&]<class T>(T) {
    if (const auto text = gemm_text(task, tile)) return load_as<GemmKernel>(text(), 90);
    const auto find = task.pass == ConvPass::dgrad ? gemm_kernel<T, true> : gemm_kernel<T, false>;
    return find(tile_index, extras_of(task));
  });
  return [=](const Arguments& arguments) {
    GemmParams p = planned;
    const Filters filters =
        prepare_filters(task, arguments, partial_sums_bytes(task, blocks / p.column_tiles.value));
    map_source(task, task.source(), task.w, filters.first, p.windows, tile, arguments,
               p.sources[0]);
    if (task.second.source) {
      Windows pixels = p.windows;
      std::ranges::fill(pixels.first, 0);
      std::ranges::fill(pixels.step, 1);
      map_source(task, task.second.source, task.second.w, filters.second, pixels, tile, arguments,
                 p.sources[1]);
    }
    p.output = output_params(task, {tile.blocks, tile.columns}, arguments);
    p.tile_counter = counted ? stream_counters(arguments.stream) : nullptr;
    const size_t shared_bytes =
        kGemmBarrierBytes + tile.operand_bytes(p) + kConsumerWarps * p.output.warp_bytes;
    launch(kernel, {blocks, kGemmThreads, shared_bytes, true}, arguments.stream, p);
    finish_sums(task, blocks / p.column_tiles.value, arguments);
  };
}

// Has each block keep its columns of the filter, unless that would leave multiprocessors idle or
// cost more than one stage. With fewer pixels in flight, a block waits longer than it saves.
void keep_filter(const Task& task, GemmTile tile, int64_t room, GemmParams& p, int& blocks) {
  const int64_t steps = task.shape.taps() * p.chunks[0] + p.chunks[1];
  const int64_t stages = (room - steps * tile.filter_bytes()) / tile.pixel_bytes();
  const int idle = blocks % static_cast<int>(p.column_tiles.value);
  if (p.phases.value > 1 || p.tiles < 2 * int64_t{blocks} || 16 * idle > blocks ||
      stages < std::max<int64_t>(p.stages - 1, 4)) {
    return;
  }
  blocks -= idle;
  p.kept_steps = steps;
  p.stages = std::min(stages, kMostGemmStages);
}

void offer_schedules(const Task& task, const Device& device, GemmParams planned, int index,
                     Offer& offer) {
  const GemmTile tile = kGemmTiles[index];
  const Extras extras = extras_of(task);
  int all = std::min<int64_t>(planned.tiles, device.processors);
  if (task.takes_sums()) all -= all % planned.column_tiles.value;  // a block keeps its channels
  const int64_t room = device.shared_bytes - kGemmBarrierBytes -
                       kConsumerWarps * epilogue_warp_bytes(task, {tile.blocks, tile.columns});
  planned.stages = std::min(room / tile.stage_bytes(), kMostGemmStages);
  if (all == 0 || (planned.stages < 3 && task.formulas.has_epilogue())) return;
  for (const bool counted : {false, true}) {
    if (counted && (extras != Extras::none || planned.tiles < 3 * int64_t{all})) continue;
    GemmParams p = planned;
    int blocks = all;
    if (!counted || p.column_tiles.value == 1) keep_filter(task, tile, room, p, blocks);
    offer.candidates.push_back(
        {.config = std::to_string(tile.rows()) + "x" + std::to_string(tile.columns) +
                   (counted ? "_counted" : ""),
         .seconds = estimate_seconds(task, device, p, tile, blocks, counted),
         .workspace_bytes =
             partial_sums_bytes(task, blocks / p.column_tiles.value) + transposed_bytes(task),
         .build = [=] { return make_kernel(task, p, index, blocks, counted); },
         .text = gemm_text(task, tile)});
  }
}

}  // namespace

Offer implicit_gemm(const Task& task, const Device& device) {
  if (std::string why = obstacle(task, device, Also::tf32); !why.empty()) return decline(why);
  const ConvShape& shape = task.shape;
  const bool backward = task.pass == ConvPass::dgrad;
  GemmParams p{};
  p.sources[0].channels = backward ? shape.group_k() : shape.group_c();
  p.sources[1].channels = task.second.source ? task.second.source.sizes[1] : 0;
  p.result_channels = backward ? shape.group_c() : shape.group_k();
  // A last slice that ran into the next group would multiply its values, NaN included, by zero.
  if (shape.groups > 1 && p.sources[0].channels % 16 != 0)
    return decline("a group's source channels must be a multiple of 16");
  if (!describe_taps(task, p))
    return decline("TMA cannot address windows with this stride, padding or reach");
  const int64_t bytes = p.sources[0].channels * size_of(task.x.type);
  p.chunks[0] = ceil_div(bytes, kRowBytes);
  p.chunks[1] = ceil_div(p.sources[1].channels * size_of(task.x.type), kRowBytes);
  p.last_slices = task.second.source ? 4 : (bytes - 1) % kRowBytes / 32 + 1;
  // The end of a residual block follows a kernel that ran from first to last, and precedes another.
  // Running the other way, it starts on what L2 holds, and leaves there what the next starts on.
  const bool last_first =
      !backward && (task.addend || task.second.source || !task.code.images.empty());

  const Extras extras = extras_of(task);
  Offer offer{.declined = "its fused work needs a multiprocessor for each tile of channels"};
  for (int index = 0; index < std::ssize(kGemmTiles); ++index) {
    const GemmTile tile = kGemmTiles[index];
    if (!tile.takes(extras) || (tile.columns > 64 && p.result_channels <= 64)) continue;
    p.column_tiles_in_group = Divisor(ceil_div(p.result_channels, tile.columns));
    p.column_tiles = Divisor(shape.groups * p.column_tiles_in_group.value);
    const int64_t tiles = ceil_div(int64_t{p.windows.total}, tile.rows()) * p.column_tiles.value;
    if (tiles > INT32_MAX / 2) continue;
    p.tiles = tiles;
    p.last_window = last_first ? (p.windows.total - 1) / tile.rows() * tile.rows() : 0;
    offer_schedules(task, device, p, index, offer);
  }
  offer_split_tiles(task, device, p, offer);
  return offer;
}

}  // namespace cortado::sm90
