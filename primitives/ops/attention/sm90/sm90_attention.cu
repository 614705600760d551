// The `sm90` engine: tensor maps, stages and the schedule of each pass.
#include <algorithm>

#include "ops/attention/engines.hpp"
#include "ops/attention/scores.cuh"
#include "ops/attention/sm90/parameters.cuh"

namespace cortado::attention {
namespace hopper {
namespace {

// Rounds all_gradients' sums into dq. A block of threads takes a block of sums.
template <class T>
__global__ void __launch_bounds__(sm90::kWarpgroupThreads, 1)
    finish_dq(const __grid_constant__ Operands p, const float* sums, int pitch, int panels) {
  const int column = blockIdx.x % panels * 64;
  const int64_t query = int64_t{blockIdx.x / panels} * 64;
  const int sample = query / pitch / p.heads, head = query / pitch % p.heads;
  const auto* from = reinterpret_cast<const float4*>(sums + int64_t{blockIdx.x} * kBlockValues);
  wait_for_previous_kernel();
  float values[32];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float4 four = __ldcs(from + i * sm90::kWarpgroupThreads + threadIdx.x);
    memcpy(values + 4 * i, &four, sizeof(four));
  }
  View panel = p.dq;
  panel.data = static_cast<T*>(panel.data) + column;
  const int row = query % pitch + threadIdx.x / kWarpSize * 16;
  const float factor = p.scale * p.kept_scale;
  ResultRows<>{sample, head, row, p.extent(sample).queries, p.queries}.store<T>(
      panel, p.head_size - column, values, {factor, factor});
}

size_t dq_sums_bytes(const Task& task) { return RowTerms::bytes(task) / 2 * tile_depth(task); }

Shape shape_of(const Task& task, Sweep pass) { return {pass, tile_depth(task), task.has_extras()}; }

// TMA steps along every axis, and by less than 2^40 bytes.
bool has_map(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t stride = tensor.strides[axis];
    if (tensor.sizes[axis] > 1 && (stride == 0 || stride >= int64_t{1} << 39)) return false;
  }
  return true;
}

// The workspace is the row terms, then the mask, then all_gradients' sums.
PackedMask mask_of(const Task& task, Sweep pass) { return {task, pass, kRows}; }
std::byte* after_terms(const Task& task, const Arguments& args) {
  return static_cast<std::byte*>(args.workspace) + RowTerms::bytes(task);
}

void start(const Task& task, Sweep pass, Parameters given, const Arguments& args) {
  const Shape shape = shape_of(task, pass);
  const Device& device = args.stream.device();
  const Tensor* const of_queries[] = {&task.q, &task.dy};
  const Tensor* const of_keys[] = {&task.k, &task.v};
  const auto& kept = shape.by_key() ? of_keys : of_queries;
  const auto& streamed = shape.by_key() ? of_queries : of_keys;
  for (int which = 0; which < 2; ++which) {
    if (which < kept_tiles(pass)) given.kept[which] = map_of(*kept[which], args, kRows);
    given.streamed[which] = map_of(*streamed[which], args, shape.columns());
  }

  const Dims& sizes = kept[0]->sizes;
  given.tiles = ceil_div(sizes[2], kRows);
  given.paired =
      task.settings.causal != Causal::none && sizes[0] * sizes[1] * given.tiles > device.processors;
  given.units_in_head = Divisor(given.paired ? ceil_div(given.tiles, 2) : given.tiles);
  given.heads = Divisor(sizes[1]);
  given.units = sizes[0] * sizes[1] * given.units_in_head.value;

  given.p = mask_of(task, pass).pack(given.p, after_terms(task, args), args.stream);
  if (task.settings.mask) given.strip_bytes = 16 * shape.columns() * size_of(given.p.mask.type);

  // A second stage of kept tiles must leave room for two steps.
  const size_t stage_bytes = shape.streamed_bytes() + shape.terms_bytes();
  const size_t fixed_bytes =
      kBarrierBytes + shape.exchange_bytes() + kConsumerWarps * given.strip_bytes;
  const size_t room = device.shared_bytes - fixed_bytes;
  given.kept_stages = 2 * shape.kept_bytes() + 4 * stage_bytes <= room ? 2 : 1;
  const size_t kept_bytes = given.kept_stages * shape.kept_bytes();
  given.streamed_stages = std::min<size_t>((room - kept_bytes) / stage_bytes, 8);

  launch(task.q.type == DataType::bf16 ? find_kernel<bf16>(shape) : find_kernel<f16>(shape),
         {.grid = std::min<unsigned>(given.units, device.processors),
          .block = kThreads,
          .shared_bytes = fixed_bytes + kept_bytes + given.streamed_stages * stage_bytes,
          .early = true},
         args.stream, given);
}

void run_forward(const Task& task, const Arguments& args) {
  start(task, Sweep::forward, {.p = Operands(task, args)}, args);
}

void run_two_passes(const Task& task, const Arguments& args) {
  Parameters given{.p = Operands(task, args)};
  given.terms = RowTerms::find(given.p, args);
  start(task, Sweep::query_gradient, given, args);
  start(task, Sweep::key_gradients, given, args);
}

void run_one_pass(const Task& task, const Arguments& args) {
  Parameters given{.p = Operands(task, args)};
  given.dq_sums = reinterpret_cast<float*>(after_terms(task, args) +
                                           mask_of(task, Sweep::all_gradients).bytes());
  args.stream.fill(given.dq_sums, 0, dq_sums_bytes(task));
  given.terms = RowTerms::find(given.p, args);
  start(task, Sweep::all_gradients, given, args);
  launch(task.q.type == DataType::bf16 ? finish_dq<bf16> : finish_dq<f16>,
         {.grid = static_cast<unsigned>(dq_sums_bytes(task) / sizeof(float) / kBlockValues),
          .block = sm90::kWarpgroupThreads,
          .early = true},
         args.stream, given.p, given.dq_sums, given.terms.pitch, tile_depth(task) / 64);
}

}  // namespace

