// The passes that the tensor-core engines make. In each, a block keeps a tile of rows from
// one side of the scores and streams the other side past it, a tile of columns at a step:
//
//   pass             rows     keeps    streams   products at a step
//   forward          queries  q        k, v      s = q k^T                  y += p v
//   query_gradient   queries  q, dy    k, v      s = q k^T   dp = dy v^T    dq += ds k
//   key_gradients    keys     k, v     q, dy     s = k q^T   dp = v dy^T    dv += p dy   dk += ds q
//
// Every sum stays in one thread's registers from its first term to its last, so there are no
// atomics and the results repeat bit for bit. The price is that s and dp are found twice. So for
// long sequences Hopper also has all_gradients: key_gradients, which adds ds^T k to dq with
// atomics.
#pragma once

#include <string>

#include "cuda/kernel.cuh"
#include "ops/attention/task.hpp"

namespace cortado::attention {

enum class Sweep { forward, query_gradient, key_gradients, all_gradients };

constexpr float kLog2e = 1.44269504089F;

constexpr bool by_key(Sweep pass) { return pass >= Sweep::key_gradients; }
constexpr int kept_tiles(Sweep pass) { return pass == Sweep::forward ? 1 : 2; }

// Why tensor cores cannot take the task, or "".
std::string tensor_core_obstacle(const Task& task);

// The width of the kernels' tiles of q, k and v. Narrower heads are padded with zeros.
inline int tile_depth(const Task& task) {
  return task.q.sizes[3] <= 64 && task.v.sizes[3] <= 64 ? 64 : 128;
}

// How many flops on tensor cores take as long as a score's additive mask and dropout.
int extra_flops(const Task& task);

// The time of one pass in tiles of this size, if the tensor cores reach this share of their rate.
double pass_seconds(const Task& task, const Device& device, Sweep pass, int rows, int columns,
                    double efficiency);

// What the backward passes need of a query.
struct QueryTerms {
  float log_sum;  // to base 2; +inf if it sees no key, so that its probabilities are 0
  float mean;     // of the probabilities' gradients, under them, without dropout's scale

  // From the forward pass's log sum, which is -inf for padding, and dot(y, dy).
  CORTADO_DEVICE static QueryTerms of(const Operands& p, float log_sum, float dot) {
    log_sum *= kLog2e;
    if (log_sum == -INFINITY) return {INFINITY, 0};
    // A row that a huge finite mask covers has a log sum too coarse to cancel its scores. Raising
    // it by its rounding errors keeps the powers from overflowing.
    return {log_sum < -0x1p20F ? log_sum * (1 - 0x1p-21F) : log_sum, dot * (1 - p.dropout)};
  }
};

// Every query's terms, in the workspace. Each head's are padded to whole tiles.
struct RowTerms {
  static constexpr int kPadding = 128;
  float* log_sums;
  float* means;
  int pitch;

  static size_t bytes(const Task& task);
  static double seconds(const Task& task, const Device& device);
  // Queues the kernel that fills them in.
  static RowTerms find(const Operands& p, const Arguments& args);

  CORTADO_DEVICE int64_t at(const Operands& p, int sample, int head, int query) const {
    return (int64_t{sample} * p.heads + head) * pitch + query;
  }
};

// A tile of columns.
struct Step {
  int head;  // of the queries
  int column;
};

// A tile of rows, and the steps that it takes. There is always one, even if it is all masked.
template <Sweep kPass, int kRows, int kColumns>
struct Job {
  static constexpr bool kByKey = by_key(kPass);
  int sample, head, row;
  Extent extent;
  int first_column, column_end, steps;

  // A whole warp calls this. The shuffles show the compiler that the results are uniform.
  CORTADO_DEVICE Job(const Operands& p, int its_sample, int its_head, int tile)
      : sample(its_sample), head(its_head), row(tile * kRows), extent(p.extent(sample)) {
    extent = {__shfl_sync(kAllLanes, extent.queries, 0), __shfl_sync(kAllLanes, extent.keys, 0),
              __shfl_sync(kAllLanes, extent.diagonal, 0)};
    if constexpr (kByKey) {
      first_column = min(extent.first_query(row), p.queries - 1) / kColumns * kColumns;
      column_end = extent.queries;
    } else {
      first_column = 0;
      column_end = row < extent.queries ? extent.key_end(min(row + kRows, extent.queries) - 1) : 0;
    }
    steps = max(ceil_div(column_end - first_column, kColumns), 1) * (kByKey ? p.group : 1);
  }

  CORTADO_DEVICE Step first_step(const Operands& p) const {
    return {kByKey ? head * p.group : head, first_column};
  }
  // Keys meet the queries of each head that shares them, one head after another.
  CORTADO_DEVICE Step after(Step step) const {
    if (kByKey && step.column + kColumns >= column_end) return {step.head + 1, first_column};
    return {step.head, step.column + kColumns};
  }
  CORTADO_DEVICE int streamed_head(const Operands& p, Step step) const {
    return kByKey ? step.head : head / p.group;
  }
};

}  // namespace cortado::attention
