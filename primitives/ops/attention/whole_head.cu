// The backward pass of a short sequence, such as a vision transformer's 197 tokens. A block holds a
// whole head, so each score is found once and nothing is summed across blocks. It works in steps of
// 16, where tiles of 128 would spend two fifths of their work on padding.
//
// Warps: one for each 16 keys, whose k and v it holds while it goes through the queries and sums dk
//   and dv. It leaves ds^T in shared memory. Then each warp takes 16 queries, and sums their dq.
// Shared memory: q, dy, v and k, as swizzled rows of 128 bytes; ds^T; the queries' terms.
// The grid is persistent. The next head is drawn into L2 during the first half, and its q, dy and v
// into shared memory during the second.
#include "cuda/sm80/warp.cuh"
#include "ops/attention/engines.hpp"
#include "ops/attention/scores.cuh"
#include "runtime/occupancy.hpp"

namespace cortado::attention {
namespace whole_head {
namespace {

constexpr int kHeadDepth = 64;
constexpr int kHeadRowBytes = 2 * kHeadDepth;
constexpr int kMostWarps = 13;

// `rows` is the longer of the two lengths, rounded up to 16. An odd number of 16-byte units in a
// row of ds^T keeps its reads and writes clear of bank conflicts.
constexpr int ds_pitch(int rows) { return 2 * rows + 16; }
constexpr size_t head_bytes(int rows) { return rows * (4 * kHeadRowBytes + ds_pitch(rows) + 8); }

template <class T>
class Head {
  using Sums = float[kHeadDepth / 8][4];
  enum Tile { kQ, kDy, kV, kK, kTiles };

 public:
  CORTADO_DEVICE explicit Head(const Operands& p) : p_(p) {}

  CORTADO_DEVICE void run() const {
    const int heads = p_.batch * p_.heads;
    wait_for_previous_kernel();
    fetch_streamed(blockIdx.x);
    for (int job = blockIdx.x; job < heads; job += gridDim.x) {
      copy_tile(kK, p_.k, job, p_.keys, p_.head_size);
      find_terms(job);
      warp::commit_copies();
      warp::wait_for_copies<0>();
      __syncthreads();
      const int next = job + gridDim.x;
      if (next < heads) prefetch(next);
      if (first_ < p_.keys) sum_key_gradients(job);
      __syncthreads();  // ds^T is whole, and q, dy and v are free
      if (next < heads) fetch_streamed(next);
      if (first_ < p_.queries) sum_query_gradient(job);
      __syncthreads();  // and now k and ds^T
    }
  }

 private:
  CORTADO_DEVICE std::byte* unit(int tile, int row, int octet) const {
    return warp::dynamic_shared_memory() + (tile * rows_ + row) * kHeadRowBytes +
           (octet ^ row % 8) * 16;
  }
  // What this lane gives ldmatrix for one step of the depth of the 16 rows from `first` on. It is
  // the same unit() as for the first step of the first rows, moved by cheaper arithmetic.
  CORTADO_DEVICE uint32_t matrix(Tile tile, int first, int step, bool by_rows) const {
    const uint32_t lane = lane_;
    const uint32_t start =
        by_rows ? warp::shared_address(unit(0, lane % 16, lane / 16))
                : warp::shared_address(unit(0, lane % 8 + lane / 16 * 8, lane / 8 % 2));
    return (start + (tile * rows_ + first) * kHeadRowBytes) ^ step * 32;
  }
  CORTADO_DEVICE std::byte* ds(int key, int query) const {
    return unit(kTiles, 0, 0) + key * ds_pitch(rows_) + 2 * query;
  }
  CORTADO_DEVICE QueryTerms* terms() const { return reinterpret_cast<QueryTerms*>(ds(rows_, 0)); }

  CORTADO_DEVICE const T* row_of(const View& view, int job, int row) const {
    return static_cast<const T*>(view.data) + view.at(job / p_.heads, job % p_.heads, row);
  }

  // Eight threads share a row, so the block takes a quarter of the rows at a time.
  CORTADO_DEVICE int own_row(int quarter) const { return quarter * rows_ / 4 + threadIdx.x / 8; }

