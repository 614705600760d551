// The `sm80` engine: the passes of passes.cuh on mma.sync, in bf16, f16 or TF32.
//
// Tile: 64 rows by 64, 32 or 16 columns a step. Each of a block's four warps has 16 rows.
// Shared memory: the kept tiles, then two stages of the two streamed tiles, which cp.async fills a
//   step ahead. A tile's rows are kDepth long, with their 16-byte chunks permuted against
//   conflicts.
// Barriers: one __syncthreads() a step, after which this step's stage is full and the other free.
#include "cuda/sm80/warp.cuh"
#include "ops/attention/engines.hpp"
#include "ops/attention/scores.cuh"

namespace cortado::attention {
namespace {

constexpr int kKeptRows = 64;
constexpr int kThreads = kKeptRows / 16 * kWarpSize;

template <class T, int kDepth, int kRows>
struct Tile {
  static constexpr int kChunkElements = 16 / sizeof(T);
  static constexpr int kChunks = kDepth / kChunkElements;
  static constexpr int kBytes = kRows * kChunks * 16;
  uint32_t start;

  CORTADO_DEVICE uint32_t chunk(uint32_t row, uint32_t which) const {
    return start + (row * kChunks + (which ^ row % 8)) * 16;
  }
  // Moves from a chunk by constants, which costs at most one instruction. `rows` is a multiple of
  // 8, and `chunks` has no bit in common with the chunk's own number.
  CORTADO_DEVICE static uint32_t moved(uint32_t address, int rows, int chunks) {
    return (address ^ chunks % 8 * 16) + (rows * kChunks + chunks / 8 * 8) * 16;
  }

  // Starts copying rows from `first` on. What lies past `end` or `width` becomes 0.
  CORTADO_DEVICE void fetch(const View& view, int sample, int head, int first, int end,
                            int width) const {
    constexpr int kRowsAtOnce = kThreads / kChunks;
    const int row = threadIdx.x / kChunks, which = threadIdx.x % kChunks;
    const int column = kChunkElements * which, rows_left = column < width ? end - first - row : 0;
    const T* from = static_cast<const T*>(view.data) + view.at(sample, head, first + row) + column;
#pragma unroll
    for (int i = 0; i < kRows; i += kRowsAtOnce, from += kRowsAtOnce * view.strides[2]) {
      warp::copy_async<16>(moved(chunk(row + i % 8, which), i / 8 * 8, 0), from, i < rows_left);
    }
  }

  // sums += (this warp's rows) other^T
  template <int kColumns>
  CORTADO_DEVICE void add_dots(Tile<T, kDepth, kColumns> other, float (&sums)[kColumns / 2]) const {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t left = chunk(threadIdx.x / kWarpSize * 16 + lane % 16, lane / 16);
    const uint32_t right = other.chunk(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int slice = 0; slice < kChunks / 2; ++slice) {
      uint32_t a[4], b[4];
      warp::load_matrices<false>(a, moved(left, 0, 2 * slice));
      round(a);
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        warp::load_matrices<false>(b, moved(right, column, 2 * slice));
        round(b);
        multiply(sums + column / 2, a, b[0], b[1]);
        multiply(sums + column / 2 + 4, a, b[2], b[3]);
      }
    }
  }

  // sums += weights (this tile)
  CORTADO_DEVICE void add_weighted(const float (&weights)[kRows / 2],
                                   float (&sums)[kDepth / 2]) const
    requires(sizeof(T) == 2)
  {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t pairs[kRows / 4], b[4];
    pack<T>(weights, pairs);
#pragma unroll
    for (int slice = 0; slice < kRows / 16; ++slice) {
      const uint32_t* from = pairs + 4 * slice;
      const uint32_t a[4] = {from[0], from[1], from[2], from[3]};
#pragma unroll
      for (int column = 0; column < kDepth; column += 16) {
        warp::load_matrices<true>(b, moved(chunk(lane % 16, lane / 16), 16 * slice, column / 8));
        multiply(sums + column / 2, a, b[0], b[1]);
        multiply(sums + column / 2 + 4, a, b[2], b[3]);
      }
    }
  }