std::string obstacle(const Task& task, const Device& device) {
  if (device.architecture != 90) return "it needs a Hopper GPU";
  if (task.q.type == DataType::f32) return "it takes bf16 or f16";
  if (std::string reason = tensor_core_obstacle(task); !reason.empty()) return reason;
  for (const Tensor* tensor : {&task.q, &task.k, &task.v, &task.y, &task.dy}) {
    if (!has_map(*tensor)) return "TMA cannot follow a stride of 0, or one of 2^40 bytes";
  }
  return "";
}

CUtensorMap map_of(const Tensor& tensor, const Arguments& args, int rows) {
  const Dims& sizes = tensor.sizes;
  const auto stride = [&](int axis) { return sizes[axis] > 1 ? tensor.strides[axis] : sizes[3]; };
  return sm90::tiled_map(args.data(tensor), {sizes[3], sizes[2], sizes[1], sizes[0]},
                         {stride(2), stride(1), stride(0)}, {sm90::kRowElements, rows, 1, 1});
}

}  // namespace hopper

Offer sm90_engine(const Task& task, const Device& device) {
  using namespace hopper;
  if (std::string reason = obstacle(task, device); !reason.empty()) return decline(reason);
  const auto seconds = [&](Sweep pass) {
    return mask_of(task, pass).seconds(device) +
           pass_seconds(task, device, pass, kRows, shape_of(task, pass).columns(), 1);
  };
  const auto workspace = [&](Sweep pass) {
    return RowTerms::bytes(task) + mask_of(task, pass).bytes();
  };
  const auto bound = [&](void (*run)(const Task&, const Arguments&)) -> Kernel {
    return [task, run](const Arguments& args) { run(task, args); };
  };
  if (!task.backward())
    return offer(seconds(Sweep::forward), bound(run_forward), workspace(Sweep::forward));

  const double terms_seconds = RowTerms::seconds(task, device);
  Offer result = {
      {{.config = "two_pass",
        .seconds = terms_seconds + seconds(Sweep::query_gradient) + seconds(Sweep::key_gradients),
        .workspace_bytes =
            std::max(workspace(Sweep::query_gradient), workspace(Sweep::key_gradients)),
        .build = ready(bound(run_two_passes))}}};
  // The sums are zeroed, read, and written at half the size.
  const double sums_seconds =
      2 * kLaunchSeconds + 2.5 * dq_sums_bytes(task) / device.bytes_per_second;
  result.candidates.push_back(
      {.config = "one_pass",
       .seconds = terms_seconds + seconds(Sweep::all_gradients) + sums_seconds,
       .workspace_bytes = workspace(Sweep::all_gradients) + dq_sums_bytes(task),
       .deterministic = false,
       .build = ready(bound(run_one_pass))});
  return result;
}

}  // namespace cortado::attention