  CORTADO_DEVICE void copy_tile(Tile tile, const View& view, int job, int length, int width) const {
    const int octet = threadIdx.x % 8;
    const T* first = row_of(view, job, 0) + 8 * octet;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int row = own_row(quarter);
      warp::copy_async<16>(unit(tile, row, octet), first + row * view.strides[2],
                           row < length && 8 * octet < width);
    }
  }
  CORTADO_DEVICE void fetch_streamed(int job) const {
    copy_tile(kQ, p_.q, job, p_.queries, p_.head_size);
    copy_tile(kDy, p_.dy, job, p_.queries, p_.value_size);
    copy_tile(kV, p_.v, job, p_.keys, p_.value_size);
  }
  CORTADO_DEVICE void prefetch(int job) const {
    const int row = threadIdx.x / 2, half = threadIdx.x % 2 * kHeadDepth / 2;
    const auto draw = [&](const View& view, int length, int width) {
      if (row < length && half < width) prefetch_to_l2(row_of(view, job, row) + half);
    };
    draw(p_.q, p_.queries, p_.head_size);
    draw(p_.k, p_.keys, p_.head_size);
    draw(p_.v, p_.keys, p_.value_size);
    draw(p_.y, p_.queries, p_.value_size);
    draw(p_.dy, p_.queries, p_.value_size);
  }

  // Padding has a log sum of +inf, so its probabilities are 0.
  CORTADO_DEVICE void find_terms(int job) const {
    const int column = threadIdx.x % 8 * 8;
    Octet<T> y[4] = {}, dy[4] = {};
    float log_sums[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int row = own_row(quarter);
      log_sums[quarter] =
          row < p_.queries ? p_.log_sum(job / p_.heads, job % p_.heads, row) : -INFINITY;
      if (row >= p_.queries || column >= p_.value_size) continue;
      y[quarter] = Octet<T>::load(row_of(p_.y, job, row) + column);
      dy[quarter] = Octet<T>::load(row_of(p_.dy, job, row) + column);
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      float a[8], b[8], mean = 0;
      y[quarter].unpack(a);
      dy[quarter].unpack(b);
#pragma unroll
      for (int i = 0; i < 8; ++i) mean = fmaf(a[i], b[i], mean);
      for (int distance = 1; distance < 8; distance *= 2)
        mean += __shfl_xor_sync(kAllLanes, mean, distance);
      if (column == 0) terms()[own_row(quarter)] = QueryTerms::of(p_, log_sums[quarter], mean);
    }
  }

  // scores (16 x 16) = held rows times the tile's 16 rows from `row` on.
  CORTADO_DEVICE void dots(float (&scores)[2][4], const uint32_t (&held)[kHeadDepth / 16][4],
                           Tile tile, int row) const {
#pragma unroll
    for (int step = 0; step < kHeadDepth / 16; ++step) {
      uint32_t b[4];
      warp::load_matrices<false>(b, matrix(tile, row, step, false));
      warp::multiply<T>(scores[0], held[step], b[0], b[1]);
      warp::multiply<T>(scores[1], held[step], b[2], b[3]);
    }
  }
  // sums += weights (16 x 16) times those rows.
  CORTADO_DEVICE void add_weighted(Sums& sums, const uint32_t (&weights)[4], Tile tile,
                                   int row) const {
#pragma unroll
    for (int step = 0; step < kHeadDepth / 16; ++step) {
      uint32_t b[4];
      warp::load_matrices<true>(b, matrix(tile, row, step, true));
      warp::multiply<T>(sums[2 * step], weights, b[0], b[1]);
      warp::multiply<T>(sums[2 * step + 1], weights, b[2], b[3]);
    }
  }
  CORTADO_DEVICE void store(const View& view, int job, int length, int width, const Sums& sums,
                            float factor) const {
    float flat[kHeadDepth / 2];
    memcpy(flat, sums, sizeof(flat));
    ResultRows<>{job / p_.heads, job % p_.heads, first_, length, length}.store<T>(view, width, flat,
                                                                                  {factor, factor});
  }

