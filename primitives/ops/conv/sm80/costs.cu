#include "ops/conv/channel_sums.hpp"
#include "ops/conv/cost.hpp"
#include "ops/conv/sm80/costs.hpp"
#include "plan/fitted.hpp"

namespace cortado::conv::sm80 {
namespace {

constexpr int kSchedulers = 4;  // of a multiprocessor; each issues one instruction a cycle

// What each element of the result costs in the epilogue.
double element_instructions(const FusedTask& task, const Work& work) {
  if (task.pass == ConvPass::wgrad) return fitted("sm80.filter_instructions", 8.03);
  if (!work.in_rows) return fitted("sm80.element_instructions", 60.0);
  const double images = (task.addend || task.beta != 0 ? 1 : 0) + (task.norm_x ? 1 : 0) +
                        task.code.images.size() + task.code.outputs.size();
  return (fitted("sm80.run_instructions", 15.5) +
          fitted("sm80.image_instructions", 10.2) * images) *
             (task.x.type == DataType::f32 ? 1.5 : 1) +
         (task.mask ? fitted("sm80.mask_instructions", 4.03) : 0) +
         (task.takes_sums() ? fitted("sm80.sum_instructions", 4.3) : 0) +
         task.code.epilogue.instructions;
}

}  // namespace

Occupancy::Occupancy(const Shape& shape, const Device& device)
    : shape(shape), resident(resident_blocks(device, shared_bytes(), shape.resident)) {
  constexpr int kMostStages = 4;
  for (; stages < kMostStages; ++stages) {
    const size_t deeper = shared_bytes() + shape.stage_bytes();
    if (deeper > device.shared_bytes || resident_blocks(device, deeper, shape.resident) < resident)
      break;
  }
}

std::string Occupancy::name() const {
  return to_string(Dims{shape.rows, shape.columns}) + (shape.step_bytes < 128 ? "short" : "") +
         (shape.warps() > 4 ? "crowded" : "");
}

double estimate_seconds(const FusedTask& task, const Occupancy& occupancy, const Work& work,
                        const Device& device) {
  const Shape& shape = occupancy.shape;
  const double cycle = cycle_seconds(device);
  const double element_bytes = size_of(task.x.type);
  const double elements = shape.rows * shape.columns;

  // A step is the same work in every type, and mma.sync leaves part of Hopper's rate unused.
  const double share = device.architecture == 90 ? fitted("sm80.hopper_share", 0.52) : 0.95;
  const double products =
      elements * shape.step_bytes * device.processors / (share * device.tensor_flops);
  const double fragments =
      shape.warps() * (shape.warp_rows() + shape.warp_columns()) * shape.step_bytes;
  const double shared =
      (fragments + fitted("sm80.copy_weight", 1.07) * shape.stage_bytes()) / 128 * cycle;
  // Narrow loads are slower. So are groups that end in mid-line (H100, groups of 24 in bf16).
  const auto slowdown = [](int access) { return access == kChunkBytes ? 1 : access == 4 ? 3 : 8; };
  const int source_lines = task.pass == ConvPass::wgrad ? shape.columns : shape.rows;
  const int64_t channels = task.source().sizes[1] / task.shape.groups;
  const bool splits_runs = task.shape.groups > 1 && channels * size_of(task.x.type) % 32 != 0;
  const double copied =
      (source_lines * slowdown(work.source_access) +
       (shape.rows + shape.columns - source_lines) * slowdown(work.plain_access)) *
      (shape.step_bytes + fitted("sm80.line_bytes", 14.2)) * (splits_runs ? 1.5 : 1);
  const double loading = copied / fitted("sm80.cache_bytes_per_cycle", 163.0) * cycle;
  const double normalizing = task.norm ? shape.columns * shape.step_bytes / element_bytes *
                                             fitted("sm80.norm_instructions", 14.6) / 128 * cycle
                                       : 0;
  const double step = (overlapped(overlapped(products, shared), loading) + normalizing) *
                      (element_bytes == 4 ? fitted("sm80.tf32", 1.2) : 1);
  const double epilogue = (elements / kWarpSize * element_instructions(task, work) +
                           shape.warps() * fitted("sm80.tile_instructions", 396.0)) /
                          kSchedulers * cycle;

  // With the multiprocessor to itself, a block still waits for its copies and at its barriers.
  const bool waits = work.source_access == 2 || work.plain_access == 2 || device.architecture < 80;
  const double load_latency = fitted("sm80.load_seconds", 1.28e-6);
  const double step_latency = overlapped(step + fitted("sm80.barrier_cycles", 131.0) * cycle,
                                         load_latency / (occupancy.stages - 1)) +
                              (waits ? load_latency : 0) +
                              (task.norm ? fitted("sm80.norm_seconds", 3.8e-7) : 0);
  const bool fetches = task.pass != ConvPass::wgrad &&
                       (task.addend || task.beta != 0 || task.norm_x || !task.code.images.empty());
  const double epilogue_latency =
      epilogue * fitted("sm80.lone_warp", 2.24) * kSchedulers / shape.warps() +
      (fetches && !shape.fetches_early() ? fitted("sm80.fetch_seconds", 1.97e-6) : 0);

  const double waves = std::ceil(work.blocks / (occupancy.resident * device.processors));
  const double in_turn = waves * std::ceil(work.tiles / work.blocks);
  // In one round, the phase with the most taps sets the pace; over many, the average does.
  const double steps = std::max(in_turn * work.mean_steps, work.most_steps);
  const double latency = waves * fitted("sm80.start_seconds", 1.25e-6) + steps * step_latency +
                         in_turn * epilogue_latency;
  const double busy =
      std::ceil(work.tiles / device.processors) * (work.mean_steps * step + epilogue);
  const double memory = (task.pass == ConvPass::wgrad ? fitted("sm80.filter_memory", 1.12)
                                                      : fitted("sm80.memory", 1.38)) *
                        work.bytes / device.bytes_per_second;
  return kLaunchSeconds + overlapped(overlapped(busy, latency), memory) + sums_seconds(task);
}

}  // namespace cortado::conv::sm80
