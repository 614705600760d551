// The kernels of expansion.hpp. The matrices are small and lie in L2, and a convolution is waiting
// for the result, so these are shaped for latency: few launches, and many loads in flight.
#include "cuda/sm80/warp.cuh"
#include "ops/norm/expansion.hpp"

namespace cortado::norm {
namespace {

constexpr int kRows = 8;  // of W: a block's, one for each warp
constexpr int kRowThreads = kRows * kWarpSize;
constexpr int kMixingColumns = 2;  // a block's
constexpr int kMixingThreads = 512;
// A warp covers a row of W with an octet a lane, and shared memory holds two whole columns.
constexpr int kMostNarrow = 256;
constexpr int kMostWide = 2048;

template <class T>
struct State {
  const T* w;
  const float* u;
  const float* scale;
  float* variance;
  float* ws;
  T* scaled_w;
  float epsilon;
  int wide;
  int narrow;

  State(const Arguments& args, const ExpansionState& s)
      : w(args.data<T>(s.w)),
        u(args.data<float>(s.u)),
        scale(args.data<float>(s.scale)),
        variance(args.data<float>(s.variance)),
        ws(args.data<float>(s.ws)),
        scaled_w(args.data<T>(s.scaled_w)),
        epsilon(s.epsilon),
        wide(s.w.sizes[0]),
        narrow(s.w.sizes[1]) {}

  CORTADO_DEVICE float scale_of(int k) const { return scale != nullptr ? scale[k] : 1; }
};

// Four neighbouring floats, moved together.
struct alignas(16) Quad {
  float at[4];

  CORTADO_DEVICE static Quad load(const float* from) {
    return *reinterpret_cast<const Quad*>(from);
  }
  CORTADO_DEVICE void store(float* to) const { *reinterpret_cast<Quad*>(to) = *this; }
};

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T first;
  T second;
};

// Calls use(i, load(i), true) for every step-th i from `first` on, with the loads of a batch going
// out together. The last batch is filled up with use(0, load(0), false): behind a branch, the
// compiler would wait for each load in turn.
template <int kBatch = 16, class Load, class Use>
CORTADO_DEVICE void for_each_loaded(int first, int end, int step, Load load, Use use) {
#pragma unroll 1
  for (; first < end; first += kBatch * step) {
    decltype(load(0)) loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      loaded[i] = load(first + i * step < end ? first + i * step : 0);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool present = first + i * step < end;
      use(present ? first + i * step : 0, loaded[i], present);
    }
  }
}

// The forward step's large input, as rows of `narrow` channels.
template <class T>
struct Pixels {
  const T* data;
  int64_t count;
};

// The threads that share a pixel in sum_centred(), an octet each: a power of two, for the shuffles.
CORTADO_DEVICE int pixel_lanes(int narrow) { return 1 << (32 - __clz(narrow / 8 - 1)); }

// The block sums x (a - u) over all pixels, where x = (a - u) w' for row k of W. Each thread leaves
// its share of eight channels in `shares`, which is then [way][8 * pixel_lanes()].
template <class T>
CORTADO_DEVICE void sum_centred(const State<T>& p, Pixels<T> a, int k, float* shares) {
  constexpr int kRun = 256;  // terms that are summed apart, to keep the rounding small
  const int thread = threadIdx.y * kWarpSize + threadIdx.x;
  const int lanes = pixel_lanes(p.narrow);
  const int ways = kRowThreads / lanes;
  const int way = thread / lanes;
  const bool inside = thread % lanes * 8 < p.narrow;
  const int j = inside ? thread % lanes * 8 : 0;
  float w[8], u[8], totals[8] = {};
  Octet<T>::load(p.w + k * p.narrow + j).unpack(w);
  Octet<float>::load(p.u + j).unpack(u);
#pragma unroll 1
  for (int64_t first = 0; first < a.count; first += kRun * ways) {
    const int count = min(a.count - first, int64_t{kRun} * ways);
    const T* run = a.data + first * p.narrow + j;
    float sums[8] = {};
    for_each_loaded<8>(
        0, count, ways,
        [&](int i) { return Octet<T>::load(run + min(i + way, count - 1) * p.narrow); },
        [&](int i, const Octet<T>& octet, bool present) {
          float centred[8];
          octet.unpack(centred);
          float x = 0;
#pragma unroll
          for (int c = 0; c < 8; ++c) {
            centred[c] -= u[c];
            x += w[c] * centred[c];
          }
          if (!inside || !present || i + way >= count) x = 0;
          for (int distance = lanes / 2; distance > 0; distance /= 2)
            x += __shfl_xor_sync(kAllLanes, x, distance);
#pragma unroll
          for (int c = 0; c < 8; ++c) sums[c] += x * centred[c];
        });
#pragma unroll
    for (int c = 0; c < 8; ++c) totals[c] += sums[c];
  }
  Octet<float>::pack(totals).store(shares + thread * 8);
}