  // The same in TF32, which ldmatrix cannot transpose. Two permutations make up for that. A lane's
  // weights 2 t and 2 t + 1 stand for the instruction's t and t + 4, so they stay where they are.
  // And the four columns of a chunk go to four products, so that a lane's sums 4 j and 4 j + 1 are
  // columns 8 t + j and 8 t + 4 + j out of 32.
  CORTADO_DEVICE void add_weighted(const float (&weights)[kRows / 2],
                                   float (&sums)[kDepth / 2]) const
    requires(sizeof(T) == 4)
  {
#pragma unroll
    for (int slice = 0; slice < kRows / 8; ++slice) {
      const float* from = weights + 4 * slice;
      uint32_t a[4] = {__float_as_uint(from[0]), __float_as_uint(from[2]), __float_as_uint(from[1]),
                       __float_as_uint(from[3])};
      round(a);
#pragma unroll
      for (int column = 0; column < kDepth; column += 32) {
        uint32_t b[2][4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint4 four = *static_cast<const uint4*>(__cvta_shared_to_generic(
              moved(chunk(lane_column() + i, lane_row()), 8 * slice, column / 4)));
          memcpy(b[i], &four, sizeof(four));
          round(b[i]);
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) multiply(sums + column / 2 + 4 * j, a, b[0][j], b[1][j]);
      }
    }
  }

 private:
  CORTADO_DEVICE static void round(uint32_t (&fragment)[4]) {
#pragma unroll
    for (uint32_t& word : fragment) word = warp::round_operand<T>(word);
  }
  CORTADO_DEVICE static void multiply(float* sums, const uint32_t (&a)[4], uint32_t b0,
                                      uint32_t b1) {
    warp::multiply<T>(*reinterpret_cast<float(*)[4]>(sums), a, b0, b1);
  }
};

template <class T, int kDepth, int kColumns, Sweep kPass>
CORTADO_DEVICE void run_job(const Operands& p, const RowTerms& terms,
                            const Job<kPass, kKeptRows, kColumns>& job) {
  using Kept = Tile<T, kDepth, kKeptRows>;
  using Streamed = Tile<T, kDepth, kColumns>;
  constexpr bool kByKey = by_key(kPass);
  const uint32_t base = warp::shared_address(warp::dynamic_shared_memory());
  const Kept kept[] = {{base}, {base + Kept::kBytes}};
  const auto streamed = [&](int stage, int which) {
    return Streamed{base + kept_tiles(kPass) * Kept::kBytes +
                    (2 * stage + which) * Streamed::kBytes};
  };
  const int rows = kByKey ? job.extent.keys : job.extent.queries;
  const int columns = kByKey ? job.extent.queries : job.extent.keys;
  const auto fetch_step = [&](Step step, int stage) {
    const int head = job.streamed_head(p, step);
    streamed(stage, 0).fetch(kByKey ? p.q : p.k, job.sample, head, step.column, columns,
                             p.head_size);
    streamed(stage, 1).fetch(kByKey ? p.dy : p.v, job.sample, head, step.column, columns,
                             p.value_size);
    warp::commit_copies();
  };
  kept[0].fetch(kByKey ? p.k : p.q, job.sample, job.head, job.row, rows, p.head_size);
  if constexpr (kept_tiles(kPass) == 2) {
    kept[1].fetch(kByKey ? p.v : p.dy, job.sample, job.head, job.row, rows, p.value_size);
  }
  Step step = job.first_step(p);
  fetch_step(step, 0);

  const int row = job.row + threadIdx.x / kWarpSize * 16;
  float by_first[kDepth / 2] = {};   // sums of the first streamed tile: dq or dk
  float by_second[kDepth / 2] = {};  // and of the second: y or dv
  OnlineSoftmax softmax;
  WarpDropout<kByKey> dropout(p);
#pragma unroll 1
  for (int i = 0; i < job.steps; ++i, step = job.after(step)) {
    warp::wait_for_copies<0>();
    __syncthreads();
    if (i + 1 < job.steps) fetch_step(job.after(step), (i + 1) % 2);
    if (row >= rows) continue;
    const Streamed first = streamed(i % 2, 0), second = streamed(i % 2, 1);
    dropout.follow(job, row, step);
    const ScoreTile<T, kColumns, kByKey, true> tile{p, dropout, job.extent, row, step.column};
    float scores[kColumns / 2] = {};
    kept[0].add_dots(first, scores);
    if (tile.has_mask()) {
      tile.add_mask(scores,
                    StripWords{mask_strip(p.mask, job.sample, step.head, row, step.column)});
    }
    if constexpr (kPass == Sweep::forward) {
      softmax.absorb(tile, scores);
      softmax.decay(by_second);
    } else {
      const int64_t at = terms.at(p, job.sample, step.head,
                                  kByKey ? step.column + lane_column() : row + lane_row());
      const auto query_of = [](int value) {
        return kByKey ? column_of(value) : 8 * half_of(value);
      };
      float gradients[kColumns / 2] = {};
      tile.find_probabilities(scores, [&](int j) { return terms.log_sums[at + query_of(j)]; });
      kept[1].add_dots(second, gradients);
      tile.find_gradients(scores, gradients, [&](int j) { return terms.means[at + query_of(j)]; });
      first.add_weighted(gradients, by_first);
    }
    if constexpr (kPass != Sweep::query_gradient) second.add_weighted(scores, by_second);
  }

  const ResultRows<> result{job.sample, job.head, row, rows, kByKey ? p.keys : p.queries};
  if constexpr (kPass == Sweep::forward) {
    softmax.finish<T>(p, result, by_second);
  } else {
    result.store_dq_or_dk<T>(p, kByKey ? p.dk : p.dq, by_first);
    if constexpr (kByKey) result.store_dv<T>(p, by_second);
  }
}

template <class T, int kDepth, int kColumns, Sweep kPass>
__global__ void __launch_bounds__(kThreads)
    mma_attention(const __grid_constant__ Operands p, RowTerms terms, int heads, int tiles) {
  if constexpr (warp::kMultiplies<T>) {
    // Under a causal mask the longest jobs start first.
    const int tile = by_key(kPass) ? blockIdx.x % tiles : tiles - 1 - blockIdx.x % tiles;
    const int head = blockIdx.x / tiles;
    run_job<T, kDepth, kColumns, kPass>(p, terms, {p, head / heads, head % heads, tile});
  }
}

// A step has 128 bytes' worth of columns. Heads wider than 64 may take half as many, which fits
// the 99 KB of most cards in TF32, and Turing's 64 KB in f16.
struct Tiling {
  const Task& task;
  bool narrow;

