// Matrix products of any strides on the GPU's ordinary cores, and the epilogue that cuBLASLt's
// products share with them.
#include "cuda/lines.cuh"
#include "ops/matmul/epilogue.cuh"

namespace cortado::matmul {
namespace {

__global__ void matmul_finish(Shape s, const float* products,
                              const __grid_constant__ Epilogue epilogue) {
  wait_for_previous_kernel();
  for_each_index(s.batch * s.m * s.n, [&](int64_t index) {
    const float product = products != nullptr ? products[index] : 0;
    const int64_t j = split_index(index, s.n);
    const int64_t i = split_index(index, s.m);
    epilogue.store(index, i, j, product);
  });
}

// Small products are all latency, so a team of threads shares each element's dot product.
template <class T>
__global__ void matmul_dots(int team_size, Shape s, Matrices a, Matrices b,
                            const __grid_constant__ Epilogue epilogue) {
  const Team team(s.batch * s.m * s.n, team_size);
  int64_t batch = team.line;
  const int64_t j = split_index(batch, s.n);
  const int64_t i = split_index(batch, s.m);
  const T* row = static_cast<const T*>(a.batches.data) + a.at(batch, i, 0);
  const T* column = static_cast<const T*>(b.batches.data) + b.at(batch, 0, j);
  wait_for_previous_kernel();
  constexpr int kDepth = 4;
  float sum = 0;
  for (int64_t first = team.member; first < s.k; first += kDepth * team_size) {
    T left[kDepth] = {}, right[kDepth] = {};
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      const int64_t k = first + u * team_size;
      if (k >= s.k) continue;
      left[u] = row[k * a.column_step];
      right[u] = column[k * b.row_step];
    }
#pragma unroll
    for (int u = 0; u < kDepth; ++u) sum = fmaf(left[u], right[u], sum);
  }
  sum = team.sum(sum);
  if (team.active && team.member == 0) epilogue.store(batch, i, j, sum);
}

// A block makes a 64x64 tile of c from panels 16 deep, and a thread 4x4 of it.
constexpr int kTile = 64;
constexpr int kPanelDepth = 16;
using Panel = float[kPanelDepth][kTile + 1];

// Neighbouring threads read along whichever axis is nearer in memory. What is out of range is 0.
template <class T>
CORTADO_DEVICE void load_panel(Panel& panel, const T* corner, int64_t width, int64_t step,
                               int64_t depth, int64_t depth_step) {
#pragma unroll
  for (int u = 0; u < kTile * kPanelDepth / kBlockThreads; ++u) {
    const int e = u * kBlockThreads + threadIdx.x;
    const int i = step <= depth_step ? e % kTile : e / kPanelDepth;
    const int k = step <= depth_step ? e / kTile : e % kPanelDepth;
    panel[k][i] =
        i < width && k < depth ? static_cast<float>(corner[i * step + k * depth_step]) : 0;
  }
}

template <class T>
__global__ __launch_bounds__(kBlockThreads) void matmul_tiles(
    Shape s, Matrices a, Matrices b, const __grid_constant__ Epilogue epilogue) {
  __shared__ Panel left, right;
  int64_t batch = blockIdx.x;
  const int64_t column = split_index(batch, ceil_div(s.n, kTile)) * kTile;
  const int64_t row = split_index(batch, ceil_div(s.m, kTile)) * kTile;
  const T* rows = static_cast<const T*>(a.batches.data) + a.at(batch, row, 0);
  const T* columns = static_cast<const T*>(b.batches.data) + b.at(batch, 0, column);
  const int tx = threadIdx.x % 16;
  const int ty = threadIdx.x / 16;
  float sums[4][4] = {};
  for (int64_t first = 0; first < s.k; first += kPanelDepth) {
    load_panel(left, rows + first * a.column_step, s.m - row, a.row_step, s.k - first,
               a.column_step);
    load_panel(right, columns + first * b.row_step, s.n - column, b.column_step, s.k - first,
               b.row_step);
    __syncthreads();  // the panels are whole
#pragma unroll
    for (int k = 0; k < kPanelDepth; ++k) {
#pragma unroll
      for (int e = 0; e < 16; ++e) {
        sums[e / 4][e % 4] += left[k][ty + e / 4 * 16] * right[k][tx + e % 4 * 16];
      }
    }
    __syncthreads();  // and may be overwritten
  }
#pragma unroll
  for (int e = 0; e < 16; ++e) {
    const int64_t i = row + ty + e / 4 * 16;
    const int64_t j = column + tx + e % 4 * 16;
    if (i < s.m && j < s.n) epilogue.store(batch, i, j, sums[e / 4][e % 4]);
  }
}

int64_t tiles_of(const Shape& s) { return s.batch * ceil_div(s.m, kTile) * ceil_div(s.n, kTile); }

// A `team_size` of 0 means tiles.
Kernel kernel_for(const Matmul& p, int team_size) {
  return [p, team_size](const Arguments& args) {
    const Shape s(p);
    const Matrices a(p.a, p.c, args.data(p.a));
    const Matrices b(p.b, p.c, args.data(p.b));
    dispatch_floating(p.a.type, [&]<class T>(T) {
      if (team_size == 0) {
        launch(matmul_tiles<T>, {static_cast<unsigned>(tiles_of(s)), kBlockThreads}, args.stream, s,
               a, b, {p, args});
      } else {
        launch(matmul_dots<T>, Team::launch_for(p.c.count(), team_size), args.stream, team_size, s,
               a, b, {p, args});
      }
    });
  };
}

}  // namespace

void finish_products(const Matmul& p, const float* products, const Arguments& args) {
  Launch how = covering(p.c.count());
  how.early = true;
  launch(matmul_finish, how, args.stream, Shape(p), products, {p, args});
}

Offer general_matmul(const Matmul& p, const Device& device) {
  const Shape s(p);
  constexpr double kLoadSeconds = 5e-7;  // the wait for one batch of loads
  const double streaming = streaming_seconds(p, device, 0.5);
  const double tile_flops = 2.0 * tiles_of(s) * kTile * kTile * s.k;
  const double tile_seconds = std::max(tile_flops / (0.4 * device.fp32_flops),
                                       (ceil_div(s.k, kPanelDepth) + 4) * kLoadSeconds);
  Offer offered{
      {{.config = "tiles", .seconds = streaming + tile_seconds, .build = ready(kernel_for(p, 0))}}};

  int team_size = 1;
  while (team_size < kWarpSize && 4 * team_size < s.k) team_size *= 2;
  if (p.c.count() <= INT32_MAX) {
    // Each multiply-add costs two loads, which may each touch a cache line of their own.
    const double dot_seconds =
        s.flops() / (0.01 * device.fp32_flops) + ceil_div(s.k, 4 * team_size) * kLoadSeconds;
    offered.candidates.push_back({.config = "dots",
                                  .seconds = streaming + dot_seconds,
                                  .build = ready(kernel_for(p, team_size))});
  }
  return offered;
}

}  // namespace cortado::matmul