// For W S, each warp takes some rows of S and all the block's rows of W, so S is read once. Then
// each warp adds up the shares of one row of W, and finishes that row alone. If it cancels(), the
// whole block first sums it again from a, which is slow and rare.
template <class T>
__global__ void __launch_bounds__(kRowThreads, 1)
    expansion_statistics(State<T> p, Pixels<T> a, const float* products, const float* shift,
                         float* mean, float* bias) {
  __shared__ Quad shares[kRows][kRows][kWarpSize];  // [warp][row][lane]
  __shared__ __align__(16) float means[kMostNarrow];
  auto* w = reinterpret_cast<float(*)[kRows]>(warp::dynamic_shared_memory());  // [narrow][row]
  const int lane = threadIdx.x;
  const int own = threadIdx.y;  // the warp, and its row
  const int k = blockIdx.x * kRows + own;
  const int n = p.narrow;
  wait_for_previous_kernel();
  const float scale = p.scale_of(k);
  const float own_shift = shift != nullptr ? shift[k] : 0;
  for (int first = lane * 8; first < n; first += kWarpSize * 8) {
    float values[8];
    const auto u = Octet<float>::load(p.u + first);
    Octet<T>::load(p.w + k * n + first).unpack(values);
#pragma unroll
    for (int c = 0; c < 8; ++c) w[first + c][own] = values[c];
    if (own == 0) u.store(means + first);
  }

  float average = 0;
  float squares = 0;
  float variance = 0;
  for (int first = 0; first < n; first += 4 * kWarpSize) {
    const bool inside = first + 4 * lane < n;
    const int j = inside ? first + 4 * lane : 0;
    __syncthreads();
    const Quad u = Quad::load(means + j);
    Quad sums[kRows] = {};
    for_each_loaded(
        own, n, kRows, [&](int i) { return Quad::load(products + i * n + j); },
        [&](int i, const Quad& product, bool present) {
#pragma unroll
          for (int c = 0; c < 4; ++c) {
            const float covariance = present ? product.at[c] - means[i] * u.at[c] : 0;
#pragma unroll
            for (int row = 0; row < kRows; ++row) sums[row].at[c] += w[i][row] * covariance;
          }
        });
#pragma unroll
    for (int row = 0; row < kRows; ++row) shares[own][row][lane] = sums[row];
    __syncthreads();
    if (!inside) continue;
    Quad ws = {};
#pragma unroll
    for (int other = 0; other < kRows; ++other) {
      const Quad share = shares[other][own][lane];
#pragma unroll
      for (int c = 0; c < 4; ++c) ws.at[c] += share.at[c];
    }
    ws.store(p.ws + k * n + j);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float term = w[j + c][own] * u.at[c];
      average += term;
      squares += term * term;
      variance += w[j + c][own] * ws.at[c];
    }
  }
  average = warp_sum(average);
  variance = warp_sum(variance);
  const bool cancelled = cancels(average, warp_sum(squares), variance, p.epsilon);
  if (__syncthreads_or(cancelled)) {
    auto* centred = reinterpret_cast<float*>(shares);
    const int pitch = 8 * pixel_lanes(n);
#pragma unroll 1
    for (int row = 0; row < kRows; ++row) {
      // The barrier also says that the last row's shares have been read.
      if (!__syncthreads_or(cancelled && row == own)) continue;
      sum_centred(p, a, blockIdx.x * kRows + row, centred);
      __syncthreads();
      if (row != own) continue;
      variance = 0;
      for (int j = lane; j < n; j += kWarpSize) {
        float ws = 0;
        for (int at = j; at < 8 * kRowThreads; at += pitch) ws += centred[at];
        ws /= static_cast<float>(a.count);
        p.ws[k * n + j] = ws;
        variance += w[j][own] * ws;
      }
      variance = warp_sum(variance);
    }
  }
  if (variance < 0) variance = 0;

  const float s = scale * rsqrtf(variance + p.epsilon);
  float offset = 0;
  for (int j = lane; j < n; j += kWarpSize)
    offset += static_cast<float>(T(s * w[j][own])) * means[j];
  for (int j = lane; j < n; j += kWarpSize) p.scaled_w[k * n + j] = s * w[j][own];
  offset = warp_sum(offset);
  if (lane != 0) return;
  mean[k] = average;
  p.variance[k] = variance;
  bias[k] = own_shift - offset;
}

