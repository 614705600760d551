// LRN on the GPU. In the nhwc kernels a thread takes one octet and reads its two neighbours, which
// other threads of its block bring into L1 anyway. The general kernels take an element a thread.
#include "cuda/lines.cuh"
#include "cuda/octets.cuh"
#include "ops/norm/engines.hpp"
#include "plan/streaming.hpp"

namespace cortado::norm {
namespace {

constexpr int kMaxHalf = 2;  // the nhwc kernels take windows of up to 5

struct Rule {
  int64_t half;
  float weight, beta, k;

  explicit Rule(const LrnSettings& s)
      : half(s.size / 2), weight(s.alpha / s.size), beta(s.beta), k(s.k) {}

  CORTADO_DEVICE float base(float squares) const { return fmaf(weight, squares, k); }
  CORTADO_DEVICE float factor(float base) const { return __powf(base, -beta); }

  // The sum of term(i) over the window around a centre that is known at compile time.
  template <class F>
  CORTADO_DEVICE float window_sum(int centre, const F& term) const {
    float sum = term(centre);
#pragma unroll
    for (int d = 1; d <= kMaxHalf; ++d) sum += d <= half ? term(centre - d) + term(centre + d) : 0;
    return sum;
  }
  // The same for any window, among `channels`.
  template <class F>
  CORTADO_DEVICE float window_sum(int64_t centre, int64_t channels, const F& term) const {
    float sum = 0;
#pragma unroll 1
    for (int64_t c = centre > half ? centre - half : 0; c <= centre + half && c < channels; ++c) {
      sum += term(c);
    }
    return sum;
  }
};

// An octet between its neighbours, as channels 8 to 15 of 24. Channels that do not exist are 0.
struct Neighbourhood {
  float values[3][8];

  template <class T>
  CORTADO_DEVICE Neighbourhood(const OctetRows<T>& x, uint32_t row, int column, int columns) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int source = column + i - 1;
      (source >= 0 && source < columns ? x.load(row, source) : Octet<T>{}).unpack(values[i]);
    }
  }
  CORTADO_DEVICE float operator[](int c) const { return values[c / 8][c % 8]; }
};

template <class T>
__global__ __launch_bounds__(kBlockThreads) void lrn_forward_nhwc(uint32_t count, Divisor columns,
                                                                  Rule rule, OctetRows<T> x,
                                                                  OctetRows<T> y) {
  uint32_t row = blockIdx.x * kBlockThreads + threadIdx.x;
  if (row >= count) return;
  const int column = columns.split(row);
  const Neighbourhood xs(x, row, column, columns.value);
  float ys[8];
#pragma unroll
  for (int c = 8; c < 16; ++c) {
    ys[c - 8] =
        xs[c] * rule.factor(rule.base(rule.window_sum(c, [&](int i) { return xs[i] * xs[i]; })));
  }
  y.store(row, column, Octet<T>::pack(ys));
}

template <class T>
__global__ __launch_bounds__(kBlockThreads) void lrn_backward_nhwc(uint32_t count, Divisor columns,
                                                                   Rule rule, OctetRows<T> x,
                                                                   OctetRows<T> dy,
                                                                   OctetRows<T> dx) {
  uint32_t row = blockIdx.x * kBlockThreads + threadIdx.x;
  if (row >= count) return;
  const int column = columns.split(row);
  const Neighbourhood xs(x, row, column, columns.value);
  const Neighbourhood dys(dy, row, column, columns.value);
  float direct[24], shared[24];  // a channel's gradient to its own x, and to its window's
#pragma unroll
  for (int c = 8 - kMaxHalf; c < 16 + kMaxHalf; ++c) {
    const float base = rule.base(rule.window_sum(c, [&](int i) { return xs[i] * xs[i]; }));
    const bool exists = static_cast<uint32_t>(column + c / 8 - 1) < columns.value;
    direct[c] = dys[c] * rule.factor(base);
    shared[c] = exists ? __fdividef(direct[c] * xs[c], base) : 0;
  }
  float dxs[8];
#pragma unroll
  for (int c = 8; c < 16; ++c) {
    const float sum = rule.window_sum(c, [&](int i) { return shared[i]; });
    dxs[c - 8] = direct[c] - 2 * rule.weight * rule.beta * xs[c] * sum;
  }
  dx.store(row, column, Octet<T>::pack(dxs));
}

