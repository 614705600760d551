// How a stem's data gradient is tiled, and what it would cost.
#include "ops/conv/cost.hpp"
#include "ops/conv/direct/direct.hpp"
#include "ops/conv/direct/stem_dgrad_kernel.cuh"
#include "ops/conv/split.hpp"

namespace cortado::conv::direct {
namespace {

Axis describe_axis(const ImplicitGemm& gemm, int axis) {
  const ConvShape& s = gemm.shape;
  const int64_t stride = gemm.filter.spatial[axis];
  return {.size = static_cast<int>(s.input[axis]),
          .dy_size = static_cast<int>(s.output[axis]),
          .taps = static_cast<int>(s.filter[axis]),
          .pad = static_cast<int>(s.pad[axis]),
          .dilation = static_cast<int>(s.dilation[axis]),
          .stride = Divisor(s.stride[axis]),
          .filter_offset = static_cast<uint32_t>(s.flip ? (s.filter[axis] - 1) * stride : 0),
          .filter_stride = static_cast<uint32_t>(s.flip ? -stride : stride)};
}

}  // namespace

Offer offer_stem_dgrad(const ConvTask& task, const Device& device) {
  const ImplicitGemm gemm(task);
  const ConvShape& shape = task.shape;
  const size_t element_bytes = size_of(task.x.type);
  if (!is_planar(shape)) return decline("stems take one or two spatial axes");
  if (!moves_in_vectors(task.y, shape.k, 16 / element_bytes)) {
    return decline("the channels of dy do not come in aligned runs of 16 bytes");
  }
  // A run of this many pixels of dx, wherever it starts, is reached by kWindow pixels of dy at
  // most.
  const int64_t window_pixels =
      kWindow * shape.stride[2] - (shape.filter[2] - 1) * shape.dilation[2];
  const int64_t tiles = ceil_div(shape.filter[2] * shape.c, 8);
  if (tiles > kMostTiles || window_pixels < kWindow / 2) return decline("the filter is too wide");
  const int64_t pieces = ceil_div(shape.k * element_bytes, kPieceBytes);
  const int64_t filter_bytes = shape.filter[1] * pieces * tiles * kWarpSize * sizeof(uint4);
  const int64_t z_bytes = kWindow * (tiles * 8 + 1) * sizeof(float);
  const int64_t warps = std::min<int64_t>(
      (static_cast<int64_t>(device.shared_bytes) - filter_bytes) / z_bytes, kMostWarps);
  if (warps < 4) return decline("the filter does not fit shared memory");

  const int64_t windows = ceil_div(shape.input[2], window_pixels);
  const int64_t items = shape.n * windows * shape.input[1];
  const StemDgradParams p = {.h = describe_axis(gemm, 1),
                             .w = describe_axis(gemm, 2),
                             .dy = PlaneStrides(gemm.source),
                             .dx = PlaneStrides(gemm.target),
                             .addend = PlaneStrides(gemm.addend),
                             .filter = PlaneStrides(gemm.filter),
                             .channels = Divisor(shape.c),
                             .height = Divisor(shape.input[1]),
                             .windows = Divisor(windows),
                             .window_pixels = static_cast<int>(ceil_div(shape.input[2], windows)),
                             .items = static_cast<uint32_t>(items),
                             .k = static_cast<uint32_t>(shape.k),
                             .pieces = static_cast<uint32_t>(pieces),
                             .tiles = static_cast<uint32_t>(tiles)};
  const int64_t blocks = count_workers(ceil_div(items, warps), 1, device.processors);
  const Launch how = {static_cast<unsigned>(blocks), static_cast<unsigned>(warps * kWarpSize),
                      static_cast<size_t>(filter_bytes + warps * z_bytes), true};
  const auto ahead = dispatch_floating(task.x.type, []<class T>(T) { return &stem_dgrad<T>; });

  // A piece takes the L1 cache 64 cycles, and a warp waits for each.
  const double item_pieces = 1.0 * shape.filter[1] / shape.stride[1] * pieces;
  const double tile_cycles = element_bytes == 4 ? 24 : 8;
  const double item_seconds =
      (item_pieces * (64 + tile_cycles * tiles) + 50 * tiles + 100) * cycle_seconds(device);
  const double rounds = ceil_div(items, warps * blocks);
  const double seconds =
      launch_seconds({.blocks = static_cast<double>(blocks),
                      .resident = 1,
                      .busy_seconds = rounds * warps * item_seconds,
                      .latency_seconds = 5e-6 + rounds * (item_pieces + 4) * 0.5e-6,
                      .bytes = task.bytes()},
                     device);
  return {.candidates = {SplitTask(task).candidate(
              "stem", seconds, device,
              NamedKernel<StemDgradParams>{ahead, "ops/conv/direct/stem_dgrad_kernel.cuh",
                                           instance("direct::stem_dgrad", task.x.type)},
              [=](auto kernel, const ConvOperands& operands, const Arguments& arguments) {
                launch(kernel, how, arguments.stream, p, operands);
              })}};
}

}  // namespace cortado::conv::direct
