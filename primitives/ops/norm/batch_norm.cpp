// The four steps of batch norm: their fields, checks and references.
#include <cmath>

#include "ops/common/axis_split.hpp"
#include "ops/norm/engines.hpp"
#include "ops/norm/mask.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

template <class P>
void validate_statistics(const P& p) {
  require_floating("x", p.x);
  require(p.x.rank() >= 2, "x is {}, but must be [N, C, ...]", to_string(p.x.sizes));
  require_tensor("mean", p.mean, DataType::f32, {p.x.sizes[1]});
  require_tensor("variance", p.variance, DataType::f32, {p.x.sizes[1]});
}

template <class P>
void validate_normalization(const P& p) {
  validate_statistics(p);
  require(p.epsilon >= 0 && std::isfinite(p.epsilon),
          "epsilon is {}, but must be finite and not negative", p.epsilon);
  require_mask(p.mask, "x", p.x);
}

template <class P>
void validate_gradient(const P& p) {
  validate_normalization(p);
  require_tensor("dy", p.dy, p.x.type, p.x.sizes);
  require_tensor("dscale", p.dscale, DataType::f32, p.mean.sizes);
  require_tensor("dshift", p.dshift, DataType::f32, p.mean.sizes);
}

void validate_moments(const Moments& p) {
  validate_statistics(p);
  require(p.x.count() > 0 || p.x.sizes[1] == 0, "x is {}, so its channels have no mean",
          to_string(p.x.sizes));
}

void validate_forward(const BatchNormForward& p) {
  validate_normalization(p);
  require_tensor("y", p.y, p.x.type, p.x.sizes);
  require_optional("scale", p.scale, DataType::f32, p.mean.sizes);
  require_optional("shift", p.shift, DataType::f32, p.mean.sizes);
  require_optional("addend", p.addend, p.x.type, p.x.sizes);
}

void validate_sums(const BatchNormSums& p) {
  validate_gradient(p);
  require_optional("g", p.g, p.x.type, p.x.sizes);
}

void validate_backward(const BatchNormBackward& p) {
  validate_gradient(p);
  require_tensor("dx", p.dx, p.x.type, p.x.sizes);
  require_optional("scale", p.scale, DataType::f32, p.mean.sizes);
}

template <class P>
void normalization_fields(P& p, Fields& f) {
  f.input("x", p.x);
  f.input("mean", p.mean);
  f.input("variance", p.variance);
  f.setting("epsilon", p.epsilon);
}

void moments_fields(Moments& p, Fields& f) {
  f.input("x", p.x);
  f.output("mean", p.mean);
  f.output("variance", p.variance);
}

void forward_fields(BatchNormForward& p, Fields& f) {
  normalization_fields(p, f);
  f.input("scale", p.scale);
  f.input("shift", p.shift);
  f.input("addend", p.addend);
  f.output("y", p.y);
  f.output("mask", p.mask);
  f.setting("activation", p.activation);
}

void sums_fields(BatchNormSums& p, Fields& f) {
  normalization_fields(p, f);
  f.input("dy", p.dy);
  f.input("mask", p.mask);
  f.output("dscale", p.dscale);
  f.output("dshift", p.dshift);
  f.output("g", p.g);
}

void backward_fields(BatchNormBackward& p, Fields& f) {
  normalization_fields(p, f);
  f.input("dy", p.dy);
  f.input("mask", p.mask);
  f.input("scale", p.scale);
  f.input("dscale", p.dscale);
  f.input("dshift", p.dshift);
  f.output("dx", p.dx);
  f.in_place("dx", "dy");
}

void moments_reference(const Moments& p, Values& values) {
  const AxisSplit s(p.x.sizes, 1);
  const std::vector<double>& x = values[p.x];
  for (int64_t c = 0; c < s.length; ++c) {
    double sum = 0;
    for (int64_t i = 0; i < s.lines(); ++i) sum += x[s.at(i, c)];
    const double mean = sum / s.lines();
    double squares = 0;
    for (int64_t i = 0; i < s.lines(); ++i) squares += std::pow(x[s.at(i, c)] - mean, 2);
    values[p.mean][c] = mean;
    values[p.variance][c] = squares / s.lines();
  }
}

void forward_reference(const BatchNormForward& p, Values& values) {
  const AxisSplit s(p.x.sizes, 1);
  const AxisSplit bytes = s.resized(s.length / 8);
  const std::vector<double>& x = values[p.x];
  const std::vector<double>& addend = values[p.addend];
  std::vector<double>& y = values[p.y];
  std::vector<double>& mask = values[p.mask];
  mask.assign(mask.size(), 0);
  const bool floored = p.activation != Activation::none;
  const bool capped = p.activation == Activation::relu6;
  for (int64_t c = 0; c < s.length; ++c) {
    const double mean = values[p.mean][c];
    const double deviation = std::sqrt(values[p.variance][c] + p.epsilon);
    const double scale = p.scale ? values[p.scale][c] : 1;
    const double shift = p.shift ? values[p.shift][c] : 0;
    for (int64_t line = 0; line < s.lines(); ++line) {
      const int64_t i = s.at(line, c);
      y[i] = (x[i] - mean) / deviation * scale + shift + (p.addend ? addend[i] : 0);
      if (floored && y[i] < 0) y[i] = 0;
      if (capped && y[i] > 6) y[i] = 6;
      if (!p.mask) continue;
      const double stored = round_to(p.y.type, y[i]);
      const bool blocked = (floored && stored <= 0) || (capped && stored >= 6);
      if (!blocked) mask[bytes.at(line, c / 8)] += 1 << (c % 8);
    }
  }
}

