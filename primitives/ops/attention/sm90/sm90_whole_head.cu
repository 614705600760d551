// The `sm90_whole_head` engine: what fits, and what it costs.
#include <algorithm>

#include "ops/attention/engines.hpp"
#include "ops/attention/sm90/whole_head_backward.cuh"
#include "ops/attention/sm90/whole_head_forward.cuh"
#include "runtime/occupancy.hpp"

namespace cortado::attention {
namespace hopper {
namespace {

template <template <class, bool> class Direction>
auto find_head_kernel(const Task& task) {
  if (task.q.type == DataType::bf16) {
    return task.has_extras() ? sm90_whole_head<Direction<bf16, true>>
                             : sm90_whole_head<Direction<bf16, false>>;
  }
  return task.has_extras() ? sm90_whole_head<Direction<f16, true>>
                           : sm90_whole_head<Direction<f16, false>>;
}

void run_heads(const Task& task, const PackedMask& mask, int rows, const Launch& how,
               const Arguments& args) {
  HeadParameters given{.q = map_of(task.q, args, rows),
                       .k = map_of(task.k, args, rows),
                       .v = map_of(task.v, args, rows),
                       .p = mask.pack(Operands(task, args), args.workspace, args.stream),
                       .rows = rows,
                       .heads = Divisor(task.q.sizes[1]),
                       .jobs = static_cast<uint32_t>(task.q.sizes[0] * task.q.sizes[1])};
  if (!task.backward()) return launch(find_head_kernel<ForwardHead>(task), how, args.stream, given);
  given.y = map_of(task.y, args, rows);
  given.dy = map_of(task.dy, args, rows);
  launch(find_head_kernel<BackwardHead>(task), how, args.stream, given);
}

}  // namespace
}  // namespace hopper

Offer sm90_whole_head_engine(const Task& task, const Device& device) {
  using namespace hopper;
  if (std::string reason = obstacle(task, device); !reason.empty()) return decline(reason);
  const bool backward = task.backward();
  if (backward && task.k.sizes[1] != task.q.sizes[1]) {
    return decline("its backward pass takes no shared keys");
  }
  const int64_t columns = backward ? covered_columns(task.q.sizes[2], kBackwardStep)
                                   : covered_columns(task.k.sizes[2], kForwardStep);
  const int64_t own_rows = round_up((backward ? task.k : task.q).sizes[2], 16);
  const int rows = static_cast<int>(std::max<int64_t>({columns, own_rows, 64}));
  const int warpgroups = ceil_div(rows, 64);
  if (tile_depth(task) > kHeadDepth || warpgroups > kHeadWarpgroups ||
      (backward && columns > kMostBackwardSteps * kBackwardStep) ||
      head_shared_bytes(backward, rows) > device.shared_bytes) {
    return decline("a head does not fit in shared memory");
  }

  const size_t shared_bytes = head_shared_bytes(backward, rows);
  const int64_t heads = task.q.sizes[0] * task.q.sizes[1];
  const int64_t resident = resident_blocks(device, shared_bytes, kHeadWarpgroups / warpgroups);
  const int64_t blocks = std::min(heads, resident * device.processors);
  const Launch how = {static_cast<unsigned>(blocks),
                      static_cast<unsigned>(warpgroups * sm90::kWarpgroupThreads), shared_bytes,
                      true};

  // How many flops on tensor cores take as long as a score, and the time that a head spends
  // starting and ending. Fitted on an H100.
  const int score_flops = (backward ? 1000 : 400) + extra_flops(task);
  const double end_seconds = backward ? 2e-6 : 0.7e-6;
  const double head_seconds =
      round_up(own_rows, 64) * columns * score_flops * device.processors / device.tensor_flops;
  const PackedMask mask(task, backward ? Sweep::key_gradients : Sweep::forward, rows);
  const double seconds = kLaunchSeconds + mask.seconds(device) +
                         overlapped(ceil_div(heads, device.processors) * head_seconds +
                                        ceil_div(heads, blocks) * end_seconds,
                                    task.bytes() / device.bytes_per_second);
  return offer(
      seconds, [=](const Arguments& args) { run_heads(task, mask, rows, how, args); },
      mask.bytes());
}

}  // namespace cortado::attention
