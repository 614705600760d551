// Softmax and cross-entropy: fields, checks and references.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ops/common/axis_split.hpp"
#include "ops/softmax/engines.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

void forward_fields(SoftmaxForward& p, Fields& f) {
  f.input("x", p.x);
  f.output("y", p.y);
  f.setting("axis", p.axis);
  f.setting("log", p.log);
}

void backward_fields(SoftmaxBackward& p, Fields& f) {
  f.input("y", p.y);
  f.input("dy", p.dy);
  f.output("dx", p.dx);
  f.setting("axis", p.axis);
  f.setting("log", p.log);
}

template <class P>
void loss_fields(P& p, Fields& f) {
  f.input("x", p.x);
  f.input("labels", p.labels);
  f.setting("axis", p.settings.axis);
  f.setting("ignore", p.settings.ignore);
  f.setting("smoothing", p.settings.smoothing);
}

void loss_forward_fields(CrossEntropyForward& p, Fields& f) {
  loss_fields(p, f);
  f.output("losses", p.losses);
}

void loss_backward_fields(CrossEntropyBackward& p, Fields& f) {
  loss_fields(p, f);
  f.input("dloss", p.dloss);
  f.output("dx", p.dx);
  f.setting("alpha", p.alpha);
}

void require_axis(const char* name, const Tensor& tensor, int64_t axis) {
  require_floating(name, tensor);
  require(axis >= 0 && axis < tensor.rank(), "axis is {}, but {} is {} and its axes count from 0",
          axis, name, to_string(tensor.sizes));
}

void require_like(const char* name, const Tensor& tensor, const Tensor& model) {
  require_floating(name, tensor);
  require_tensor(name, tensor, tensor.type, model.sizes);
}

void validate_forward(const SoftmaxForward& p) {
  require_axis("x", p.x, p.axis);
  require_like("y", p.y, p.x);
}

void validate_backward(const SoftmaxBackward& p) {
  require_axis("y", p.y, p.axis);
  require_like("dy", p.dy, p.y);
  require_like("dx", p.dx, p.y);
}

template <class P>
void validate_loss(const P& p) {
  require_axis("x", p.x, p.settings.axis);
  Dims sizes = p.x.sizes;
  sizes[p.settings.axis] = 1;
  require_tensor("labels", p.labels, DataType::f32, sizes);
  require(p.settings.smoothing >= 0 && p.settings.smoothing <= 1,
          "smoothing is {}, but must be from 0 to 1", p.settings.smoothing);
}

void validate_loss_forward(const CrossEntropyForward& p) {
  validate_loss(p);
  require_tensor("losses", p.losses, DataType::f32, p.labels.sizes);
}

void validate_loss_backward(const CrossEntropyBackward& p) {
  validate_loss(p);
  require_like("dx", p.dx, p.x);
  if (p.dloss) require_scalar("dloss", p.dloss, DataType::f32);
}

std::vector<double> log_softmax(const std::vector<double>& x, const AxisSplit& s, int64_t line) {
  std::vector<double> logs;
  for (int64_t i = 0; i < s.length; ++i) logs.push_back(x[s.at(line, i)]);
  if (std::ranges::all_of(logs, [](double value) { return value == -HUGE_VAL; })) return logs;
  const double peak = std::ranges::max(logs);
  double sum = 0;
  for (const double value : logs) sum += std::exp(value - peak);
  for (double& value : logs) value = value - peak - std::log(sum);
  return logs;
}

void forward_reference(const SoftmaxForward& p, Values& values) {
  const AxisSplit s(p.x.sizes, p.axis);
  std::vector<double>& y = values[p.y];
  for (int64_t line = 0; line < s.lines(); ++line) {
    const std::vector<double> logs = log_softmax(values[p.x], s, line);
    for (int64_t i = 0; i < s.length; ++i) y[s.at(line, i)] = p.log ? logs[i] : std::exp(logs[i]);
  }
}

void backward_reference(const SoftmaxBackward& p, Values& values) {
  const AxisSplit s(p.y.sizes, p.axis);
  const std::vector<double>& y = values[p.y];
  const std::vector<double>& dy = values[p.dy];
  std::vector<double>& dx = values[p.dx];
  for (int64_t line = 0; line < s.lines(); ++line) {
    double sum = 0;
    for (int64_t j = 0; j < s.length; ++j)
      sum += dy[s.at(line, j)] * (p.log ? 1 : y[s.at(line, j)]);
    for (int64_t j = 0; j < s.length; ++j) {
      const int64_t i = s.at(line, j);
      dx[i] = p.log ? dy[i] - std::exp(y[i]) * sum : y[i] * (dy[i] - sum);
    }
  }
}