  int columns() const { return (narrow ? 64 : 128) / size_of(task.q.type); }
  size_t shared_bytes(Sweep pass) const {
    return (kept_tiles(pass) * kKeptRows + 4 * columns()) * tile_depth(task) * size_of(task.q.type);
  }

  template <Sweep kPass>
  void start(const Operands& p, const RowTerms& terms, const Arguments& args) const {
    const auto kernel = dispatch_floating(task.q.type, [&]<class T>(T) {
      constexpr int kWide = 128 / sizeof(T);
      if (tile_depth(task) == 64) return &mma_attention<T, 64, kWide, kPass>;
      return narrow ? &mma_attention<T, 128, kWide / 2, kPass>
                    : &mma_attention<T, 128, kWide, kPass>;
    });
    const Dims& sizes = (by_key(kPass) ? task.k : task.q).sizes;
    const int64_t tiles = ceil_div(sizes[2], kKeptRows);
    void* const after_terms = static_cast<std::byte*>(args.workspace) + RowTerms::bytes(task);
    launch(kernel,
           {.grid = static_cast<unsigned>(sizes[0] * sizes[1] * tiles),
            .block = kThreads,
            .shared_bytes = shared_bytes(kPass)},
           args.stream, PackedMask(task, kPass, kKeptRows).pack(p, after_terms, args.stream), terms,
           sizes[1], tiles);
  }

  void run(const Arguments& args) const {
    const Operands p(task, args);
    if (!task.backward()) return start<Sweep::forward>(p, {}, args);
    const RowTerms terms = RowTerms::find(p, args);
    start<Sweep::query_gradient>(p, terms, args);
    start<Sweep::key_gradients>(p, terms, args);
  }
};

}  // namespace

Offer sm80_engine(const Task& task, const Device& device) {
  if (const std::string why = obstacle_to_mma(device, task.q.type); !why.empty())
    return decline(why);
  if (std::string reason = tensor_core_obstacle(task); !reason.empty()) return decline(reason);
  const std::vector<Sweep> passes = task.backward()
                                        ? std::vector{Sweep::query_gradient, Sweep::key_gradients}
                                        : std::vector{Sweep::forward};
  Offer result;
  for (const bool narrow : {false, true}) {
    const Tiling tiling{task, narrow};
    if (narrow && tile_depth(task) == 64) continue;
    if (tiling.shared_bytes(passes[0]) > device.shared_bytes) continue;
    const double efficiency = (device.architecture == 90 ? 0.42 : 0.7) * (narrow ? 0.9 : 1);
    double seconds = task.backward() ? RowTerms::seconds(task, device) : 0;
    size_t mask_bytes = 0;
    for (const Sweep pass : passes) {
      const PackedMask mask(task, pass, kKeptRows);
      seconds += mask.seconds(device) +
                 pass_seconds(task, device, pass, kKeptRows, tiling.columns(), efficiency);
      mask_bytes = std::max(mask_bytes, mask.bytes());
    }
    result.candidates.push_back({.config = narrow ? "narrow" : "wide",
                                 .seconds = seconds,
                                 .workspace_bytes = RowTerms::bytes(task) + mask_bytes,
                                 .build = ready([task, narrow](const Arguments& args) {
                                   Tiling{task, narrow}.run(args);
                                 })});
  }
  return result.candidates.empty() ? decline("its tiles do not fit in shared memory") : result;
}

}  // namespace cortado::attention
