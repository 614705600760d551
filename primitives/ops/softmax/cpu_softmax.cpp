// Softmax and cross-entropy on the CPU, a line at a time.
#include <algorithm>
#include <vector>

#include "ops/common/cpu_math.hpp"
#include "ops/common/lines.hpp"
#include "ops/softmax/engines.hpp"
#include "plan/streaming.hpp"
#include "runtime/parallel.hpp"

namespace cortado::softmax {
namespace {

constexpr int64_t kElementsPerThread = 4096;

// softmax(x) = exp(x - peak) / sum
struct Normalizer {
  float peak;
  float sum;
  float log_sum;  // from the sum before it was rounded, which may lie just above 1
};

// Also leaves exp(x - peak) in `powers`.
CORTADO_VECTORIZED Normalizer exponentiate(int64_t n, const float* x, float* __restrict powers) {
  float peak = -HUGE_VALF;
#pragma omp simd reduction(max : peak)
  for (int64_t i = 0; i < n; ++i) peak = x[i] > peak ? x[i] : peak;
  if (peak == -HUGE_VALF) peak = 0;
  for (int64_t i = 0; i < n; ++i) powers[i] = expf(x[i] - peak);
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < n; ++i) sum += powers[i];
  if (sum == 0) sum = 1;  // all are -inf
  return {peak, static_cast<float>(sum), static_cast<float>(std::log(sum))};
}

CORTADO_VECTORIZED void differentiate(int64_t n, const float* y, const float* dy, bool log,
                                      float* dx) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < n; ++i) total += log ? dy[i] : dy[i] * y[i];
  const auto sum = static_cast<float>(total);
  if (log) {
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) dx[i] = dy[i] - expf(y[i]) * sum;
  } else {
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) dx[i] = y[i] * (dy[i] - sum);
  }
}

// Calls visit(line, scratch, more scratch) for every line, on all threads.
template <class F>
void for_each_line(const Lines& x, const F& visit) {
  parallel_for(x.count, kElementsPerThread / (x.length + 1) + 1, [&](int64_t first, int64_t end) {
    std::vector<float> scratch(2 * x.length);
    for (int64_t line = first; line < end; ++line) {
      visit(line, scratch.data(), scratch.data() + x.length);
    }
  });
}

float& only_element(const Lines& lines, int64_t line) {
  return static_cast<float*>(lines.data)[lines.start(line)];
}

void run_forward(const SoftmaxForward& p, const Arguments& args) {
  const Lines x(args, p.x, p.axis);
  const Lines y(args, p.y, p.axis);
  for_each_line(x, [&](int64_t line, float* scratch, float* powers) {
    const float* scores = x.read(line, 1, scratch);
    const auto [peak, sum, log_sum] = exponentiate(x.length, scores, powers);
    float* result = y.target(line, 1, scratch);
    if (p.log) {
      for (int64_t i = 0; i < x.length; ++i) result[i] = scores[i] - peak - log_sum;
    } else {
      for (int64_t i = 0; i < x.length; ++i) result[i] = powers[i] / sum;
    }
    y.write(line, 1, result);
  });
}

void run_backward(const SoftmaxBackward& p, const Arguments& args) {
  const Lines y(args, p.y, p.axis);
  const Lines dy(args, p.dy, p.axis);
  const Lines dx(args, p.dx, p.axis);
  for_each_line(y, [&](int64_t line, float* scratch, float* more) {
    float* result = dx.target(line, 1, scratch);
    differentiate(y.length, y.read(line, 1, scratch), dy.read(line, 1, more), p.log, result);
    dx.write(line, 1, result);
  });
}

void run_loss_forward(const CrossEntropyForward& p, const Arguments& args) {
  const Lines x(args, p.x, p.settings.axis);
  const Lines labels(args, p.labels, p.settings.axis);
  const Lines losses(args, p.losses, p.settings.axis);
  const Target target(p.settings, x.length);
  for_each_line(x, [&](int64_t line, float* scratch, float* powers) {
    const int64_t label = target.class_of(only_element(labels, line));
    double loss = 0;
    if (label >= 0) {
      const float* scores = x.read(line, 1, scratch);
      const auto [peak, sum, log_sum] = exponentiate(x.length, scores, powers);
      loss = target.hit * surprise(scores[label] - peak - log_sum);
      for (int64_t i = 0; target.spread != 0 && i < x.length; ++i) {
        loss += target.spread * surprise(scores[i] - peak - log_sum);
      }
    }
    only_element(losses, line) = static_cast<float>(loss);
  });
}

void run_loss_backward(const CrossEntropyBackward& p, const Arguments& args) {
  const Lines x(args, p.x, p.settings.axis);
  const Lines labels(args, p.labels, p.settings.axis);
  const Lines dx(args, p.dx, p.settings.axis);
  const Target target(p.settings, x.length);
  const float scale = p.alpha * (p.dloss ? *args.data<float>(p.dloss) : 1);
  for_each_line(x, [&](int64_t line, float* scratch, float* powers) {
    const int64_t label = target.class_of(only_element(labels, line));
    float* result = dx.target(line, 1, scratch);
    if (label >= 0) {
      const float sum = exponentiate(x.length, x.read(line, 1, scratch), powers).sum;
      for (int64_t i = 0; i < x.length; ++i) result[i] = scale * (powers[i] / sum - target.spread);
      result[label] = scale * (powers[label] / sum - target.spread - target.hit);
    } else {
      std::fill_n(result, x.length, 0.0F);
    }
    dx.write(line, 1, result);
  });
}

}  // namespace

Offer cpu_forward(const SoftmaxForward& p, const Device& device) {
  return offer_streaming(p, device, run_forward, 0.3);
}

Offer cpu_backward(const SoftmaxBackward& p, const Device& device) {
  return offer_streaming(p, device, run_backward, 0.5);
}

Offer cpu_loss_forward(const CrossEntropyForward& p, const Device& device) {
  return offer_streaming(p, device, run_loss_forward, 0.3);
}

Offer cpu_loss_backward(const CrossEntropyBackward& p, const Device& device) {
  return offer_streaming(p, device, run_loss_backward, 0.3);
}

}  // namespace cortado::softmax
