// Attention on any GPU, in FP32, for any types, strides and head sizes, with no workspace.
//
// A block keeps 32 rows (queries; or keys, for dk and dv) and passes over the other side 32
// positions at a step. Each of its four warps has eight rows, and a lane has one column of them.
// It sums up to 128 columns of the result; wider heads take several blocks, which each find the
// scores again.
#include <algorithm>

#include "cuda/kernel.cuh"
#include "ops/attention/engines.hpp"

namespace cortado::attention {
namespace {

constexpr int kWarpTile = kWarpSize;
constexpr int kWarpRows = 8;
constexpr int kGeneralThreads = kWarpTile / kWarpRows * kWarpSize;
constexpr int kChunks = 4;
constexpr int kResultColumns = kChunks * kWarpTile;

using Column = float[kWarpRows];

CORTADO_DEVICE int lane() { return threadIdx.x % kWarpSize; }
CORTADO_DEVICE int warp_row() { return threadIdx.x / kWarpSize * kWarpRows; }

// 32 rows of one head. What lies past `end` or `width` reads as 0.
struct Rows {
  const View& view;
  int sample, head, first, end, width;

  CORTADO_DEVICE float operator()(int row, int column) const {
    if (first + row >= end || column >= width) return 0;
    return load_as_float(view.type, view.data, view.at(sample, head, first + row, column));
  }
  // Writes factors[r] * sums, which start at `column`.
  CORTADO_DEVICE void store(int column, const Column (&sums)[kChunks],
                            const Column& factors) const {
#pragma unroll
    for (int i = 0; i < kChunks * kWarpRows; ++i) {
      const int chunk = i / kWarpRows, r = i % kWarpRows;
      store_one(warp_row() + r, column + chunk * kWarpTile + lane(), factors[r] * sums[chunk][r]);
    }
  }

 private:
  __device__ __noinline__ void store_one(int row, int column, float value) const {
    if (first + row >= end || column >= width) return;
    store_from_float(view.type, view.data, view.at(sample, head, first + row, column), value);
  }
};

// The two operands of a 32 x 32 x 32 product. The padding spreads a transposed write over banks.
struct Tiles {
  alignas(16) float left[kWarpTile][kWarpTile];
  float right[kWarpTile][kWarpTile + 1];

  CORTADO_DEVICE void multiply(Column& sums) const {
    __syncthreads();
#pragma unroll 2
    for (int i = 0; i < kWarpTile; i += 4) {
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        const float4 a = *reinterpret_cast<const float4*>(&left[warp_row() + r][i]);
        sums[r] += a.x * right[i][lane()] + a.y * right[i + 1][lane()] +
                   a.z * right[i + 2][lane()] + a.w * right[i + 3][lane()];
      }
    }
    __syncthreads();
  }

  // sums += a b^T
  CORTADO_DEVICE void add_dots(const Rows& a, const Rows& b, Column& sums) {
    for (int column = lane(); column - lane() < a.width; column += kWarpTile) {
#pragma unroll 2
      for (int r = 0; r < kWarpRows; ++r) {
        left[warp_row() + r][lane()] = a(warp_row() + r, column);
        right[lane()][warp_row() + r] = b(warp_row() + r, column);
      }
      multiply(sums);
    }
  }

  // sums += weights b, for b's columns from `column` on.
  CORTADO_DEVICE void add_weighted(const Column& weights, const Rows& b, int column,
                                   Column (&sums)[kChunks]) {
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) left[warp_row() + r][lane()] = weights[r];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (column + chunk * kWarpTile >= b.width) break;
#pragma unroll 2
      for (int r = 0; r < kWarpRows; ++r) {
        right[warp_row() + r][lane()] = b(warp_row() + r, column + chunk * kWarpTile + lane());
      }
      multiply(sums[chunk]);
    }
  }
};

// How a result is cut among blocks.
struct Grid {
  int64_t heads, row_tiles, column_tiles, jobs;

  Grid(const Dims& sizes, int64_t width)
      : heads(sizes[1]),
        row_tiles(ceil_div(sizes[2], kWarpTile)),
        column_tiles(ceil_div(width, kResultColumns)),
        jobs(sizes[0] * heads * row_tiles * column_tiles) {}
};

struct GeneralJob {
  int column, row, head, sample;

