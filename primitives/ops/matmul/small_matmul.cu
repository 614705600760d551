// Small products of any sizes and strides, such as a classifier's last layers, on tensor cores.
// Their time is mostly latency, so the work is spread as thinly as it can be, and one launch does
// the epilogue too.
//
// A block makes a 16 x 16 tile of c. Its 8 warps deal out the depth in steps of 32 bytes, which go
// from global memory straight into fragments. Then each thread adds up one element's 8 partial
// sums.
//
// Shared memory: the partial sums, 8 KB. Barriers: one __syncthreads(), once they are written.
#include "cuda/sm80/warp.cuh"
#include "ops/matmul/epilogue.cuh"

namespace cortado::matmul {
namespace {

constexpr int kSmallTile = 16;
constexpr int kWarps = kSmallTile * kSmallTile / kWarpSize;
constexpr int kStepWords = 8;
constexpr int kStepsInFlight = 4;

// One factor, as lines along the depth: the rows of a, or the columns of b.
template <class T>
struct Factor {
  const T* data;
  int lines;
  int depth;
  uint32_t line_step;
  uint32_t depth_step;

  // A line past the end repeats the last, whose results are dropped. Past the depth there is 0.
  template <bool kWholeWords>
  CORTADO_DEVICE uint32_t word(int line, int index) const {
    const int k = index * static_cast<int>(4 / sizeof(T));
    const T* at = data + (min(line, lines - 1) * line_step + k * depth_step);
    if constexpr (kWholeWords) {
      return k < depth ? *reinterpret_cast<const uint32_t*>(at) : 0;
    } else {
      const uint32_t low = k < depth ? *reinterpret_cast<const uint16_t*>(at) : 0;
      const uint32_t high = k + 1 < depth ? *reinterpret_cast<const uint16_t*>(at + depth_step) : 0;
      return low | high << 16;
    }
  }
};

template <class T, bool kWholeWords>
__global__ __launch_bounds__(kSmallTile* kSmallTile) void matmul_small(
    Factor<T> a, Factor<T> b, int steps, const __grid_constant__ Epilogue epilogue) {
  __shared__ float partial[kWarps][kSmallTile][kSmallTile];
  const int row = blockIdx.y * kSmallTile;
  const int column = blockIdx.x * kSmallTile;
  const int warp_index = threadIdx.x / kWarpSize;
  const int line = threadIdx.x % kWarpSize / 4;
  const int word = threadIdx.x % 4;
  wait_for_previous_kernel();

  float sums[2][4] = {};
  for (int first = warp_index; first < steps; first += kStepsInFlight * kWarps) {
    uint32_t left[kStepsInFlight][4], right[kStepsInFlight][4];
#pragma unroll
    for (int u = 0; u < kStepsInFlight; ++u) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int index = (first + u * kWarps) * kStepWords + i / 2 * 4 + word;
        left[u][i] = a.template word<kWholeWords>(row + i % 2 * 8 + line, index);
        right[u][i] = b.template word<kWholeWords>(column + i % 2 * 8 + line, index);
      }
    }
#pragma unroll
    for (int u = 0; u < kStepsInFlight; ++u) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        left[u][i] = warp::round_operand<T>(left[u][i]);
        right[u][i] = warp::round_operand<T>(right[u][i]);
      }
      warp::multiply<T>(sums[0], left[u], right[u][0], right[u][2]);
      warp::multiply<T>(sums[1], left[u], right[u][1], right[u][3]);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    partial[warp_index][i % 4 / 2 * 8 + line][i / 4 * 8 + 2 * word + i % 2] = sums[i / 4][i % 4];
  }
  __syncthreads();

  const int i = threadIdx.x / kSmallTile;
  const int j = threadIdx.x % kSmallTile;
  float sum = 0;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) sum += partial[w][i][j];
  if (row + i < a.lines && column + j < b.lines) epilogue.store(0, row + i, column + j, sum);
}

// Whether each word of a factor's lines is one aligned load.
bool has_whole_words(const Tensor& factor, int64_t depth, int64_t line_step, int64_t depth_step) {
  return factor.type == DataType::f32 ||
         (depth_step == 1 && depth % 2 == 0 && line_step % 2 == 0 && factor.alignment() >= 4);
}

template <class T>
Kernel small_kernel_for(const Matmul& p, int steps, bool whole_words) {
  auto kernel = matmul_small<T, true>;
  if constexpr (sizeof(T) == 2) kernel = whole_words ? kernel : matmul_small<T, false>;
  return [=](const Arguments& args) {
    const Shape s(p);
    const Matrices a(p.a, p.c), b(p.b, p.c);
    const auto factor = [&](const Tensor& x, int64_t lines, int64_t line_step, int64_t depth_step) {
      return Factor<T>{args.data<T>(x), static_cast<int>(lines), static_cast<int>(s.k),
                       static_cast<uint32_t>(line_step), static_cast<uint32_t>(depth_step)};
    };
    const Launch how = {.grid = dim3(ceil_div(s.n, kSmallTile), ceil_div(s.m, kSmallTile)),
                        .block = kSmallTile * kSmallTile,
                        .early = true};
    launch(kernel, how, args.stream, factor(p.a, s.m, a.row_step, a.column_step),
           factor(p.b, s.n, b.column_step, b.row_step), steps, {p, args});
  };
}

}  // namespace

Offer small_matmul(const Matmul& p, const Device& device) {
  const Shape s(p);
  if (const std::string why = obstacle_to_mma(device, p.a.type); !why.empty()) return decline(why);
  if (p.a.type == DataType::f32 && p.math != Math::tf32) return decline("f32 needs math=tf32");
  if (s.batch != 1) return decline("it takes no batch");
  if (std::max({s.m, s.n, s.k}) > 65535 || std::max(p.a.extent(), p.b.extent()) > INT32_MAX) {
    return decline("the product is not small");
  }
  const Matrices a(p.a, p.c), b(p.b, p.c);
  const bool whole_words = has_whole_words(p.a, s.k, a.row_step, a.column_step) &&
                           has_whole_words(p.b, s.k, b.column_step, b.row_step);
  const int steps = static_cast<int>(ceil_div(s.k * size_of(p.a.type), 4 * kStepWords));

  // A block waits for each round of loads, and keeps the L1 cache busy for each step.
  constexpr double kRoundSeconds = 0.5e-6, kStepSeconds = 40e-9, kBlockSeconds = 150e-9;
  const int64_t blocks = ceil_div(s.m, kSmallTile) * ceil_div(s.n, kSmallTile);
  const double busy = ceil_div(blocks, device.processors) *
                      (kBlockSeconds + steps * kStepSeconds * (whole_words ? 1 : 2));
  const double waiting = ceil_div(steps, kStepsInFlight * kWarps) * kRoundSeconds;
  const double seconds = streaming_seconds(p, device, 0.5) + std::max(busy, waiting);
  return offer(seconds, dispatch_floating(p.a.type, [&]<class T>(T) {
                 return small_kernel_for<T>(p, steps, whole_words);
               }));
}

}  // namespace cortado::matmul
