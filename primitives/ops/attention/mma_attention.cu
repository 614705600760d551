// The `sm80` engine: the passes of passes.cuh on mma.sync, for Ampere and later.
//
// Tile: 64 rows by 64 columns a step. Each of a block's four warps has 16 rows.
// Shared memory: the kept tiles, then two stages of the two streamed tiles, which cp.async fills a
//   step ahead. A tile is 64 x kDepth, with each row's 16-byte chunks permuted against conflicts.
// Barriers: one __syncthreads() a step, after which this step's stage is full and the other free.
#include "cuda/sm80/warp.cuh"
#include "ops/attention/engines.hpp"
#include "ops/attention/scores.cuh"

namespace cortado::attention {
namespace {

constexpr int kTile = 64;
constexpr int kThreads = kTile / 16 * kWarpSize;

constexpr int shared_bytes(Sweep pass, int depth) {
  return (kept_tiles(pass) + 4) * kTile * depth * 2;
}

template <class T, int kDepth>
struct Tile {
  static constexpr int kChunks = kDepth / 8;
  int index;

  CORTADO_DEVICE std::byte* chunk(int row, int which) const {
    return warp::dynamic_shared_memory() +
           ((index * kTile + row) * kChunks + (which ^ row % 8)) * 16;
  }

  // Starts copying rows from `first` on. What lies past `end` or `width` becomes 0.
  CORTADO_DEVICE void fetch(const View& view, int sample, int head, int first, int end,
                            int width) const {
    const int which = threadIdx.x % kChunks;
    const T* from = static_cast<const T*>(view.data) + view.at(sample, head, first) + 8 * which;
#pragma unroll
    for (int i = 0; i < kTile; i += kThreads / kChunks) {
      const int row = i + threadIdx.x / kChunks;
      const bool present = first + row < end && 8 * which < width;
      warp::copy_async<16>(chunk(row, which), present ? from + row * view.strides[2] : view.data,
                           present);
    }
  }

  // sums += (this warp's rows) other^T
  CORTADO_DEVICE void add_dots(Tile other, float (&sums)[kTile / 2]) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int slice = 0; slice < kDepth / 16; ++slice) {
      uint32_t a[4], b[4];
      warp::load_matrices<false>(
          a, chunk(threadIdx.x / kWarpSize * 16 + lane % 16, 2 * slice + lane / 16));
#pragma unroll
      for (int column = 0; column < kTile; column += 16) {
        warp::load_matrices<false>(
            b, other.chunk(column + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2));
        multiply_16_columns(sums + column / 2, a, b);
      }
    }
  }

  // sums += weights (this tile)
  CORTADO_DEVICE void add_weighted(const float (&weights)[kTile / 2],
                                   float (&sums)[kDepth / 2]) const {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t pairs[kTile / 4], b[4];
    pack<T>(weights, pairs);
#pragma unroll
    for (int slice = 0; slice < kTile / 16; ++slice) {
      const uint32_t* from = pairs + 4 * slice;
      const uint32_t a[4] = {from[0], from[1], from[2], from[3]};
#pragma unroll
      for (int column = 0; column < kDepth; column += 16) {
        warp::load_matrices<true>(b, chunk(16 * slice + lane % 16, column / 8 + lane / 16));
        multiply_16_columns(sums + column / 2, a, b);
      }
    }
  }

 private:
  CORTADO_DEVICE static void multiply_16_columns(float* sums, const uint32_t (&a)[4],
                                                 const uint32_t (&b)[4]) {
    warp::multiply<T>(*reinterpret_cast<float(*)[4]>(sums), a, b[0], b[1]);
    warp::multiply<T>(*reinterpret_cast<float(*)[4]>(sums + 4), a, b[2], b[3]);
  }
};

