// The `sm90` and `sm90_halo` engines for wgrad: the tiles and ways of sharing on offer, their cost,
// and the merging of partial sums.
#include <algorithm>

#include "cuda/launch_clusters.cuh"
#include "cuda/sm90/cluster.cuh"
#include "ops/conv/sm90/cluster_cost.hpp"
#include "ops/conv/sm90/wgrad/wgrad_norm.cuh"
#include "plan/fitted.hpp"

namespace cortado::sm90 {
namespace {

// Four rows a thread, from the slots of all the tiles along a row of dw.
CORTADO_DEVICE void merge_dshift(const WgradParams& p, WgradTile size, uint32_t row_tile,
                                 uint32_t quad) {
  const uint32_t quads = size.rows() / 4;
  const uint32_t slots = p.column_tiles.value * p.splits;
  const float4* partial = reinterpret_cast<const float4*>(p.partial_dshift);
  const float4 sums =
      merge_slots(partial + row_tile * slots * quads + min(quad, quads - 1), quads, slots);
  const int k = p.row_tiles.split(row_tile) * size.rows() + quad * 4;
  if (threadIdx.y > 0 || quad >= quads || k >= p.filters) return;
  const float each[] = {sums.x, sums.y, sums.z, sums.w};
  for (int i = 0; i < 4; ++i) p.dshift[row_tile * p.filters + k + i] = p.dw.alpha * each[i];
}

// blockIdx.y counts the tiles, and then, for dshift, the rows of tiles.
__global__ void __launch_bounds__(kMergeThreads, 1)
    merge_wgrad(const __grid_constant__ WgradParams p, WgradTile size) {
  wait_for_previous_kernel();
  const uint32_t quads = size.rows() * size.columns() / 4;
  const uint32_t tile = blockIdx.y;
  const uint32_t element = blockIdx.x * blockDim.x + threadIdx.x;
  if (tile >= p.tiles) {
    if (blockIdx.x * blockDim.x < size.rows() / 4) merge_dshift(p, size, tile - p.tiles, element);
    return;
  }
  // The run that holds a unit of work: the inverse of how WgradRun cuts them.
  const auto run_of = [&](uint64_t unit) {
    return static_cast<uint32_t>(((unit + 1) * p.blocks - 1) / (p.tiles * p.steps));
  };
  const bool streamed = p.sharing == Sharing::streamed;
  const uint32_t first = streamed ? run_of(tile * p.steps) + tile : tile * p.splits;
  const uint32_t slots = streamed ? run_of((tile + 1) * p.steps - 1) + tile + 1 - first : p.splits;
  const float4 sums = merge_slots(p.partial + first * quads + element, quads, slots);
  if (threadIdx.y > 0) return;
  WgradCorner(p, size, tile)
      .store(p, size, element % size.consumers(), element / size.consumers(), sums);
}

bool merges(const WgradParams& p) {
  return p.sharing == Sharing::split || p.sharing == Sharing::streamed;
}

size_t partial_bytes(const WgradParams& p, WgradTile tile) {
  if (!merges(p)) return 0;
  const size_t slots = p.blocks + (p.sharing == Sharing::streamed ? p.tiles - 1 : 0);
  return slots * tile.rows() * tile.columns() * sizeof(float);
}

size_t workspace_bytes(const Task& task, const WgradParams& p, WgradTile tile) {
  return partial_bytes(p, tile) + (task.dshift ? p.blocks * tile.rows() * sizeof(float) : 0);
}

double estimate_seconds(const Task& task, const Device& device, const WgradParams& p,
                        WgradTile tile) {
  const auto raggedness = [&](int channels) {
    return (channels < tile.box_channels() ? fitted("wgrad.narrow", 3.56)
                                           : fitted("wgrad.ragged", 2.8)) *
           (1 - 1.0 * channels / round_up(channels, tile.box_channels()));
  };
  const double loading =
      fitted("wgrad.x_row_cycles", 2.02) * tile.x_bytes() / kRowBytes *
          (1 + fitted("wgrad.padding", 0.367) * padding_share(task) + raggedness(p.channels) +
           (p.windows.volume && !tile.halo ? fitted("wgrad.volume", 0.32) : 0)) +
      fitted("wgrad.dy_row_cycles", 1.69) * tile.row_boxes() * tile.pixels *
          (1 + raggedness(p.filters));
  const double summing = task.dshift ? 32.0 / p.column_tiles.value : 0;  // as columns
  const double products =
      tile.pixels *
      (tile.tf32 ? tile.tf32_cycles() : tile.rows() * (tile.columns() + summing) / 2048.0);
  const double normalizing = task.norm ? fitted("wgrad.norm_cycles", 48.0) * tile.pixels *
                                             tile.columns() / tile.consumers()
                                       : 0;
  const bool streamed = p.sharing == Sharing::streamed;
  const bool whole = p.sharing == Sharing::whole;
  const double pieces = ceil_div(p.tiles, p.blocks) + (streamed ? 1 : 0);
  const double steps = whole ? pieces * p.steps : ceil_div(p.tiles * p.steps, p.blocks);
  const double longest = steps * overlapped(products + normalizing, loading) *
                         (streamed ? fitted("wgrad.streamed", 1.38) : 1);
  const double working = products * p.tiles * p.steps / device.processors;
  const double storing = pieces * tile.rows() * tile.columns() /
                             (whole ? fitted("wgrad.results_a_cycle", 3.1)
                                    : fitted("wgrad.partial_sums_a_cycle", 7.64)) +
                         (pieces - 1) * fitted("wgrad.piece_cycles", 1850);

  // What several tiles read comes from L2, but not every time.
  const double dy_bytes = 1.0 * task.y.count() * size_of(task.y.type);
  double bytes =
      fitted("wgrad.bytes", 1.09) * task.bytes() +
      (p.column_tiles.value > 1 ? fitted("wgrad.dy_reread", 0.0705) * dy_bytes : 0) +
      (p.row_tiles.value > 1 ? fitted("wgrad.x_reread", 0.129) * (task.bytes() - dy_bytes) : 0);
  // Streamed blocks are at different pixels, so once the images outgrow L2 each reads its own.
  if (streamed && task.bytes() > fitted("wgrad.usable_cache", 0.228) * device.cache_bytes) {
    const double missed =
        1 - fitted("wgrad.usable_cache", 0.228) * device.cache_bytes / task.bytes();
    bytes = std::max(bytes, fitted("wgrad.streamed_misses", 0.517) * missed * p.tiles * p.steps *
                                tile.stage_bytes());
  }
  const double busy =
      fitted("wgrad.longest_path", 0.522) * longest +
      (tile.halo ? fitted("wgrad.halo_average_work", 0.289) : fitted("wgrad.average_work", 0.3)) *
          working +
      fitted("wgrad.average_row_cycles", 0.352) * tile.stage_bytes() / kRowBytes * p.tiles *
          p.steps / device.processors;
  const double cache = fitted("wgrad.least_row_cycles", 1.74) * tile.stage_bytes() / kRowBytes *
                       p.tiles * p.steps / device.processors;
  return (tile.halo ? fitted("wgrad.halo_start_seconds", 2.96e-06)
                    : fitted("wgrad.start_seconds", 1.09e-06)) +
         storing * cycle_seconds(device) + merge_seconds(partial_bytes(p, tile), device) +
         overlapped(overlapped(busy, cache) * cycle_seconds(device),
                    bytes / device.bytes_per_second);
}

size_t shared_bytes(const WgradParams& p, WgradTile tile) {
  const size_t stages =
      p.stages * tile.stage_bytes() + (tile.halo ? sanitizer_margin(tile.width) : 0);
  const size_t sums =
      p.sharing == Sharing::clustered ? tile.rows() * cluster_row_bytes(tile.columns()) : 0;
  return kWgradBarrierBytes + std::max(stages, sums);
}

double estimate_in_clusters(const Task& task, const Device& device, const WgradParams& p,
                            WgradTile tile) {
  const auto slowdown = [](int channels) {
    return 1 + fitted("wgrad_cluster.ragged", 4.6) *
                   (1 - 1.0 * channels / round_up(channels, kRowElements));
  };
  const double x_rows =
      tile.halo ? kPatchSide * kPatchSide : tile.columns() / kRowElements * p.pixels;
  const double dy_rows =
      std::min(tile.rows(), round_up(p.filters, kRowElements)) / kRowElements * p.pixels;
  const double loading =
      fitted("wgrad_cluster.x_row_cycles", 0.825) * x_rows *
          (slowdown(p.channels) + fitted("wgrad_cluster.padding", 0.163) * padding_share(task) +
           (task.shape.taps() > 1 ? fitted("wgrad_cluster.taps", 0.36) : 0)) +
      fitted("wgrad_cluster.dy_row_cycles", 0.734) * dy_rows * slowdown(p.filters);
  const double products = fitted("wgrad_cluster.products", 0.638) *
                          (tile.rows() * tile.columns() * tile.pixels / 2048.0);
  const bool shares = shared_bytes(p, tile) <= block_share(device, tile.resident());
  const double steps = ceil_div(p.steps, p.splits);
  const ClusterWork work{
      .blocks = p.blocks,
      .cluster = static_cast<int>(p.splits),
      .resident = shares ? tile.resident() : 1,
      .most_steps = steps,
      .mean_steps = steps,
      .busy_cycles = overlapped(loading, products),
      .latency_cycles = fitted("wgrad_cluster.step_cycles", 61.9) +
                        fitted("wgrad_cluster.load_cycles", 807) / std::max<int>(p.stages, 3),
      .loaded_rows = fitted("wgrad_cluster.average_rows", 1.01) * (x_rows + dy_rows),
      .results = 1.0 * tile.rows() * tile.columns(),
      .memory_seconds =
          fitted("wgrad_cluster.bytes", 1.34) * task.bytes() / device.bytes_per_second};
  return fitted("wgrad_cluster.start_seconds", 1.09e-06) + cluster_seconds(work, device);
}

template <class T>
Kernel make_kernel(const Task& task, const WgradParams& planned, int tile_index) {
  const WgradTile tile = kWgradTiles[tile_index];
  return [=](const Arguments& arguments) {
    WgradParams p = planned;
    if (tile.halo) {
      p.dy = boxes_map(task.y, arguments.data(task.y), kSquareSide, kSquareSide);
      p.x = boxes_map(task.x, arguments.data(task.x), kPatchSide, kPatchSide);
    } else {
      p.dy = tiled_map(arguments.data(task.y), {task.shape.k, p.windows.total},
                       {pixel_pitch(task.y)}, {tile.box_channels(), p.pixels}, task.y.type);
      Tensor x = task.norm ? task.norm->x : task.x;
      const void* data = arguments.data(x);
      if (task.norm && tile.tf32) x.type = DataType::i32;  // it is rounded once it is normalised
      p.x = windows_map(p.windows, x, data, p.pixels);
    }
    p.dw = FilterGradient::of(task, arguments);
    p.partial = static_cast<float4*>(arguments.workspace);
    p.dshift = arguments.data<float>(task.dshift);
    p.partial_dshift =
        static_cast<float*>(arguments.workspace) + partial_bytes(p, tile) / sizeof(float);
    const Launch how{p.blocks, tile.threads(), shared_bytes(p, tile), true};
    const unsigned cluster = p.sharing == Sharing::clustered ? p.splits : 1;
    if (task.norm) {
      launch_clusters(normalizing_kernel<T>(tile_index), how, cluster, arguments.stream, p,
                      {arguments, *task.norm});
    } else {
      launch_clusters(wgrad_kernel<T>(tile_index), how, cluster, arguments.stream, p);
    }
    if (!merges(p)) return;
    const dim3 block = merge_block(ceil_div(p.blocks, p.tiles));
    const dim3 grid(tile.rows() * tile.columns() / 4 / block.x,
                    p.tiles + (task.dshift ? p.tiles / p.column_tiles.value : 0));
    launch(merge_wgrad, {.grid = grid, .block = block, .early = true}, arguments.stream, p, tile);
  };
}

// Every way of sharing out the tiles that have a halo, or those that have none.
Offer offer_tiles(const Task& task, const Device& device, const Windows& windows, bool halo) {
  const ConvShape& shape = task.shape;
  WgradParams p{.windows = windows};
  for (int axis = 0; axis < kConvAxes; ++axis) {
    p.filter_size[axis] = Divisor(shape.filter[axis]);
    p.dilation[axis] = shape.dilation[axis];
  }
  p.channels = shape.group_c();
  p.filters = shape.group_k();
  p.taps = Divisor(shape.taps());
  p.flip = shape.flip;
  // L2 holds the end of a dy that a data gradient has just written. A tensor that is multiplied by
  // itself is next read from last to first.
  p.last_first = task.x != task.y;

  Offer offer{.declined = task.dshift
                              ? "its fused work needs few channels, or enough pixels to split"
                              : "it has more than 2^31 steps of work"};
  const uint32_t processors = device.processors;
  for (int index = 0; index < std::ssize(kWgradTiles); ++index) {
    const WgradTile tile = kWgradTiles[index];
    if (tile.tf32 != (task.x.type == DataType::f32)) continue;
    p.boxes = shape.taps() * ceil_div(p.channels, tile.box_channels());
    const bool mostly_empty =
        tile.rows() >= 2 * round_up(p.filters, 64) ||
        tile.columns() >= 2 * round_up(int64_t{p.boxes} * tile.box_channels(), 64);
    p.row_tiles = Divisor(ceil_div(p.filters, tile.rows()));
    p.column_tiles = Divisor(ceil_div(p.boxes, tile.column_boxes()));
    p.steps = halo ? windows.total : ceil_div(windows.total, tile.pixels);
    const int64_t tiles = shape.groups * p.row_tiles.value * p.column_tiles.value;
    if (tile.halo != halo || mostly_empty || tiles * p.steps > INT32_MAX) continue;
    p.x_is_dy = task.x == task.y && tiles == 1 && tile.rows() == tile.columns() &&
                shape.taps() == 1 && std::ranges::max(shape.stride) == 1;
    if ((task.dshift && !tile.can_sum()) ||
        (task.norm && (!tile.can_normalize() || (task.x == task.y && !p.x_is_dy)))) {
      continue;
    }
    p.tiles = tiles;
    p.pixels = tile.pixels;
    p.stages = std::min<size_t>((device.shared_bytes - kWgradBarrierBytes) / tile.stage_bytes(), 8);

    const auto add = [&](Sharing sharing, uint32_t blocks, const std::string& suffix) {
      p.sharing = sharing;
      p.blocks = blocks;
      p.splits = sharing == Sharing::split || sharing == Sharing::clustered ? blocks / p.tiles : 1;
      if (workspace_bytes(task, p, tile) > kMaxPartialBytes ||
          (task.dshift && sharing != Sharing::split))
        return;
      offer.candidates.push_back(
          {.config = std::to_string(tile.rows()) + "x" + std::to_string(tile.columns()) + suffix,
           .seconds = (sharing == Sharing::clustered ? estimate_in_clusters : estimate_seconds)(
               task, device, p, tile),
           .workspace_bytes = workspace_bytes(task, p, tile),
           .build = [=] {
             return dispatch_floating(task.x.type,
                                      [&]<class T>(T) { return make_kernel<T>(task, p, index); });
           }});
    };
    // A cluster of one does the same faster, but takes no beta, batch norm or TF32.
    const bool in_clusters = task.beta == 0 && !task.norm && !tile.tf32;
    if (!in_clusters) add(Sharing::whole, std::min(p.tiles, processors), "");
    // Short sums gain less from more blocks than merging them costs.
    for (uint32_t splits = std::min(processors / p.tiles, p.steps); splits > 1; splits /= 2) {
      add(Sharing::split, splits * p.tiles, "_split" + std::to_string(splits));
      if (p.steps / splits >= 16) break;
    }
    const double idle =
        1 - static_cast<double>(p.tiles > processors ? p.tiles : processors / p.tiles * p.tiles) /
                round_up(p.tiles, processors);
    if (idle > 0.05 && p.tiles * p.steps >= 2 * processors)
      add(Sharing::streamed, processors, "_streamed");
    for (const uint32_t splits : kClusterSizes) {
      if (!in_clusters || (splits > 1 && p.tiles * splits > 2 * processors)) break;
      if (!halo) {
        const uint32_t steps = round_up(ceil_div(windows.total, tile.pixels), splits);
        p.pixels = ceil_div(windows.total, steps);
        p.steps = ceil_div(windows.total, p.pixels);
      }
      if (p.steps < splits || (splits > 1 && p.pixels < 32)) break;
      uint32_t offered = 0;
      // With fewer stages two blocks share a multiprocessor, also with the next kernel's.
      for (int sharers = tile.resident(); sharers > 0; --sharers) {
        const size_t room = block_share(device, sharers) - kWgradBarrierBytes;
        p.stages = std::min<size_t>({room / tile.stage_bytes(), 8, ceil_div(p.steps, splits)});
        if (p.stages == std::exchange(offered, p.stages)) continue;
        add(Sharing::clustered, p.tiles * splits,
            "_cluster" + std::to_string(splits) + (sharers < tile.resident() ? "_deep" : ""));
      }
    }
  }
  return offer;
}

}  // namespace

Offer implicit_gemm_wgrad(const Task& task, const Device& device) {
  if (std::string why = obstacle(task, device, Also::tf32); !why.empty()) return decline(why);
  if (const auto& norm = task.norm) {
    const std::string why = why_not_octets({norm->mean, norm->variance, norm->scale, norm->shift});
    if (!why.empty()) return decline(why);
  }
  const ConvShape& shape = task.shape;
  const Windows windows = forward_windows(shape);
  int64_t reach[kConvAxes];
  for (int axis = 0; axis < kConvAxes; ++axis)
    reach[axis] = (shape.filter[axis] - 1) * shape.dilation[axis];
  if (!tma_can_address(windows, shape.input, reach))
    return decline("TMA cannot address windows with this stride, padding or reach");
  return offer_tiles(task, device, windows, false);
}

Offer halo_wgrad(const Task& task, const Device& device) {
  if (std::string why = obstacle(task, device); !why.empty()) return decline(why);
  if (task.has_ready_forms()) return decline("it neither sums dy nor normalises x");
  const ConvShape& shape = task.shape;
  if (std::max({shape.pad[0], shape.stride[0], shape.filter[0] * shape.dilation[0]}) > 1024)
    return decline("its filter reaches too far in depth");
  Windows squares = forward_windows(shape);
  squares.total = shape.n * shape.output[0];
  for (int axis = 1; axis < kConvAxes; ++axis) {
    if (shape.filter[axis] != 3 || shape.stride[axis] != 1 || shape.dilation[axis] != 1 ||
        shape.pad[axis] > kSquareSide) {
      return decline("its weight gradient takes 3x3 filters at stride 1");
    }
    squares.count[axis] = Divisor(ceil_div(shape.output[axis], kSquareSide));
    squares.step[axis] = kSquareSide;
    squares.total *= squares.count[axis].value;
  }
  return offer_tiles(task, device, squares, true);
}

}  // namespace cortado::sm90
