// How a stem's forward pass and weight gradient are tiled, and what they would cost.
#include "ops/conv/cost.hpp"
#include "ops/conv/direct/direct.hpp"
#include "ops/conv/direct/stem_kernel.cuh"
#include "ops/conv/split.hpp"

namespace cortado::conv::direct {

Offer offer_stem(const ConvTask& task, const Device& device) {
  const ImplicitGemm gemm(task);
  const bool is_wgrad = task.pass == ConvPass::wgrad;
  const size_t element_bytes = size_of(task.x.type);
  const int width = is_wgrad ? 4 / element_bytes : 4;
  if (!has_small_coordinates(task.shape)) return decline("the image or a stride is too large");
  if (task.y.strides[1] != 1 || !moves_in_vectors(task.y, gemm.columns, width) ||
      !moves_in_vectors(task.addend, gemm.columns, width)) {
    return decline("the output's channels do not come in aligned runs of " + std::to_string(width));
  }
  const int64_t depth = gemm.shape.taps() * gemm.channels;
  const int64_t column_blocks = ceil_div(gemm.columns, kColumns);
  const int64_t depth_blocks = is_wgrad ? ceil_div(depth, kBlockDepth) : 1;
  const int64_t kinds = column_blocks * depth_blocks;
  constexpr int kPatchFloats = 6 << 10;
  const int64_t slot_floats = gemm.channels * gemm.shape.filter[0];
  const std::optional<PatchTiling> tiling = PatchTiling::choose(
      gemm, {.rows = is_wgrad ? static_cast<int>(512 / element_bytes) : 512,
             .row_multiple = is_wgrad ? kSlice : kWarps * kWarpRows,
             .slots = static_cast<int>(kPatchFloats / slot_floats),
             .slot_cost = 0.1 * gemm.shape.filter[0],
             .workers = std::max<int64_t>(kResident * device.processors / kinds, 1)});
  if (!tiling) return decline("the filter's span does not fit shared memory");
  const size_t tile_bytes =
      tiling->rows * sizeof(PatchRow) + tiling->slots * slot_floats * sizeof(float);
  const size_t shared_bytes =
      is_wgrad ? std::max(tile_bytes + tiling->rows * (kColumns * element_bytes + 32),
                          kColumns * kBlockDepth * sizeof(float))
               : tile_bytes + round_up(depth, kSlice) * (kColumns + 1) * sizeof(float);
  if (shared_bytes > device.shared_bytes) return decline("the filter does not fit shared memory");
  const int resident = resident_blocks(device, shared_bytes, kResident);
  int64_t workers = count_workers(tiling->tiles, kinds, resident * device.processors);
  if (is_wgrad) workers = std::min(workers, most_splits(task));

  const SplitTask split(task, is_wgrad ? workers : 1);
  const StemParams p = {
      .tiling = *tiling,
      .phase = PatchPhase(split.gemm(), 0),
      .channels = Divisor(gemm.channels),
      .filter_height = Divisor(gemm.shape.filter[1]),
      .filter_width = Divisor(gemm.shape.filter[2]),
      .plane_slots = Divisor(tiling->slots),
      .column_blocks = Divisor(column_blocks),
      .depth_blocks = Divisor(depth_blocks),
      .depth = static_cast<uint32_t>(depth),
      .columns = static_cast<uint32_t>(gemm.columns),
      .workers = static_cast<uint32_t>(workers),
      .split_stride = static_cast<uint32_t>(split.stride()),
      .filter_column_stride = static_cast<uint32_t>(split.gemm().filter_column_stride),
      .filter_channel_stride = static_cast<uint32_t>(split.gemm().filter_channel_stride),
      .wide_copies = moves_in_vectors(task.y, gemm.columns, 16 / element_bytes)};
  const auto ahead = dispatch_floating(
      task.x.type, [&]<class T>(T) { return is_wgrad ? stem_wgrad<T> : stem_fprop<T>; });
  const Launch how = {static_cast<unsigned>(kinds * workers), kThreads, shared_bytes, true};

  // A row's slice takes the tensor cores and shared memory about as long: 1.3 cycles on Hopper.
  const double slices = ceil_div(ceil_div(depth, depth_blocks), kSlice);
  const double slice_seconds =
      std::max(1.3 * cycle_seconds(device),
               4.0 * kColumns * kSlice * device.processors / (0.6 * device.tensor_flops));
  const double tile_seconds = tiling->rows * slices * slice_seconds +
                              (tiling->rows * (p.wide_copies || !is_wgrad ? 6 : 12) +
                               tiling->slots * gemm.shape.filter[0]) *
                                  cycle_seconds(device);
  const double rounds = ceil_div(tiling->tiles, workers);
  const double seconds =
      launch_seconds({.blocks = 1.0 * kinds * workers,
                      .resident = resident,
                      .busy_seconds = rounds * tile_seconds,
                      .latency_seconds = 4e-6 + rounds * (2e-6 + 1.3 * tile_seconds),
                      .bytes = split.bytes()},
                     device);
  return {.candidates = {
              split.candidate("stem", seconds, device,
                              NamedKernel<StemParams>{ahead, "ops/conv/direct/stem_kernel.cuh",
                                                      instance("direct::stem_fprop", task.x.type)},
                              [=](auto kernel, const ConvOperands& operands, const Stream& stream) {
                                launch(kernel, how, stream, p, operands);
                              })}};
}

}  // namespace cortado::conv::direct
