#include <algorithm>
#include <cmath>

#include "ops/attention/packed_mask.cuh"

namespace cortado::attention {
namespace {

constexpr int kLanesToARow = 8;
constexpr int kRowsToAThread = 4;
constexpr int kRowThreads = RowTerms::kPadding * kLanesToARow / kRowsToAThread;

// A block takes 128 queries of one head.
template <class T>
__global__ void __launch_bounds__(kRowThreads, 1)
    find_row_terms(const __grid_constant__ Operands p, RowTerms terms) {
  const int tiles = terms.pitch / RowTerms::kPadding;
  const int head = blockIdx.x / tiles % p.heads, sample = blockIdx.x / tiles / p.heads;
  const int first = blockIdx.x % tiles * RowTerms::kPadding + threadIdx.x / kLanesToARow;
  const int lane = threadIdx.x % kLanesToARow;
  const auto query_of = [&](int i) { return first + i * (kRowThreads / kLanesToARow); };
  wait_for_previous_kernel();
  const int queries = p.extent(sample).queries;

  float log_sum = -INFINITY;
  if (lane < kRowsToAThread && query_of(lane) < queries) {
    log_sum = p.log_sum(sample, head, query_of(lane));
  }
  float means[kRowsToAThread] = {};
  for (int column = 8 * lane; column < p.value_size; column += 8 * kLanesToARow) {
    Octet<T> ys[kRowsToAThread], dys[kRowsToAThread];
#pragma unroll
    for (int i = 0; i < kRowsToAThread; ++i) {
      const int query = min(query_of(i), p.queries - 1);
      ys[i] = Octet<T>::load(static_cast<T*>(p.y.data) + p.y.at(sample, head, query) + column);
      dys[i] = Octet<T>::load(static_cast<T*>(p.dy.data) + p.dy.at(sample, head, query) + column);
    }
#pragma unroll
    for (int i = 0; i < kRowsToAThread; ++i) {
      float y[8], dy[8];
      ys[i].unpack(y);
      dys[i].unpack(dy);
#pragma unroll
      for (int j = 0; j < 8; ++j) means[i] += y[j] * dy[j];
    }
  }
#pragma unroll
  for (int i = 0; i < kRowsToAThread; ++i) {
    for (int distance = 1; distance < kLanesToARow; distance *= 2) {
      means[i] += __shfl_xor_sync(kAllLanes, means[i], distance);
    }
    if (lane != i) continue;
    const int64_t at = terms.at(p, sample, head, query_of(i));
    const QueryTerms found = QueryTerms::of(p, log_sum, means[i]);
    terms.log_sums[at] = found.log_sum;
    terms.means[at] = found.mean;
  }
}

bool has_aligned_rows(const Tensor& tensor) {
  for (int axis = 0; axis < 3; ++axis) {
    if (tensor.sizes[axis] > 1 && tensor.strides[axis] * size_of(tensor.type) % 16 != 0)
      return false;
  }
  return tensor.strides[3] == 1 && tensor.alignment() >= 16;
}

}  // namespace

std::string tensor_core_obstacle(const Task& task) {
  const DataType type = task.q.type;
  if (type == DataType::f32 && task.settings.math != Math::tf32) return "f32 needs math=tf32";
  for (const Tensor* tensor :
       {&task.q, &task.k, &task.v, &task.y, &task.dy, &task.dq, &task.dk, &task.dv}) {
    if (!*tensor) continue;
    if (tensor->type != type) return "its tensors must have one type";
    if (tensor->count() == 0) return "a tensor is empty";
    if (tensor->sizes[3] % 8 != 0 || tensor->sizes[3] > 128) {
      return "head sizes must be multiples of 8, up to 128";
    }
    if (!has_aligned_rows(*tensor)) return "each row must be contiguous and aligned to 16 bytes";
    if (tensor->count() / tensor->sizes[3] > (1 << 30)) return "it takes up to 2^30 rows";
  }
  const Tensor& mask = task.settings.mask;
  if (mask && mask.type != type && mask.type != DataType::f32) {
    return "the mask must be f32 or of q's type";
  }
  if (mask && PackedMask(task, Sweep::forward, PackedMask::kMostColumns).bytes() > size_t{1}
                                                                                       << 36) {
    return "the mask's copy would pass 64 GiB";
  }
  return "";
}

int extra_flops(const Task& task) {
  return (task.settings.mask ? 150 : 0) + (task.settings.dropout > 0 ? 120 : 0);
}

double pass_seconds(const Task& task, const Device& device, Sweep pass, int rows, int columns,
                    double efficiency) {
  const Tensor& kept = by_key(pass) ? task.k : task.q;
  const int64_t group = by_key(pass) ? task.q.sizes[1] / task.k.sizes[1] : 1;
  const double jobs = kept.sizes[0] * kept.sizes[1] * ceil_div(kept.sizes[2], rows);
  double steps = ceil_div((by_key(pass) ? task.q : task.k).sizes[2], columns) * group;
  if (task.settings.causal != Causal::none) steps = (steps + 1) / 2;
  // For each pass: its products, and how many flops take as long as the rest of a score's
  // arithmetic. Fitted on an H100, at head sizes 64 and 128, as is the time that a job spends
  // starting and ending.
  constexpr std::pair<int, int> kWork[] = {{2, 160}, {3, 130}, {4, 230}, {5, 440}};
  constexpr double kSecondsPerRow = 1.1e-6 / 128;
  const auto [products, other_flops] = kWork[static_cast<int>(pass)];
  const int width = size_of(task.q.type) / 2;  // TF32 runs at half the rate
  const int score_flops = 2 * products * tile_depth(task) * width + other_flops + extra_flops(task);
  const double rate = efficiency * device.tensor_flops / device.processors;
  const double job_seconds = rows * (steps * columns * score_flops / rate + kSecondsPerRow);
  return kLaunchSeconds + std::max(std::ceil(jobs / device.processors) * job_seconds,
                                   task.bytes() / device.bytes_per_second);
}

double RowTerms::seconds(const Task& task, const Device& device) {
  return kLaunchSeconds + 2.0 * task.y.count() * size_of(task.y.type) / device.bytes_per_second;
}

size_t RowTerms::bytes(const Task& task) {
  if (!task.backward()) return 0;
  const Dims& sizes = task.q.sizes;
  return 2 * sizeof(float) * sizes[0] * sizes[1] * round_up(sizes[2], kPadding);
}

RowTerms RowTerms::find(const Operands& p, const Arguments& args) {
  const int pitch = round_up(p.queries, kPadding);
  const int64_t count = int64_t{p.batch} * p.heads * pitch;
  auto* memory = static_cast<float*>(args.workspace);
  const RowTerms terms{memory, memory + count, pitch};
  launch(dispatch_floating(p.y.type, []<class T>(T) { return &find_row_terms<T>; }),
         {.grid = static_cast<unsigned>(count / kPadding), .block = kRowThreads, .early = true},
         args.stream, p, terms);
  return terms;
}

}  // namespace cortado::attention