  CORTADO_DEVICE void sum_key_gradients(int job) const {
    uint32_t k[kHeadDepth / 16][4], v[kHeadDepth / 16][4];
#pragma unroll
    for (int step = 0; step < kHeadDepth / 16; ++step) {
      warp::load_matrices<false>(k[step], matrix(kK, first_, step, true));
      warp::load_matrices<false>(v[step], matrix(kV, first_, step, true));
    }
    Sums dk = {}, dv = {};
    const int key = first_ + lane_row();
#pragma unroll 1
    for (int query = 0; query < p_.queries; query += 16) {
      float scores[2][4] = {}, gradients[2][4] = {};
      dots(scores, k, kQ, query);
      dots(gradients, v, kDy, query);
      uint32_t probabilities[4], slopes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {  // two queries of one key
        const int column = query + i / 2 * 8 + lane_column(), row = key + i % 2 * 8;
        const float4 term = *reinterpret_cast<const float4*>(terms() + column);
        const float* score = &scores[i / 2][i % 2 * 2];
        const float* gradient = &gradients[i / 2][i % 2 * 2];
        const float factor = p_.scale * kLog2e;
        const float left = row < p_.keys ? power_of_two(score[0] * factor - term.x) : 0;
        const float right = row < p_.keys ? power_of_two(score[1] * factor - term.z) : 0;
        probabilities[i] = pack_pair<T>(left, right);
        slopes[i] = pack_pair<T>(left * (gradient[0] - term.y), right * (gradient[1] - term.w));
        *reinterpret_cast<uint32_t*>(ds(row, column)) = slopes[i];
      }
      add_weighted(dv, probabilities, kDy, query);
      add_weighted(dk, slopes, kQ, query);
    }
    store(p_.dk, job, p_.keys, p_.head_size, dk, p_.scale);
    store(p_.dv, job, p_.keys, p_.value_size, dv, 1);
  }

  CORTADO_DEVICE void sum_query_gradient(int job) const {
    Sums dq = {};
#pragma unroll 2
    for (int key = 0; key < p_.keys; key += 16) {
      uint32_t slopes[4];
      warp::load_matrices<true>(slopes,
                                ds(key + lane_ % 8 + lane_ / 16 * 8, first_ + lane_ / 8 % 2 * 8));
      add_weighted(dq, slopes, kK, key);
    }
    store(p_.dq, job, p_.queries, p_.head_size, dq, p_.scale);
  }

  const Operands& p_;
  const int rows_ = blockDim.x / 2;
  const int lane_ = threadIdx.x % kWarpSize;
  const int first_ = threadIdx.x / kWarpSize * 16;  // of this warp's keys, and then queries
};

template <class T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 1)
    whole_head_backward(const __grid_constant__ Operands p) {
  if constexpr (warp::kMultiplies<T>) Head<T>(p).run();
}

}  // namespace
}  // namespace whole_head

Offer whole_head_engine(const Task& task, const Device& device) {
  using namespace whole_head;
  if (const std::string why = obstacle_to_mma(device, task.q.type); !why.empty())
    return decline(why);
  if (std::string why = tensor_core_obstacle(task); !why.empty()) return decline(why);
  if (task.q.type == DataType::f32) return decline("it takes bf16 or f16");
  const AttentionSettings& s = task.settings;
  if (!task.backward() || task.has_extras() || s.causal != Causal::none || s.query_lengths ||
      s.key_lengths || task.k.sizes[1] != task.q.sizes[1]) {
    return decline("it takes a backward pass with no mask, dropout, lengths or shared keys");
  }
  const int64_t warps = ceil_div(std::max(task.q.sizes[2], task.k.sizes[2]), 16);
  if (tile_depth(task) > kHeadDepth || warps > kMostWarps ||
      head_bytes(warps * 16) > device.shared_bytes)
    return decline("a head does not fit in shared memory");

  const int64_t heads = task.q.sizes[0] * task.q.sizes[1];
  const int64_t resident = resident_blocks(device, head_bytes(warps * 16), kMostWarps / warps);
  const int64_t blocks = std::min(heads, resident * device.processors);
  // Five products, at the share of the tensor cores' rate that shared memory can feed.
  const double flops =
      10.0 * kHeadDepth * round_up(task.q.sizes[2], 16) * round_up(task.k.sizes[2], 16);
  const double head_seconds = flops * device.processors / (0.3 * device.tensor_flops);
  const double seconds =
      kLaunchSeconds + overlapped(ceil_div(heads, device.processors) * head_seconds +
                                      ceil_div(heads, blocks) * 1.5e-6,
                                  task.bytes() / device.bytes_per_second);
  const Launch how = {static_cast<unsigned>(blocks), static_cast<unsigned>(warps * kWarpSize),
                      head_bytes(warps * 16), true};
  return offer(seconds, [task, how](const Arguments& args) {
    launch(task.q.type == DataType::bf16 ? whole_head_backward<bf16> : whole_head_backward<f16>,
           how, args.stream, Operands(task, args));
  });
}

}  // namespace cortado::attention