  CORTADO_DEVICE GeneralJob(const Grid& grid, int64_t index)
      : column(index % grid.column_tiles * kResultColumns),
        row(index / grid.column_tiles % grid.row_tiles * kWarpTile),
        head(index / grid.column_tiles / grid.row_tiles % grid.heads),
        sample(index / grid.column_tiles / grid.row_tiles / grid.heads) {}
};

// One head's scores and what becomes of them.
struct Head {
  const Operands& p;
  int sample, head;
  Extent extent = p.extent(sample);
  Dropout dropout = p.draws();

  CORTADO_DEVICE Rows queries(const View& view, int first, int width) const {
    return {view, sample, head, first, extent.queries, width};
  }
  CORTADO_DEVICE Rows keys(const View& view, int first, int width) const {
    return {view, sample, head / p.group, first, extent.keys, width};
  }
  // How far the 32 queries from `first` on see.
  CORTADO_DEVICE int key_end(int first) const {
    return first < extent.queries ? extent.key_end(min(first + kWarpTile, extent.queries) - 1) : 0;
  }
  __device__ __noinline__ float score(float product, int query, int key) const {
    if (key >= extent.key_end(query)) return -INFINITY;
    if (p.mask.data == nullptr) return p.scale * product;
    return p.scale * product +
           load_as_float(p.mask.type, p.mask.data, p.mask.at(sample, head, query, key));
  }
  __device__ __noinline__ float kept(int query, int key) const {
    return p.dropout == 0 || dropout.keeps(dropout.number(sample, head, query, key)) ? p.kept_scale
                                                                                     : 0;
  }
  CORTADO_DEVICE float probability(float product, int query, int key) const {
    const float log_sum = query < extent.queries ? p.log_sum(sample, head, query) : -INFINITY;
    return log_sum == -INFINITY ? 0 : expf(score(product, query, key) - log_sum);
  }
  // dot(y, dy) of 32 queries.
  CORTADO_DEVICE void find_means(int first, float (&means)[kWarpTile]) const {
    const Rows y = queries(p.y, first, p.value_size), dy = queries(p.dy, first, p.value_size);
#pragma unroll 1
    for (int row = warp_row(); row < warp_row() + kWarpRows; ++row) {
      float sum = 0;
      for (int i = lane(); i < y.width; i += kWarpTile) sum += y(row, i) * dy(row, i);
      sum = warp_sum(sum);
      if (lane() == 0) means[row] = sum;
    }
    __syncthreads();
  }
};

CORTADO_DEVICE float warp_max(float value) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__global__ void __launch_bounds__(kGeneralThreads)
    general_forward(const __grid_constant__ Operands p, Grid grid) {
  __shared__ Tiles tiles;
  for (int64_t index = blockIdx.x; index < grid.jobs; index += gridDim.x) {
    const GeneralJob job(grid, index);
    const Head head{p, job.sample, job.head};
    Column y[kChunks] = {}, sums = {}, peaks;
    for (float& peak : peaks) peak = -INFINITY;
    for (int key = 0; key < head.key_end(job.row); key += kWarpTile) {
      Column weights = {};
      tiles.add_dots(head.queries(p.q, job.row, p.head_size), head.keys(p.k, key, p.head_size),
                     weights);
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        const int query = job.row + warp_row() + r;
        const float score = head.score(weights[r], query, key + lane());
        const float peak = fmaxf(peaks[r], warp_max(score));
        const float shift = peak == -INFINITY ? 0 : peak;
        const float decay = expf(peaks[r] - shift), power = expf(score - shift);
        peaks[r] = peak;
        sums[r] = sums[r] * decay + power;
        weights[r] = power * head.kept(query, key + lane());
        for (Column& chunk : y) chunk[r] *= decay;
      }
      tiles.add_weighted(weights, head.keys(p.v, key, p.value_size), job.column, y);
    }
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const int query = job.row + warp_row() + r;
      const float sum = warp_sum(sums[r]);
      sums[r] = sum == 0 ? 0 : 1 / sum;
      if (p.log_sums.data != nullptr && query < p.queries && job.column + lane() == 0) {
        p.log_sum(job.sample, job.head, query) = peaks[r] + logf(sum);
      }
    }
    Rows{p.y, job.sample, job.head, job.row, p.queries, p.value_size}.store(job.column, y, sums);
  }
}

