// LRN on the CPU, a pixel's channels at a time.
#include <algorithm>
#include <vector>

#include "ops/common/cpu_math.hpp"
#include "ops/common/lines.hpp"
#include "ops/norm/engines.hpp"
#include "plan/streaming.hpp"
#include "runtime/parallel.hpp"

namespace cortado::norm {
namespace {

constexpr int64_t kElementsPerThread = 4096;

// Scratch for one pixel. `terms` has `half` zeros at each end, which stand for absent channels.
struct Pixel {
  int64_t channels;
  int64_t half;
  std::vector<float> terms, sums, factors, x, dy;

  Pixel(int64_t length, const LrnSettings& settings)
      : channels(length),
        half(std::min(settings.size / 2, length)),
        terms(length + 2 * half),
        sums(length),
        factors(length),
        x(length),
        dy(length) {}
};

CORTADO_VECTORIZED void sum_windows(int64_t n, int64_t half, const float* terms,
                                    float* __restrict sums) {
  for (int64_t c = 0; c < n; ++c) sums[c] = terms[c];
  for (int64_t j = 1; j <= 2 * half; ++j) {
    for (int64_t c = 0; c < n; ++c) sums[c] += terms[c + j];
  }
}

// Leaves base = k + alpha / size * sum(x^2) in `sums`, and base ^ -beta in `factors`.
CORTADO_VECTORIZED void find_factors(const float* x, LrnSettings s, Pixel& pixel) {
  const int64_t n = pixel.channels;
  float* terms = pixel.terms.data() + pixel.half;
  float* bases = pixel.sums.data();
  float* factors = pixel.factors.data();
  for (int64_t c = 0; c < n; ++c) terms[c] = x[c] * x[c];
  sum_windows(n, pixel.half, pixel.terms.data(), bases);
  const float weight = s.alpha / s.size;
  for (int64_t c = 0; c < n; ++c) bases[c] = s.k + weight * bases[c];
  if (s.beta == 0.75F) {  // nearly every net's, and far cheaper than a power
    for (int64_t c = 0; c < n; ++c) factors[c] = 1 / (sqrtf(bases[c]) * sqrtf(sqrtf(bases[c])));
  } else {
    for (int64_t c = 0; c < n; ++c) factors[c] = powf(bases[c], -s.beta);
  }
}

CORTADO_VECTORIZED void forward_pixel(const float* x, LrnSettings s, Pixel& pixel, float* y) {
  find_factors(x, s, pixel);
  for (int64_t c = 0; c < pixel.channels; ++c) y[c] = x[c] * pixel.factors[c];
}

CORTADO_VECTORIZED void backward_pixel(const float* x, const float* dy, LrnSettings s, Pixel& pixel,
                                       float* dx) {
  find_factors(x, s, pixel);
  const int64_t n = pixel.channels;
  float* terms = pixel.terms.data() + pixel.half;
  float* sums = pixel.sums.data();
  const float* factors = pixel.factors.data();
  for (int64_t c = 0; c < n; ++c) terms[c] = dy[c] * x[c] * factors[c] / sums[c];
  sum_windows(n, pixel.half, pixel.terms.data(), sums);
  const float weight = 2 * s.alpha * s.beta / s.size;
#pragma omp simd
  for (int64_t c = 0; c < n; ++c) dx[c] = dy[c] * factors[c] - weight * x[c] * sums[c];
}

void run_lrn(const LrnForward& p, const Arguments& args) {
  const Lines x(args, p.x, 1);
  const Lines y(args, p.y, 1);
  parallel_for(x.count, ceil_div(kElementsPerThread, x.length), [&](int64_t first, int64_t end) {
    Pixel pixel(x.length, p.settings);
    for (int64_t i = first; i < end; ++i) {
      float* result = y.target(i, 1, pixel.dy.data());
      forward_pixel(x.read(i, 1, pixel.x.data()), p.settings, pixel, result);
      y.write(i, 1, result);
    }
  });
}

void run_lrn_backward(const LrnBackward& p, const Arguments& args) {
  const Lines x(args, p.x, 1);
  const Lines dy(args, p.dy, 1);
  const Lines dx(args, p.dx, 1);
  parallel_for(x.count, ceil_div(kElementsPerThread, x.length), [&](int64_t first, int64_t end) {
    Pixel pixel(x.length, p.settings);
    for (int64_t i = first; i < end; ++i) {
      float* result = dx.target(i, 1, pixel.dy.data());
      backward_pixel(x.read(i, 1, pixel.x.data()), dy.read(i, 1, pixel.dy.data()), p.settings,
                     pixel, result);
      dx.write(i, 1, result);
    }
  });
}

}  // namespace

Offer cpu_lrn_forward(const LrnForward& p, const Device& device) {
  return offer_streaming(p, device, run_lrn, 0.5);
}

Offer cpu_lrn_backward(const LrnBackward& p, const Device& device) {
  return offer_streaming(p, device, run_lrn_backward, 0.5);
}

}  // namespace cortado::norm
