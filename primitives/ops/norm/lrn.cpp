// Local response normalization: fields, checks and references.
#include <algorithm>
#include <cmath>

#include "ops/common/axis_split.hpp"
#include "ops/norm/engines.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

void settings_fields(LrnSettings& s, Fields& f) {
  f.setting("size", s.size);
  f.setting("alpha", s.alpha);
  f.setting("beta", s.beta);
  f.setting("k", s.k);
}

void lrn_fields(LrnForward& p, Fields& f) {
  f.input("x", p.x);
  f.output("y", p.y);
  settings_fields(p.settings, f);
}

void lrn_backward_fields(LrnBackward& p, Fields& f) {
  f.input("x", p.x);
  f.input("dy", p.dy);
  f.output("dx", p.dx);
  settings_fields(p.settings, f);
}

void validate_input(const Tensor& x, const LrnSettings& s) {
  require_floating("x", x);
  require(x.rank() >= 2, "x is {}, but must be [N, C, ...]", to_string(x.sizes));
  require(s.size > 0 && s.size % 2 == 1, "size is {}, but must be odd and positive", s.size);
}

// A channel's result depends on its neighbours, which another thread may have overwritten.
void require_apart(const char* name, const Tensor& output, const Tensor& input) {
  require(!may_overlap(output, input), "LRN cannot work in place; give {} a buffer of its own",
          name);
}

void validate_lrn(const LrnForward& p) {
  validate_input(p.x, p.settings);
  require_tensor("y", p.y, p.x.type, p.x.sizes);
  require_apart("y", p.y, p.x);
}

void validate_lrn_backward(const LrnBackward& p) {
  validate_input(p.x, p.settings);
  require_tensor("dy", p.dy, p.x.type, p.x.sizes);
  require_tensor("dx", p.dx, p.x.type, p.x.sizes);
  require_apart("dx", p.dx, p.x);
  require_apart("dx", p.dx, p.dy);
}

// Calls visit(i, neighbours, k + alpha / size * sum(x^2)) for each element, with packed indices.
template <class Visit>
void for_each_window(const Tensor& tensor, const LrnSettings& settings, Values& values,
                     const Visit& visit) {
  const AxisSplit s(tensor.sizes, 1);
  const std::vector<double>& x = values[tensor];
  const int64_t half = settings.size / 2;
  std::vector<int64_t> neighbours;
  for (int64_t line = 0; line < s.lines(); ++line) {
    for (int64_t c = 0; c < s.length; ++c) {
      neighbours.clear();
      double squares = 0;
      for (int64_t j = std::max<int64_t>(c - half, 0); j <= c + half && j < s.length; ++j) {
        neighbours.push_back(s.at(line, j));
        squares += std::pow(x[neighbours.back()], 2);
      }
      visit(s.at(line, c), neighbours, settings.k + squares * settings.alpha / settings.size);
    }
  }
}

void lrn_reference(const LrnForward& p, Values& values) {
  const std::vector<double>& x = values[p.x];
  std::vector<double>& y = values[p.y];
  for_each_window(p.x, p.settings, values, [&](int64_t i, const Dims&, double base) {
    y[i] = x[i] * std::pow(base, -p.settings.beta);
  });
}

void lrn_backward_reference(const LrnBackward& p, Values& values) {
  const std::vector<double>& x = values[p.x];
  const std::vector<double>& dy = values[p.dy];
  std::vector<double>& dx = values[p.dx];
  dx.assign(dx.size(), 0);
  const double beta = p.settings.beta;
  for_each_window(p.x, p.settings, values, [&](int64_t i, const Dims& neighbours, double base) {
    dx[i] += dy[i] * std::pow(base, -beta);
    const double dbase = -beta * dy[i] * x[i] * std::pow(base, -beta - 1);
    for (const int64_t j : neighbours) {
      dx[j] += dbase * 2 * x[j] * p.settings.alpha / p.settings.size;
    }
  });
}

}  // namespace

const Operation& LrnForward::operation() {
  static const Operation op =
      define<LrnForward>({.name = "lrn_fwd",
                          .fields = lrn_fields,
                          .validate = validate_lrn,
                          .reference = lrn_reference,
                          .engines = {
                              {"cpu", DeviceKind::cpu, norm::cpu_lrn_forward},
#if CORTADO_WITH_CUDA
                              {"nhwc", DeviceKind::cuda, norm::nhwc_lrn_forward},
                              {"general", DeviceKind::cuda, norm::general_lrn_forward},
#endif
                          }});
  return op;
}

const Operation& LrnBackward::operation() {
  static const Operation op =
      define<LrnBackward>({.name = "lrn_bwd",
                           .fields = lrn_backward_fields,
                           .validate = validate_lrn_backward,
                           .reference = lrn_backward_reference,
                           .engines = {
                               {"cpu", DeviceKind::cpu, norm::cpu_lrn_backward},
#if CORTADO_WITH_CUDA
                               {"nhwc", DeviceKind::cuda, norm::nhwc_lrn_backward},
                               {"general", DeviceKind::cuda, norm::general_lrn_backward},
#endif
                           }});
  return op;
}

}  // namespace cortado
