// How a stem's forward pass and weight gradient are tiled, and what they would cost.
#include "ops/conv/channel_sums.hpp"
#include "ops/conv/cost.hpp"
#include "ops/conv/direct/direct.hpp"
#include "ops/conv/direct/stem_kernel.cuh"
#include "ops/conv/engines.hpp"
#include "ops/conv/split.hpp"

namespace cortado::conv::direct {

Offer offer_stem(const FusedTask& task, const Device& device) {
  ImplicitGemm gemm(task);
  const bool is_wgrad = task.pass == ConvPass::wgrad;
  const int element_bytes = size_of(task.x.type);
  const int packed = 4 / element_bytes;
  const int slice = kSliceBytes / element_bytes;
  if (!has_small_coordinates(task.shape)) return decline("the image or a stride is too large");
  if (task.second.source) return decline("it takes no second product");
  if (is_wgrad && (task.y.strides[1] != 1 || !moves_in_vectors(task.y, gemm.columns, packed)))
    return decline("dy's channels do not come in aligned runs of " + std::to_string(packed));
  const std::string not_in_rows = sm80::obstacle_to_row_writer(task);
  if (!not_in_rows.empty() && !obstacle_to_target_writer(task).empty()) return decline(not_in_rows);
  const bool in_rows = !is_wgrad && not_in_rows.empty();
  if (in_rows) gemm.number_pixels();

  const int64_t slot_elements = is_wgrad ? gemm.channels : round_up(gemm.channels, packed);
  const int64_t depth = gemm.shape.taps() * slot_elements;
  const int64_t column_blocks = ceil_div(gemm.columns, kColumns);
  const int64_t depth_blocks = is_wgrad ? ceil_div(depth, kBlockDepth) : 1;
  const int64_t kinds = column_blocks * depth_blocks;
  constexpr int kPatchElements = 6 << 10;
  const int64_t column_elements = slot_elements * gemm.shape.filter[0];  // of one slot
  const std::optional<PatchTiling> tiling = PatchTiling::choose(
      gemm, {.rows = is_wgrad ? 512 / element_bytes : 512,
             .row_multiple = is_wgrad ? slice : kWarps * kWarpRows,
             .slots = static_cast<int>(kPatchElements / column_elements),
             .slot_cost = 0.1 * gemm.shape.filter[0],
             .workers = std::max<int64_t>(kResident * device.processors / kinds, 1)});
  if (!tiling) return decline("the filter's span does not fit shared memory");
  const size_t patch_bytes = tiling->slots * column_elements * element_bytes;
  const size_t shared_bytes =
      is_wgrad
          ? std::max(patch_bytes + tiling->rows * (sizeof(PatchRow) + kDyPitch * element_bytes),
                     kColumns * kBlockDepth * sizeof(float))
          : patch_bytes + kWarps * kSlabBytes +
                round_up(depth, slice) * (kColumns + 1) * element_bytes;
  if (shared_bytes > device.shared_bytes) return decline("the filter does not fit shared memory");
  const int resident = resident_blocks(device, shared_bytes, kResident);
  int64_t workers = count_workers(tiling->tiles, kinds, resident * device.processors);
  if (is_wgrad) workers = std::min(workers, most_splits(task));

  const SplitTask split(task, is_wgrad ? workers : 1);
  const StemParams p = {
      .tiling = *tiling,
      .phase = PatchPhase(split.gemm(), 0),
      .channels = static_cast<uint32_t>(gemm.channels),
      .slot_elements = Divisor(slot_elements),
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
      .wide_copies = moves_in_vectors(task.y, gemm.columns, 16 / element_bytes),
      .in_rows = in_rows,
      .channel_strides = sm80::channel_strides(gemm)};
  const auto ahead = dispatch_floating(
      task.x.type, [&]<class T>(T) { return is_wgrad ? stem_wgrad<T> : stem_fprop<T>; });
  const Launch how = {static_cast<unsigned>(kinds * workers), kThreads, shared_bytes, true};

  // A row's slice takes the tensor cores and shared memory about as long: 1.3 cycles on Hopper.
  const double slices = ceil_div(ceil_div(depth, depth_blocks), slice);
  const double slice_seconds =
      std::max(1.3 * cycle_seconds(device),
               1.0 * kColumns * kSliceBytes * device.processors / (0.6 * device.tensor_flops));
  const double tile_seconds = tiling->rows * slices * slice_seconds +
                              (tiling->rows * ((is_wgrad ? p.wide_copies : in_rows) ? 6
                                               : is_wgrad                           ? 12
                                                          : gemm.columns / 2) +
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
  const auto start = [=](auto kernel, const ConvOperands& operands, const Arguments& arguments) {
    StemParams own = p;
    if (in_rows) own.output = output_params(task, arguments);
    launch(kernel, how, arguments.stream, own, operands);
    finish_sums(task, workers, arguments);
  };
  Candidate candidate =
      split.candidate("stem", seconds + sums_seconds(task), device,
                      NamedKernel<StemParams>{ahead, "ops/conv/direct/stem_kernel.cuh",
                                              instance("direct::stem_fprop", task.x.type)},
                      start);
  candidate.workspace_bytes += partial_sums_bytes(task, workers);
  return {.candidates = {candidate}};
}

}  // namespace cortado::conv::direct