template <class T>
struct Gradients {
  const float* products;
  const float* sum;
  float* dscale;
  float* dshift;
  float* dw;
  T* mixing;
  float* offsets;
  float share;
  float beta;
};

// A warp for each row of W, and a lane for each eight of its columns.
template <class T>
__global__ void __launch_bounds__(kRowThreads, 1) expansion_gradients(State<T> p, Gradients<T> g) {
  static_assert(kMostNarrow <= 8 * kWarpSize);
  const int k = blockIdx.x * kRows + threadIdx.y;
  wait_for_previous_kernel();
  const float sum = g.sum[k];
  const float r = rsqrtf(p.variance[k] + p.epsilon);
  const float s = p.scale_of(k) * r;
  const bool inside = threadIdx.x * 8 < p.narrow;
  const int j = inside ? threadIdx.x * 8 : 0;
  float w[8], u[8], ws[8], centred[8], dw[8] = {};
  Octet<T>::load(p.w + k * p.narrow + j).unpack(w);
  Octet<float>::load(p.u + j).unpack(u);
  Octet<float>::load(p.ws + k * p.narrow + j).unpack(ws);
  Octet<float>::load(g.products + k * p.narrow + j).unpack(centred);
  if (g.beta != 0) Octet<float>::load(g.dw + k * p.narrow + j).unpack(dw);
  float dscale = 0;
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    centred[c] -= sum * u[c];
    dscale += w[c] * centred[c];
  }
  dscale = r * warp_sum(inside ? dscale : 0);
#pragma unroll
  for (int c = 0; c < 8; ++c) dw[c] = s * (centred[c] - r * dscale * ws[c]) + g.beta * dw[c];
  if (inside) Octet<float>::pack(dw).store(g.dw + k * p.narrow + j);
  if (threadIdx.x != 0) return;
  g.dscale[k] = dscale;
  g.dshift[k] = sum;
}

// A block makes whole columns of the mixing matrix, and so their offsets too. Its threads lie over
// W as over an image: eight columns each, and as many rows at once as fit.
template <class T>
__global__ void __launch_bounds__(kMixingThreads, 1) expansion_mixing(State<T> p, Gradients<T> g) {
  constexpr int kWarps = kMixingThreads / kWarpSize;
  __shared__ float2 bw[kMostWide];  // the block's columns of -b W / m
  __shared__ float2 offsets[kWarps];
  auto* shares = reinterpret_cast<float2*>(warp::dynamic_shared_memory());  // [way][narrow]
  const int j = blockIdx.x * kMixingColumns;
  const int n = p.narrow;
  const auto pair_at = [&](const T* matrix, int k) {
    const Pair<T> pair = *reinterpret_cast<const Pair<T>*>(matrix + k * n + j);
    return float2{pair.first, pair.second};
  };
  wait_for_previous_kernel();
  float2 offset{};
#pragma unroll 2
  for (int k = threadIdx.x; k < p.wide; k += kMixingThreads) {
    const float b = -g.share * p.scale_of(k) * g.dscale[k] / (p.variance[k] + p.epsilon);
    const float2 w = pair_at(p.w, k);
    const float2 scaled = pair_at(p.scaled_w, k);
    bw[k] = {b * w.x, b * w.y};
    offset.x -= g.share * g.sum[k] * scaled.x;
    offset.y -= g.share * g.sum[k] * scaled.y;
  }
  __syncthreads();

  const int ways = kMixingThreads / (n / 8);
  const int way = threadIdx.x / (n / 8);
  const int first = threadIdx.x % (n / 8) * 8;
  if (way < ways) {
    float2 sums[8] = {};
    const auto load = [&](int k) { return Octet<T>::load(p.w + k * n + first); };
    for_each_loaded<32 / sizeof(T)>(
        way, p.wide, ways, load, [&](int k, const Octet<T>& octet, bool present) {
          float w[8];
          octet.unpack(w);
          const float2 factor = present ? bw[k] : float2{};
#pragma unroll
          for (int c = 0; c < 8; ++c)
            sums[c] = {sums[c].x + w[c] * factor.x, sums[c].y + w[c] * factor.y};
        });
#pragma unroll
    for (int c = 0; c < 8; ++c) shares[way * n + first + c] = sums[c];
  }
  __syncthreads();

  if (const int i = threadIdx.x; i < n) {
    const float u = p.u[i];
    float2 sum{};
#pragma unroll 8
    for (int other = 0; other < ways; ++other)
      sum = {sum.x + shares[other * n + i].x, sum.y + shares[other * n + i].y};
    const Pair<T> pair{sum.x, sum.y};
    *reinterpret_cast<Pair<T>*>(g.mixing + i * n + j) = pair;
    offset.x -= static_cast<float>(pair.first) * u;
    offset.y -= static_cast<float>(pair.second) * u;
  }
  offsets[threadIdx.x / kWarpSize] = {warp_sum(offset.x), warp_sum(offset.y)};
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  offset = threadIdx.x < kWarps ? offsets[threadIdx.x] : float2{};
  *reinterpret_cast<float2*>(g.offsets + j) = {warp_sum(offset.x), warp_sum(offset.y)};
}