CORTADO_DEVICE float base_at(const Rule& rule, const Line& x, int64_t c, int64_t channels) {
  return rule.base(rule.window_sum(c, channels, [&](int64_t i) { return x[i] * x[i]; }));
}

__global__ void lrn_forward_general(Rule rule, Lines x, Lines y) {
  for_each_element(y, [&](int64_t pixel, int64_t c) {
    const Line xs(x, pixel);
    Line(y, pixel).set(c, xs[c] * rule.factor(base_at(rule, xs, c, x.length)));
  });
}

__global__ void lrn_backward_general(Rule rule, Lines x, Lines dy, Lines dx) {
  for_each_element(dx, [&](int64_t pixel, int64_t c) {
    const Line xs(x, pixel);
    const Line dys(dy, pixel);
    float direct = 0;
    const float sum = rule.window_sum(c, x.length, [&](int64_t i) {
      const float base = base_at(rule, xs, i, x.length);
      const float scaled = dys[i] * rule.factor(base);
      if (i == c) direct = scaled;
      return scaled * xs[i] / base;
    });
    Line(dx, pixel).set(c, direct - 2 * rule.weight * rule.beta * xs[c] * sum);
  });
}

std::string why_not_nhwc(const LrnSettings& settings, std::initializer_list<Tensor> tensors) {
  if (settings.size / 2 > kMaxHalf) return "the window is wider than 5";
  if (tensors.begin()->count() / 8 > INT32_MAX) return "the tensor has more than 2^34 elements";
  return why_not_octets(tensors);
}

void run_nhwc_forward(const LrnForward& p, const Arguments& args) {
  const int64_t count = p.x.count() / 8;
  dispatch_floating(p.x.type, [&]<class T>(T) {
    launch(lrn_forward_nhwc<T>, covering(count), args.stream, count, Divisor(p.x.sizes[1] / 8),
           Rule(p.settings), {args, p.x}, {args, p.y});
  });
}

void run_nhwc_backward(const LrnBackward& p, const Arguments& args) {
  const int64_t count = p.x.count() / 8;
  dispatch_floating(p.x.type, [&]<class T>(T) {
    launch(lrn_backward_nhwc<T>, covering(count), args.stream, count, Divisor(p.x.sizes[1] / 8),
           Rule(p.settings), {args, p.x}, {args, p.dy}, {args, p.dx});
  });
}

void run_general_forward(const LrnForward& p, const Arguments& args) {
  launch(lrn_forward_general, covering(p.x.count()), args.stream, Rule(p.settings), {args, p.x, 1},
         {args, p.y, 1});
}

void run_general_backward(const LrnBackward& p, const Arguments& args) {
  launch(lrn_backward_general, covering(p.x.count()), args.stream, Rule(p.settings), {args, p.x, 1},
         {args, p.dy, 1}, {args, p.dx, 1});
}

}  // namespace

Offer nhwc_lrn_forward(const LrnForward& p, const Device& device) {
  const std::string why = why_not_nhwc(p.settings, {p.x, p.y});
  return why.empty() ? offer_streaming(p, device, run_nhwc_forward, 0.8) : decline(why);
}

Offer nhwc_lrn_backward(const LrnBackward& p, const Device& device) {
  const std::string why = why_not_nhwc(p.settings, {p.x, p.dy, p.dx});
  return why.empty() ? offer_streaming(p, device, run_nhwc_backward, 0.8) : decline(why);
}

Offer general_lrn_forward(const LrnForward& p, const Device& device) {
  return offer_streaming(p, device, run_general_forward, 0.15);
}

Offer general_lrn_backward(const LrnBackward& p, const Device& device) {
  return offer_streaming(p, device, run_general_backward, 0.05);
}

}  // namespace cortado::norm