constexpr __device__ Column kOnes = {1, 1, 1, 1, 1, 1, 1, 1};

__global__ void __launch_bounds__(kGeneralThreads)
    general_query_gradient(const __grid_constant__ Operands p, Grid grid) {
  __shared__ Tiles tiles;
  __shared__ float means[kWarpTile];
  for (int64_t index = blockIdx.x; index < grid.jobs; index += gridDim.x) {
    const GeneralJob job(grid, index);
    const Head head{p, job.sample, job.head};
    head.find_means(job.row, means);
    Column dq[kChunks] = {};
    for (int key = 0; key < head.key_end(job.row); key += kWarpTile) {
      const Rows k = head.keys(p.k, key, p.head_size);
      Column products = {}, gradients = {};
      tiles.add_dots(head.queries(p.q, job.row, p.head_size), k, products);
      tiles.add_dots(head.queries(p.dy, job.row, p.value_size), head.keys(p.v, key, p.value_size),
                     gradients);
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        const int query = job.row + warp_row() + r;
        gradients[r] = p.scale * head.probability(products[r], query, key + lane()) *
                       (head.kept(query, key + lane()) * gradients[r] - means[warp_row() + r]);
      }
      tiles.add_weighted(gradients, k, job.column, dq);
    }
    Rows{p.dq, job.sample, job.head, job.row, p.queries, p.head_size}.store(job.column, dq, kOnes);
  }
}

__global__ void __launch_bounds__(kGeneralThreads)
    general_key_gradients(const __grid_constant__ Operands p, Grid grid) {
  __shared__ Tiles tiles;
  __shared__ float means[kWarpTile];
  for (int64_t index = blockIdx.x; index < grid.jobs; index += gridDim.x) {
    const GeneralJob job(grid, index);
    Column dk[kChunks] = {}, dv[kChunks] = {};
    for (int member = 0; member < p.group; ++member) {
      const Head head{p, job.sample, job.head * p.group + member};
      const int end = head.extent.queries;
      for (int first = head.extent.first_query(job.row); first < end; first += kWarpTile) {
        const Rows q = head.queries(p.q, first, p.head_size);
        const Rows dy = head.queries(p.dy, first, p.value_size);
        head.find_means(first, means);
        const float mean = means[lane()];
        Column weights = {}, gradients = {};
        tiles.add_dots(head.keys(p.k, job.row, p.head_size), q, weights);
        tiles.add_dots(head.keys(p.v, job.row, p.value_size), dy, gradients);
#pragma unroll
        for (int r = 0; r < kWarpRows; ++r) {
          const int key = job.row + warp_row() + r;
          const float probability = head.probability(weights[r], first + lane(), key);
          const float kept = head.kept(first + lane(), key);
          weights[r] = probability * kept;
          gradients[r] = p.scale * probability * (kept * gradients[r] - mean);
        }
        tiles.add_weighted(weights, dy, job.column, dv);
        tiles.add_weighted(gradients, q, job.column, dk);
      }
    }
    Rows{p.dk, job.sample, job.head, job.row, p.keys, p.head_size}.store(job.column, dk, kOnes);
    Rows{p.dv, job.sample, job.head, job.row, p.keys, p.value_size}.store(job.column, dv, kOnes);
  }
}

void run_general(const Task& task, const Arguments& args) {
  const Operands p(task, args);
  const auto start = [&](void (*kernel)(Operands, Grid), const Grid& grid) {
    const auto blocks = static_cast<unsigned>(std::min<int64_t>(grid.jobs, INT32_MAX));
    if (blocks > 0) launch(kernel, {blocks, kGeneralThreads}, args.stream, p, grid);
  };
  if (!task.backward()) return start(general_forward, {task.q.sizes, p.value_size});
  start(general_query_gradient, {task.q.sizes, p.head_size});
  start(general_key_gradients, {task.k.sizes, std::max(p.head_size, p.value_size)});
}

}  // namespace

Offer general_engine(const Task& task, const Device& device) {
  constexpr double kShareOfPeak = 0.1;
  return offer(4 * kLaunchSeconds + 4 * task.bytes() / device.bytes_per_second +
                   task.flops() / (kShareOfPeak * device.fp32_flops),
               [task](const Arguments& args) { run_general(task, args); });
}

}  // namespace cortado::attention
