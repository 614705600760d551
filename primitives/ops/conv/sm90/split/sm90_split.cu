// Which tiles and clusters are on offer for fprop and dgrad with few tiles, and what each should
// cost.
#include <algorithm>

#include "cuda/launch_clusters.cuh"
#include "ops/conv/sm90/cluster_cost.hpp"
#include "ops/conv/sm90/split/split.cuh"
#include "ops/conv/sm90/split/split_kernel.cuh"

namespace cortado::sm90 {
namespace {

constexpr GemmTile kSplitTiles[] = {{2, 128}, {2, 64}, {1, 128}, {1, 64}};

// Those of the phase that meets the most taps.
int most_steps(const GemmParams& p) {
  int steps = p.chunks[0];
  for (const AxisTaps& axis : p.axes)
    steps *= std::ranges::max(axis.of, {}, &AxisTaps::Class::taps).taps;
  return steps;
}

uint32_t count_blocks(const SplitParams& p) {
  return p.gemm.tiles * p.gemm.phases.value * p.splits.value;
}

size_t split_shared_bytes(const GemmParams& p, GemmTile tile) {
  return kGemmBarrierBytes + std::max<size_t>(p.stages * tile.stage_bytes(),
                                              tile.rows() * cluster_row_bytes(tile.columns));
}

double estimate_split_seconds(const Task& task, const Device& device, const SplitParams& params,
                              GemmTile tile) {
  const GemmParams& p = params.gemm;
  const int splits = params.splits.value;
  const bool backward = task.pass == ConvPass::dgrad;
  // Where there is more than one box, none ends in zeros, but their rows start in mid-line.
  const auto slowdown = [](int channels) {
    if (channels < kRowElements)
      return fitted("split.narrow", 1.07) * ragged_box_delay(2 * channels);
    return channels % kRowElements != 0 ? fitted("split.mid_line", 0.63) : 0;
  };
  const int channels = p.sources[0].channels;
  const int columns =
      std::min(tile.columns, round_up(p.result_channels, backward ? kRowElements : 8));
  const double loading = fitted("split.row_cycles", 0.876) *
                         (params.rows * (1 + fitted("split.padding", 2.07) * padding_share(task) +
                                         slowdown(channels)) +
                          columns * (1 + fitted("split.ragged_filter", 1.05) *
                                             slowdown(backward ? p.result_channels : channels)));
  const double slices = 4 - (4.0 - p.last_slices) / p.chunks[0];
  const double products =
      fitted("split.products", 0.81) * slices * tile.rows() * tile.columns / 128;
  // There are registers for a third block of one warpgroup.
  const bool fits_three = tile.blocks == 1 && split_shared_bytes(p, tile) <= block_share(device, 3);
  const int resident = fits_three ? 3 : kSplitResident;
  const ClusterWork work{
      .blocks = count_blocks(params),
      .cluster = splits,
      .resident = resident,
      .most_steps = 1.0 * ceil_div(most_steps(p), splits),
      .mean_steps = 1.0 * p.chunks[0] * task.shape.taps() / p.phases.value / splits,
      .busy_cycles = overlapped(loading, products),
      .latency_cycles =
          fitted("split.step_cycles", 185) + fitted("split.load_cycles", 143) / p.stages,
      .loaded_rows = 1.0 * params.rows + columns,
      .results = (splits == 1 && !task.addend && task.beta == 0 ? fitted("split.alone", 0.6) : 1) *
                 params.rows * tile.columns,
      .memory_seconds = overlapped(
          fitted("split.memory", 0.826) * memory_seconds(task, device, false),
          channels < kRowElements ? ragged_miss_seconds(2 * channels, p.windows.total, device)
                                  : 0)};
  return fitted("split.start_seconds", 1.46e-06) + cluster_seconds(work, device);
}

template <class T, int kColumns>
auto split_kernel(const Task& task) {
  return task.pass == ConvPass::dgrad ? sm90_split_gemm<T, kColumns, true>
                                      : sm90_split_gemm<T, kColumns, false>;
}

template <class T>
Kernel make_split_kernel(const Task& task, const SplitParams& planned, GemmTile tile) {
  const auto kernel = tile.columns == 64 ? split_kernel<T, 64>(task) : split_kernel<T, 128>(task);
  const Launch how{count_blocks(planned), split_threads(tile.blocks),
                   split_shared_bytes(planned.gemm, tile), true};
  return [=](const Arguments& arguments) {
    SplitParams p = planned;
    GemmSource& source = p.gemm.sources[0];
    const auto filter_boxes = [&](int filters) {
      return filter_map(task.shape, task.w.type, arguments.data(task.w), filters);
    };
    const bool backward = task.pass == ConvPass::dgrad;
    source.image =
        windows_map(p.gemm.windows, task.source(), arguments.data(task.source()), p.rows);
    source.filter = filter_boxes(backward ? kRowElements : tile.columns);
    if (const int ragged = p.gemm.result_channels % tile.columns; ragged > 0 && !backward)
      source.filter_end = filter_boxes(ragged);
    p.gemm.output = output_params(task, {tile.blocks, tile.columns}, arguments);
    launch_clusters(kernel, how, p.splits.value, arguments.stream, p);
  };
}

}  // namespace

void offer_split_tiles(const Task& task, const Device& device, GemmParams p, Offer& offer) {
  if (task.x.type == DataType::f32 || task.has_ready_forms() || task.takes_sums() ||
      task.formulas.any()) {
    return;
  }
  for (const GemmTile tile : kSplitTiles) {
    if ((tile.columns > 64 && p.result_channels <= 64) ||
        (tile.blocks > 1 && p.windows.total <= 64))
      continue;
    p.column_tiles_in_group = Divisor(ceil_div(p.result_channels, tile.columns));
    p.column_tiles = Divisor(task.shape.groups * p.column_tiles_in_group.value);
    const int64_t row_tiles = ceil_div(int64_t{p.windows.total}, tile.rows());
    const int64_t tiles = row_tiles * p.column_tiles.value;
    p.tiles = tiles;
    for (const int splits : kClusterSizes) {
      const int64_t blocks = tiles * p.phases.value * splits;
      if (blocks > INT32_MAX / 2 ||
          (splits > 1 && (blocks > 2 * device.processors || most_steps(p) < 2 * splits)))
        break;
      p.stages = std::min<size_t>(
          {(block_share(device, kSplitResident) - kGemmBarrierBytes) / tile.stage_bytes(),
           static_cast<size_t>(ceil_div(most_steps(p), splits))});
      const SplitParams params{
          .gemm = p,
          .splits = Divisor(splits),
          .chunks = Divisor(p.chunks[0]),
          .warpgroups = tile.blocks,
          .rows = static_cast<int>(ceil_div(int64_t{p.windows.total}, row_tiles)),
          .repeated_slices = p.chunks[0] > 1 ? 4 - p.last_slices : 0};
      offer.candidates.push_back(
          {.config = std::to_string(tile.rows()) + "x" + std::to_string(tile.columns) + "_cluster" +
                     std::to_string(splits),
           .seconds = estimate_split_seconds(task, device, params, tile),
           .build = [=] {
             return (task.x.type == DataType::bf16 ? make_split_kernel<bf16>
                                                   : make_split_kernel<f16>)(task, params, tile);
           }});
    }
  }
}

}  // namespace cortado::sm90
