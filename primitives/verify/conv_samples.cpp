#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "cortado/require.hpp"
#include "ops/conv/task.hpp"
#include "runtime/parallel.hpp"
#include "verify/workload.hpp"

namespace cortado::verify {
namespace {

using Place = std::array<int64_t, kConvAxes>;

// One operand's first values, by coordinates.
struct Reader {
  Reader(const Tensor& tensor, const ConvShape& shape, const Workload& workload)
      : strides(conv_strides(tensor, shape)), pattern(workload.pattern(tensor)) {}

  int64_t offset(int64_t outer, int64_t channel, Place place, Place position = {}) const {
    int64_t sum = outer * strides.outer + channel * strides.channel;
    for (int axis = 0; axis < kConvAxes; ++axis) {
      sum += place[axis] * strides.spatial[axis] + position[axis] * strides.position[axis];
    }
    return sum;
  }
  double operator[](int64_t at) const { return pattern[at % std::ssize(pattern)]; }

  ConvStrides strides;
  const std::vector<float>& pattern;
};

Place place_of(int64_t index, const int64_t (&sizes)[kConvAxes]) {
  return {index / sizes[2] / sizes[1], index / sizes[2] % sizes[1], index % sizes[2]};
}

struct Sample {
  int64_t offset;
  int64_t channel;
  int64_t addend_offset;
  double sum = 0;
  double squares = 0;

  // Adds `count` products, stepping through two operands.
  void add(const Reader& a, int64_t a_first, int64_t a_step, const Reader& b, int64_t b_first,
           int64_t b_step, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const double term = a[a_first + i * a_step] * b[b_first + i * b_step];
      sum += term;
      squares += term * term;
    }
  }
};

// Works out the element at a logical index of the result.
class Sampler {
 public:
  Sampler(const ConvTask& task, const Workload& workload)
      : s_(task.shape),
        x_(task.x, s_, workload),
        w_(task.w, s_, workload),
        y_(task.y, s_, workload),
        addend_(task.addend ? task.addend : task.result(), s_, workload) {}

  Sample forward(int64_t index) const {
    const Place out = place_of(index % s_.output_pixels(), s_.output);
    const int64_t k = index / s_.output_pixels() % s_.k;
    const int64_t n = index / s_.output_pixels() / s_.k;
    Sample sample = {y_.offset(n, k, out), k, addend_.offset(n, k, out)};
    for (int64_t i = 0; i < s_.taps(); ++i) {
      const Place tap = place_of(i, s_.filter);
      Place in;
      if (!pixel_under(out, tap, in)) continue;
      sample.add(x_, x_.offset(n, k / s_.group_k() * s_.group_c(), in), x_.strides.channel, w_,
                 w_.offset(k, 0, tap, out), w_.strides.channel, s_.group_c());
    }
    return sample;
  }

  Sample data_gradient(int64_t index) const {
    const Place in = place_of(index % s_.input_pixels(), s_.input);
    const int64_t c = index / s_.input_pixels() % s_.c;
    const int64_t n = index / s_.input_pixels() / s_.c;
    const int64_t k = c / s_.group_c() * s_.group_k();
    Sample sample = {x_.offset(n, c, in), c, addend_.offset(n, c, in)};
    for (int64_t i = 0; i < s_.taps(); ++i) {
      const Place tap = place_of(i, s_.filter);
      Place out;
      for (int axis = 0; axis < kConvAxes; ++axis) {
        out[axis] = std::clamp<int64_t>((in[axis] - shift(axis, tap)) / s_.stride[axis], 0,
                                        s_.output[axis] - 1);
      }
      Place met;
      if (!pixel_under(out, tap, met) || met != in) continue;
      sample.add(y_, y_.offset(n, k, out), y_.strides.channel, w_,
                 w_.offset(k, c % s_.group_c(), tap, out), w_.strides.outer, s_.group_k());
    }
    return sample;
  }