// Calls visit(channel, packed index, g, x^, sqrt(variance + epsilon)) for each element.
template <class P, class Visit>
void for_each_gradient(const P& p, Values& values, const Visit& visit) {
  const AxisSplit s(p.x.sizes, 1);
  const AxisSplit bytes = s.resized(s.length / 8);
  const std::vector<double>& x = values[p.x];
  const std::vector<double>& dy = values[p.dy];
  const std::vector<double>& mask = values[p.mask];
  for (int64_t c = 0; c < s.length; ++c) {
    const double mean = values[p.mean][c];
    const double deviation = std::sqrt(values[p.variance][c] + p.epsilon);
    for (int64_t line = 0; line < s.lines(); ++line) {
      const int64_t i = s.at(line, c);
      const bool passes = !p.mask || (static_cast<int>(mask[bytes.at(line, c / 8)]) >> (c % 8) & 1);
      visit(c, i, passes ? dy[i] : 0, (x[i] - mean) / deviation, deviation);
    }
  }
}

void sums_reference(const BatchNormSums& p, Values& values) {
  std::vector<double>& dscale = values[p.dscale];
  std::vector<double>& dshift = values[p.dshift];
  std::vector<double>& masked = values[p.g];
  dscale.assign(dscale.size(), 0);
  dshift.assign(dshift.size(), 0);
  for_each_gradient(p, values, [&](int64_t c, int64_t i, double g, double normalized, double) {
    dshift[c] += g;
    dscale[c] += g * normalized;
    if (p.g) masked[i] = g;
  });
}

void backward_reference(const BatchNormBackward& p, Values& values) {
  const std::vector<double>& dscale = values[p.dscale];
  const std::vector<double>& dshift = values[p.dshift];
  const std::vector<double>& scale = values[p.scale];
  std::vector<double>& dx = values[p.dx];
  const double m = AxisSplit(p.x.sizes, 1).lines();
  for_each_gradient(p, values, [&](int64_t c, int64_t i, double g, double normalized, double sd) {
    dx[i] = (g - dshift[c] / m - normalized * dscale[c] / m) * (p.scale ? scale[c] : 1) / sd;
  });
}

}  // namespace

const Operation& Moments::operation() {
  static const Operation op =
      define<Moments>({.name = "moments",
                       .fields = moments_fields,
                       .validate = validate_moments,
                       .reference = moments_reference,
                       .engines = {
                           {"cpu", DeviceKind::cpu, norm::cpu_moments},
#if CORTADO_WITH_CUDA
                           {"nhwc", DeviceKind::cuda, norm::nhwc_moments},
                           {"general", DeviceKind::cuda, norm::general_moments},
#endif
                       }});
  return op;
}

const Operation& BatchNormForward::operation() {
  static const Operation op =
      define<BatchNormForward>({.name = "batch_norm_fwd",
                                .fields = forward_fields,
                                .validate = validate_forward,
                                .reference = forward_reference,
                                .engines = {
                                    {"cpu", DeviceKind::cpu, norm::cpu_forward},
#if CORTADO_WITH_CUDA
                                    {"nhwc", DeviceKind::cuda, norm::nhwc_forward},
                                    {"general", DeviceKind::cuda, norm::general_forward},
#endif
                                }});
  return op;
}

const Operation& BatchNormSums::operation() {
  static const Operation op =
      define<BatchNormSums>({.name = "batch_norm_sums",
                             .fields = sums_fields,
                             .validate = validate_sums,
                             .reference = sums_reference,
                             .engines = {
                                 {"cpu", DeviceKind::cpu, norm::cpu_sums},
#if CORTADO_WITH_CUDA
                                 {"nhwc", DeviceKind::cuda, norm::nhwc_sums},
                                 {"general", DeviceKind::cuda, norm::general_sums},
#endif
                             }});
  return op;
}

const Operation& BatchNormBackward::operation() {
  static const Operation op =
      define<BatchNormBackward>({.name = "batch_norm_bwd",
                                 .fields = backward_fields,
                                 .validate = validate_backward,
                                 .reference = backward_reference,
                                 .engines = {
                                     {"cpu", DeviceKind::cpu, norm::cpu_backward},
#if CORTADO_WITH_CUDA
                                     {"nhwc", DeviceKind::cuda, norm::nhwc_backward},
                                     {"general", DeviceKind::cuda, norm::general_backward},
#endif
                                 }});
  return op;
}

}  // namespace cortado
