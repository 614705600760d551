#include "ops/conv/reference.hpp"

#include <algorithm>
#include <vector>

namespace cortado {
namespace {

// Output pixels of one row that meet one tap: `count` of them from `y` on, which read the input
// pixels x, x + stride, ... All three are positions within one channel.
struct Run {
  int64_t x;
  int64_t tap;
  int64_t y;
  int64_t count;
};

// The input pixel under a tap, or -1 in the padding.
int64_t pixel_under(const ConvShape& s, int axis, int64_t output, int64_t tap) {
  const int64_t place = s.flip ? s.filter[axis] - 1 - tap : tap;
  const int64_t pixel = output * s.stride[axis] - s.pad[axis] + place * s.dilation[axis];
  return pixel >= 0 && pixel < s.input[axis] ? pixel : -1;
}

std::vector<Run> list_runs(const ConvShape& s) {
  std::vector<Run> runs;
  for (int64_t tap = 0; tap < s.taps(); ++tap) {
    const int64_t tap_w = tap % s.filter[2];
    const int64_t tap_h = tap / s.filter[2] % s.filter[1];
    const int64_t tap_d = tap / s.filter[2] / s.filter[1];
    int64_t first = 0;
    int64_t end = s.output[2];
    while (first < end && pixel_under(s, 2, first, tap_w) < 0) ++first;
    while (first < end && pixel_under(s, 2, end - 1, tap_w) < 0) --end;
    for (int64_t row = 0; first < end && row < s.output[0] * s.output[1]; ++row) {
      const int64_t d = pixel_under(s, 0, row / s.output[1], tap_d);
      const int64_t h = pixel_under(s, 1, row % s.output[1], tap_h);
      if (d < 0 || h < 0) continue;
      runs.push_back({(d * s.input[1] + h) * s.input[2] + pixel_under(s, 2, first, tap_w), tap,
                      row * s.output[2] + first, end - first});
    }
  }
  return runs;
}

// Calls term(x, w, y) with the indices of each product in y = conv(x, w).
template <class Term>
void for_each_term(const ConvShape& s, Term term) {
  const std::vector<Run> runs = list_runs(s);
  const int64_t filter_step = s.unshared ? 1 : 0;
  const int64_t positions = s.unshared ? s.output_pixels() : 1;
  const int64_t stride = s.stride[2];
  for (int64_t n = 0; n < s.n; ++n) {
    for (int64_t k = 0; k < s.k; ++k) {
      for (int64_t c = 0; c < s.group_c(); ++c) {
        const int64_t x = (n * s.c + k / s.group_k() * s.group_c() + c) * s.input_pixels();
        const int64_t y = (n * s.k + k) * s.output_pixels();
        const int64_t filter = (k * s.group_c() + c) * s.taps();
        for (const Run& run : runs) {
          const int64_t w = (filter + run.tap) * positions + run.y * filter_step;
          for (int64_t i = 0; i < run.count; ++i) {
            term(x + run.x + i * stride, w + i * filter_step, y + run.y + i);
          }
        }
      }
    }
  }
}

}  // namespace

void conv_reference(const ConvTask& task, Values& values) {
  const ConvShape& shape = task.shape;
  const double* x = values[task.x].data();
  const double* w = values[task.w].data();
  const double* y = values[task.y].data();
  std::vector<double>& result = values[task.result()];
  std::vector<double> sums(result.size());
  double* sum = sums.data();
  switch (task.pass) {
    case ConvPass::fprop:
      for_each_term(shape, [=](int64_t i, int64_t j, int64_t k) { sum[k] += x[i] * w[j]; });
      break;
    case ConvPass::dgrad:
      for_each_term(shape, [=](int64_t i, int64_t j, int64_t k) { sum[i] += y[k] * w[j]; });
      break;
    case ConvPass::wgrad:
      for_each_term(shape, [=](int64_t i, int64_t j, int64_t k) { sum[j] += x[i] * y[k]; });
      break;
  }

  const std::vector<double>& bias = values[task.bias];
  const std::vector<double>& addend = values[task.addend];
  const size_t pixels = task.pass == ConvPass::fprop ? shape.output_pixels() : shape.input_pixels();
  for (size_t i = 0; i < result.size(); ++i) {
    double value = task.alpha * sums[i];
    if (task.beta != 0) value += task.beta * result[i];
    if (task.bias) value += bias[i / pixels % bias.size()];
    if (task.addend) value += addend[i];
    if (task.activation != Activation::none && value < 0) value = 0;
    if (task.activation == Activation::relu6 && value > 6) value = 6;
    result[i] = value;
  }
}

}  // namespace cortado