// Empty for a position that is not scored.
std::vector<double> target_of(double label, int64_t classes, const CrossEntropySettings& settings) {
  label = std::trunc(label);
  if (!(label >= 0 && label < classes) || label == settings.ignore) return {};
  std::vector<double> target(classes, static_cast<double>(settings.smoothing) / classes);
  target[static_cast<size_t>(label)] += 1.0 - settings.smoothing;
  return target;
}

void loss_forward_reference(const CrossEntropyForward& p, Values& values) {
  const AxisSplit s(p.x.sizes, p.settings.axis);
  for (int64_t line = 0; line < s.lines(); ++line) {
    const std::vector<double> logs = log_softmax(values[p.x], s, line);
    const std::vector<double> target = target_of(values[p.labels][line], s.length, p.settings);
    double loss = 0;
    for (size_t i = 0; i < target.size(); ++i) {
      loss -= target[i] * std::max(logs[i], std::log(double{FLT_MIN}));
    }
    values[p.losses][line] = loss;
  }
}

void loss_backward_reference(const CrossEntropyBackward& p, Values& values) {
  const AxisSplit s(p.x.sizes, p.settings.axis);
  const double scale = p.alpha * (p.dloss ? values[p.dloss][0] : 1);
  std::vector<double>& dx = values[p.dx];
  for (int64_t line = 0; line < s.lines(); ++line) {
    const std::vector<double> logs = log_softmax(values[p.x], s, line);
    const std::vector<double> target = target_of(values[p.labels][line], s.length, p.settings);
    for (int64_t i = 0; i < s.length; ++i) {
      dx[s.at(line, i)] = target.empty() ? 0 : scale * (std::exp(logs[i]) - target[i]);
    }
  }
}

}  // namespace

const Operation& SoftmaxForward::operation() {
  static const Operation op =
      define<SoftmaxForward>({.name = "softmax_fwd",
                              .fields = forward_fields,
                              .validate = validate_forward,
                              .reference = forward_reference,
                              .engines = {
                                  {"cpu", DeviceKind::cpu, softmax::cpu_forward},
#if CORTADO_WITH_CUDA
                                  {"rows", DeviceKind::cuda, softmax::rows_forward},
                                  {"general", DeviceKind::cuda, softmax::general_forward},
#endif
                              }});
  return op;
}

const Operation& SoftmaxBackward::operation() {
  static const Operation op =
      define<SoftmaxBackward>({.name = "softmax_bwd",
                               .fields = backward_fields,
                               .validate = validate_backward,
                               .reference = backward_reference,
                               .engines = {
                                   {"cpu", DeviceKind::cpu, softmax::cpu_backward},
#if CORTADO_WITH_CUDA
                                   {"rows", DeviceKind::cuda, softmax::rows_backward},
                                   {"general", DeviceKind::cuda, softmax::general_backward},
#endif
                               }});
  return op;
}

const Operation& CrossEntropyForward::operation() {
  static const Operation op =
      define<CrossEntropyForward>({.name = "cross_entropy_fwd",
                                   .fields = loss_forward_fields,
                                   .validate = validate_loss_forward,
                                   .reference = loss_forward_reference,
                                   .engines = {
                                       {"cpu", DeviceKind::cpu, softmax::cpu_loss_forward},
#if CORTADO_WITH_CUDA
                                       {"short", DeviceKind::cuda, softmax::short_loss_forward},
                                       {"general", DeviceKind::cuda, softmax::general_loss_forward},
#endif
                                   }});
  return op;
}

const Operation& CrossEntropyBackward::operation() {
  static const Operation op = define<CrossEntropyBackward>(
      {.name = "cross_entropy_bwd",
       .fields = loss_backward_fields,
       .validate = validate_loss_backward,
       .reference = loss_backward_reference,
       .engines = {
           {"cpu", DeviceKind::cpu, softmax::cpu_loss_backward},
#if CORTADO_WITH_CUDA
           {"short", DeviceKind::cuda, softmax::short_loss_backward},
           {"general", DeviceKind::cuda, softmax::general_loss_backward},
#endif
       }});
  return op;
}

}  // namespace cortado