template <class T, int kDepth, Sweep kPass>
CORTADO_DEVICE void run_job(const Operands& p, const RowTerms& terms,
                            const Job<kPass, kTile, kTile>& job) {
  using Shared = Tile<T, kDepth>;
  constexpr bool kByKey = by_key(kPass);
  constexpr int kKept = kept_tiles(kPass);
  const int rows = kByKey ? job.extent.keys : job.extent.queries;
  const int columns = kByKey ? job.extent.queries : job.extent.keys;
  const auto fetch_step = [&](Step step, int stage) {
    const int head = job.streamed_head(p, step);
    Shared{kKept + 2 * stage}.fetch(kByKey ? p.q : p.k, job.sample, head, step.column, columns,
                                    p.head_size);
    Shared{kKept + 2 * stage + 1}.fetch(kByKey ? p.dy : p.v, job.sample, head, step.column, columns,
                                        p.value_size);
    warp::commit_copies();
  };
  Shared{0}.fetch(kByKey ? p.k : p.q, job.sample, job.head, job.row, rows, p.head_size);
  if constexpr (kKept == 2) {
    Shared{1}.fetch(kByKey ? p.v : p.dy, job.sample, job.head, job.row, rows, p.value_size);
  }
  Step step = job.first_step(p);
  fetch_step(step, 0);

  const int row = job.row + threadIdx.x / kWarpSize * 16;
  float by_first[kDepth / 2] = {};   // sums of the first streamed tile: dq or dk
  float by_second[kDepth / 2] = {};  // and of the second: y or dv
  OnlineSoftmax softmax;
#pragma unroll 1
  for (int i = 0; i < job.steps; ++i, step = job.after(step)) {
    warp::wait_for_copies<0>();
    __syncthreads();
    if (i + 1 < job.steps) fetch_step(job.after(step), (i + 1) % 2);
    const Shared first{kKept + i % 2 * 2}, second{first.index + 1};
    const ScoreTile<T, kTile, kByKey, true> tile{p, job.extent, job.sample, row, step};
    float scores[kTile / 2] = {};
    Shared{0}.add_dots(first, scores);
    if constexpr (kPass == Sweep::forward) {
      softmax.absorb(tile, scores);
      softmax.decay(by_second);
    } else {
      const int64_t at = terms.at(p, job.sample, step.head,
                                  kByKey ? step.column + lane_column() : row + lane_row());
      const auto query_of = [](int value) {
        return kByKey ? column_of(value) : 8 * half_of(value);
      };
      float gradients[kTile / 2] = {};
      tile.find_probabilities(scores, [&](int j) { return terms.log_sums[at + query_of(j)]; });
      Shared{1}.add_dots(second, gradients);
      tile.find_gradients(scores, gradients, [&](int j) { return terms.means[at + query_of(j)]; });
      first.add_weighted(gradients, by_first);
    }
    if constexpr (kPass != Sweep::query_gradient) second.add_weighted(scores, by_second);
  }

  const ResultRows result{job.sample, job.head, row, rows, kByKey ? p.keys : p.queries};
  if constexpr (kPass == Sweep::forward) {
    softmax.finish<T>(p, result, by_second);
  } else {
    result.store<T>(kByKey ? p.dk : p.dq, p.head_size, by_first, {p.scale, p.scale});
    if constexpr (kByKey) result.store<T>(p.dv, p.value_size, by_second, {1, 1});
  }
}

template <class T, int kDepth, Sweep kPass>
__global__ void __launch_bounds__(kThreads)
    mma_attention(const __grid_constant__ Operands p, RowTerms terms, int heads, int tiles) {
#if __CUDA_ARCH__ >= 800
  // Under a causal mask the longest jobs start first.
  const int tile = by_key(kPass) ? blockIdx.x % tiles : tiles - 1 - blockIdx.x % tiles;
  const int head = blockIdx.x / tiles;
  run_job<T, kDepth, kPass>(p, terms, {p, head / heads, head % heads, tile});
#endif
}

template <Sweep kPass>
void start(const Task& task, const Operands& p, const RowTerms& terms, const Stream& stream) {
  const int depth = tile_depth(task);
  const auto kernel =
      task.q.type == DataType::bf16
          ? (depth == 64 ? mma_attention<bf16, 64, kPass> : mma_attention<bf16, 128, kPass>)
          : (depth == 64 ? mma_attention<f16, 64, kPass> : mma_attention<f16, 128, kPass>);
  const Dims& sizes = (by_key(kPass) ? task.k : task.q).sizes;
  const int64_t tiles = ceil_div(sizes[2], kTile);
  launch(kernel,
         {.grid = static_cast<unsigned>(sizes[0] * sizes[1] * tiles),
          .block = kThreads,
          .shared_bytes = static_cast<size_t>(shared_bytes(kPass, depth))},
         stream, p, terms, sizes[1], tiles);
}

void run(const Task& task, const Arguments& args) {
  const Operands p(task, args);
  if (!task.backward()) return start<Sweep::forward>(task, p, {}, args.stream);
  const RowTerms terms = RowTerms::find(p, args);
  start<Sweep::query_gradient>(task, p, terms, args.stream);
  start<Sweep::key_gradients>(task, p, terms, args.stream);
}

}  // namespace

Offer sm80_engine(const Task& task, const Device& device) {
  if (const std::string why = obstacle_to_sm80(device); !why.empty()) return decline(why);
  if (std::string reason = tensor_core_obstacle(task); !reason.empty()) return decline(reason);
  const auto seconds = [&](Sweep pass) {
    return pass_seconds(task, device, pass, kTile, kTile, device.architecture == 90 ? 0.42 : 0.7);
  };
  return offer(
      task.backward() ? RowTerms::seconds(task, device) + seconds(Sweep::query_gradient) +
                            seconds(Sweep::key_gradients)
                      : seconds(Sweep::forward),
      [task](const Arguments& args) { run(task, args); }, RowTerms::bytes(task));
}

}  // namespace cortado::attention