  Sample filter_gradient(int64_t index) const {
    const int64_t positions = s_.unshared ? s_.output_pixels() : 1;
    const int64_t position = index % positions;
    const Place tap = place_of(index / positions % s_.taps(), s_.filter);
    const int64_t c = index / positions / s_.taps() % s_.group_c();
    const int64_t k = index / positions / s_.taps() / s_.group_c();
    Sample sample = {w_.offset(k, c, tap, place_of(position, s_.output))};
    for (int64_t i = position; i < s_.output_pixels(); i += positions) {
      const Place out = place_of(i, s_.output);
      Place in;
      if (!pixel_under(out, tap, in)) continue;
      sample.add(x_, x_.offset(0, k / s_.group_k() * s_.group_c() + c, in), x_.strides.outer, y_,
                 y_.offset(0, k, out), y_.strides.outer, s_.n);
    }
    return sample;
  }

 private:
  int64_t shift(int axis, const Place& tap) const {
    return (s_.flip ? s_.filter[axis] - 1 - tap[axis] : tap[axis]) * s_.dilation[axis] -
           s_.pad[axis];
  }

  // False in the padding.
  bool pixel_under(const Place& out, const Place& tap, Place& in) const {
    for (int axis = 0; axis < kConvAxes; ++axis) {
      in[axis] = out[axis] * s_.stride[axis] + shift(axis, tap);
      if (in[axis] < 0 || in[axis] >= s_.input[axis]) return false;
    }
    return true;
  }

  ConvShape s_;
  Reader x_;
  Reader w_;
  Reader y_;
  Reader addend_;
};

}  // namespace

bool ConvSamples::accepts(const Problem& problem) { return ConvTask::of(problem).has_value(); }

ConvSamples::ConvSamples(const Problem& problem, const Workload& workload, int count) {
  constexpr double kMostTerms = 1e7;
  const ConvTask task = ConvTask::of(problem).value();
  result_ = task.result();
  if (result_.count() == 0) return;
  const double terms = task.shape.flops() / 2 / result_.count();
  std::vector<int64_t> indices = {0, result_.count() - 1};
  std::mt19937_64 random;
  while (std::ssize(indices) < std::min<double>(count, std::max(kMostTerms / terms, 4.0))) {
    indices.push_back(random() % result_.count());
  }

  // Rounding errors add like a random walk, so they scale with the root of the summed squares. Long
  // sums add to that, as tensor cores round their running sums toward zero.
  const bool rounded = task.x.type == DataType::f32 && task.math == Math::tf32;
  const double share = (rounded ? 4e-3 : 1e-4) + std::min(terms * 0x1p-26, 0.05);
  const double last_place = result_.type == DataType::bf16  ? 0x1p-7
                            : result_.type == DataType::f16 ? 0x1p-10
                                                            : 0x1p-22;
  const Sampler sampler(task, workload);
  const auto first_value = [&](const Tensor& tensor, int64_t offset) -> double {
    if (!tensor) return 0;
    const std::vector<float>& pattern = workload.pattern(tensor);
    return pattern[offset % std::ssize(pattern)];
  };
  offsets_.resize(indices.size());
  values_.resize(indices.size());
  bounds_.resize(indices.size());
  parallel_for(std::ssize(indices), 1 + 1e5 / (terms + 1), [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      const Sample sample = task.pass == ConvPass::fprop   ? sampler.forward(indices[i])
                            : task.pass == ConvPass::dgrad ? sampler.data_gradient(indices[i])
                                                           : sampler.filter_gradient(indices[i]);
      double value = task.alpha * sample.sum + task.beta * first_value(result_, sample.offset) +
                     first_value(task.addend, sample.addend_offset);
      if (task.bias) value += first_value(task.bias, sample.channel * task.bias.strides[0]);
      if (task.activation != Activation::none) value = std::max(value, 0.0);
      if (task.activation == Activation::relu6) value = std::min(value, 6.0);
      offsets_[i] = sample.offset;
      values_[i] = value;
      bounds_[i] = last_place * std::abs(value) +
                   share * std::abs(task.alpha) * std::sqrt(sample.squares) + 1e-6;
    }
  });
}

std::string ConvSamples::check(const Workload& workload) const {
  const std::vector<float> got = workload.read(result_, offsets_);
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::abs(got[i] - values_[i]) <= bounds_[i]) continue;
    return fmt::format("the result's element at offset {} is {:.8g}, not {:.8g}", offsets_[i],
                       got[i], values_[i]);
  }
  return "";
}

}  // namespace cortado::verify