std::string obstacle(const Problem& problem, const Tensor& w) {
  if (w.sizes[0] % 8 != 0 || w.sizes[1] % 8 != 0) return "the channels must be multiples of 8";
  if (w.count() == 0 || w.sizes[0] > kMostWide || w.sizes[1] > kMostNarrow)
    return "it takes from 8 x 8 to 2048 x 256 channels";
  for (const Operand& operand : problem.operands()) {
    const Tensor& tensor = operand.tensor;
    if (!(tensor.rank() > 2 ? tensor.is_channels_last() : tensor.is_packed()) ||
        tensor.alignment() < 16)
      return operand.name + " is not gapless, channels last and aligned to 16 bytes";
  }
  return "";
}

// One launch and the product of W with a square matrix, at a quarter of the CUDA cores' rate.
double product_seconds(const Tensor& w, const Device& device) {
  return kLaunchSeconds + 8.0 * w.count() * w.sizes[1] / device.fp32_flops;
}

Launch over_rows(const Tensor& w) {
  return {.grid = static_cast<unsigned>(w.sizes[0] / kRows),
          .block = {kWarpSize, kRows},
          .early = true};
}

template <class T>
void run_forward(const ExpansionForward& p, const Arguments& args) {
  Launch how = over_rows(p.state.w);
  how.shared_bytes = p.state.u.bytes() * kRows;
  launch(expansion_statistics<T>, how, args.stream, {args, p.state},
         {args.data<T>(p.a), p.a.count() / p.a.sizes[1]}, args.data<float>(p.products),
         args.data<float>(p.shift), args.data<float>(p.mean), args.data<float>(p.bias));
}

template <class T>
void run_backward(const ExpansionBackward& p, const Arguments& args) {
  const State<T> state(args, p.state);
  const Gradients<T> gradients{args.data<float>(p.products),
                               args.data<float>(p.sum),
                               args.data<float>(p.dscale),
                               args.data<float>(p.dshift),
                               args.data<float>(p.dw),
                               args.data<T>(p.mixing),
                               args.data<float>(p.offsets),
                               p.share,
                               p.beta};
  launch(expansion_gradients<T>, over_rows(p.state.w), args.stream, state, gradients);
  launch(expansion_mixing<T>,
         {state.narrow / kMixingColumns, kMixingThreads, kMixingThreads * 8 * sizeof(float2), true},
         args.stream, state, gradients);
}

}  // namespace

Offer expansion_forward(const ExpansionForward& p, const Device& device) {
  if (const std::string why = obstacle(p, p.state.w); !why.empty()) return decline(why);
  const auto run = dispatch_floating(p.state.w.type, []<class T>(T) { return &run_forward<T>; });
  return offer(product_seconds(p.state.w, device), [=](const Arguments& args) { run(p, args); });
}

Offer expansion_backward(const ExpansionBackward& p, const Device& device) {
  if (const std::string why = obstacle(p, p.state.w); !why.empty()) return decline(why);
  if (p.dw.type != DataType::f32) return decline("dw must be f32");
  const auto run = dispatch_floating(p.state.w.type, []<class T>(T) { return &run_backward<T>; });
  return offer(kLaunchSeconds + product_seconds(p.state.w, device),
               [=](const Arguments& args) { run(p, args); });
}

}  // namespace cortado::norm
