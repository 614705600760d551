// The `sm90_halo` engine for fprop and dgrad.
#include <algorithm>

#include "ops/conv/sm90/cost.hpp"
#include "ops/conv/sm90/filters.hpp"
#include "ops/conv/sm90/halo/halo.cuh"
#include "ops/conv/sm90/sliding.hpp"
#include "ops/conv/sm90/windows.cuh"
#include "plan/fitted.hpp"

namespace cortado::sm90 {
namespace {

constexpr int kFewestTapStages = 4;

HaloParams describe(const Task& task) {
  const ConvShape& shape = task.shape;
  const auto [source, result, reach, first, source_channels, result_channels, reversed] =
      Sliding(task);
  HaloParams p{};
  p.frames = Divisor(result[0]);
  p.images = shape.n * result[0];
  p.height = result[1];
  p.width = result[2];
  p.first_d = first[0];
  p.first_h = first[1];
  p.first_w = first[2];
  // The padding under one image is also the padding over the next.
  const int64_t below = result[1] + reach[1] + first[1] - source[1];
  const int64_t shared_rows = std::clamp<int64_t>(std::min(-first[1], below), 0, reach[1]);
  p.period = Divisor(result[1] + reach[1] - shared_rows);
  p.tiles_across = Divisor(ceil_div(p.width, p.kTileWidth));

  p.source_channels = source_channels;
  p.result_channels = result_channels;
  const int64_t bytes = p.source_channels * size_of(task.x.type);
  p.chunks = ceil_div(bytes, kRowBytes);
  p.last_slices = (bytes - 1) % kRowBytes / 32 + 1;
  p.channel_tiles_in_group = Divisor(ceil_div(p.result_channels, 64));
  p.channel_tiles = Divisor(shape.groups * p.channel_tiles_in_group.value);

  p.filter_depth = shape.filter[0];
  p.next_frame = shape.dilation[0];
  p.taps = shape.filter[1] * shape.filter[2];
  p.filter_width = shape.filter[2];
  p.reversed = reversed;
  p.patch_rows = p.kTileHeight + reach[1];
  p.patch_row_bytes = (p.kTileWidth + reach[2]) * kRowBytes;
  p.patch_bytes = round_up(p.patch_rows * p.patch_row_bytes, 1024);
  p.next_tap = shape.dilation[2] * kRowBytes;
  p.next_tap_row = shape.dilation[1] * p.patch_row_bytes;
  return p;
}

size_t shared_bytes(const Task& task, const HaloParams& p) {
  return p.kBarrierBytes + p.kPatchStages * p.patch_bytes + p.tap_stages * p.kTapBytes +
         kConsumerWarps * epilogue_warp_bytes(task, HaloParams::kSlabs);
}

double estimate_seconds(const Task& task, const Device& device, const HaloParams& p, int blocks) {
  const double products = 128.0 * p.filter_depth * p.taps * (4 * (p.chunks - 1) + p.last_slices);
  // TMA is slow to fill in the zeros of a tap's ragged channels.
  const double filled = 1.0 * p.source_channels * size_of(task.x.type) / (p.chunks * kRowBytes) *
                        p.result_channels / round_up(p.result_channels, 64);
  const double filling =
      fitted("halo.zero_cycles", 832) * p.filter_depth * p.taps * p.chunks * (1 - filled);
  const double multiplying = std::max(
      {products, filling, fitted("halo.row_load_cycles", 130) * p.patches() * p.patch_rows});
  const double storing =
      fitted("halo.transposing_cycles", 1900) + epilogue_cycles(task, HaloParams::kSlabs);
  const double longest =
      ceil_div(p.tiles, blocks) * std::max(multiplying, (multiplying + storing) / 2) + storing;
  const double working = products * p.tiles / device.processors;
  return fitted("halo.start_seconds", 5.24e-07) + sums_seconds(task) +
         (transposes_filter(task) ? kLaunchSeconds : 0) +
         overlapped((fitted("halo.longest_path", 0.823) * longest +
                     fitted("halo.average_work", 0.125) * working) *
                        cycle_seconds(device),
                    memory_seconds(task, device));
}

std::function<KernelText()> halo_text(const Task& task) {
  return text_with_formulas(task, "ops/conv/sm90/halo/halo_kernel.cuh", "sm90_halo",
                            sizeof(HaloParams));
}

Kernel make_kernel(const Task& task, const HaloParams& planned, int blocks) {
  const auto find = dispatch_floating(task.x.type, []<class T>(T) { return &halo_kernel<T>; });
  const auto text = halo_text(task);
  const HaloKernel kernel =
      text ? load_as<HaloKernel>(text(), 90) : find(task.pass == ConvPass::dgrad, extras_of(task));
  return [=](const Arguments& arguments) {
    HaloParams p = planned;
    p.image =
        boxes_map(task.source(), arguments.data(task.source()), p.patch_row_bytes / kRowBytes, 1);
    const Filters filters =
        prepare_filters(task, arguments, partial_sums_bytes(task, blocks / p.channel_tiles.value));
    ConvShape shape = task.shape;
    if (transposes_filter(task)) std::swap(shape.c, shape.k);
    p.filter = filter_map(shape, task.w.type, filters.first, 64);
    p.output = output_params(task, HaloParams::kSlabs, arguments);
    launch(kernel, {blocks, HaloParams::kThreads, shared_bytes(task, p), true}, arguments.stream,
           p);
    finish_sums(task, blocks / p.channel_tiles.value, arguments);
  };
}

}  // namespace

Offer halo(const Task& task, const Device& device) {
  if (std::string why = obstacle(task, device, Also::tf32); !why.empty()) return decline(why);
  const ConvShape& shape = task.shape;
  if (task.second.source) return decline("it takes one source");
  if (shape.filter[1] * shape.filter[2] == 1) return decline("a 1x1 filter has no halo");
  for (int axis = 0; axis < kConvAxes; ++axis) {
    if (shape.stride[axis] > 1) return decline("it takes stride 1");
    if (std::max({shape.filter[axis] * shape.dilation[axis], shape.pad[axis],
                  shape.pad_after[axis]}) > 128) {
      return decline("the patch would be too large");
    }
  }
  HaloParams p = describe(task);
  // A last slice that ran into the next group would multiply its values, NaN included, by zero.
  if (shape.groups > 1 && p.source_channels % 16 != 0)
    return decline("a group's source channels must be a multiple of 16");
  const int64_t rows = int64_t{p.images} * p.period.value;
  const int64_t tiles =
      ceil_div(rows, p.kTileHeight) * p.tiles_across.value * p.channel_tiles.value;
  if (std::max(rows, tiles) > INT32_MAX / 2) return decline("it has more than 2^30 tiles or rows");
  p.tiles = tiles;
  int blocks = std::min<int64_t>(tiles, device.processors);
  if (task.takes_sums()) blocks -= blocks % p.channel_tiles.value;  // a block keeps its channels
  if (blocks == 0)
    return decline("its fused work needs a multiprocessor for each tile of channels");

  p.tap_stages = kFewestTapStages;
  if (shared_bytes(task, p) > device.shared_bytes)
    return decline("two patches do not fit in shared memory");
  p.tap_stages += std::min<size_t>((device.shared_bytes - shared_bytes(task, p)) / p.kTapBytes, 6);
  return {{{.seconds = estimate_seconds(task, device, p, blocks),
            .workspace_bytes =
                partial_sums_bytes(task, blocks / p.channel_tiles.value) + transposed_bytes(task),
            .build = [=] { return make_kernel(task, p, blocks); },
            .text = halo_text(task)}}};
}

}  // namespace cortado::sm90
