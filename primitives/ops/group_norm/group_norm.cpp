// Group norm: fields, checks and references.
#include <numeric>
#include <span>

#include "ops/group_norm/engines.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

using group_norm::Shape;
constexpr DataType kF32 = DataType::f32;

void forward_fields(GroupNormForward& p, Fields& f) {
  f.input("x", p.x);
  f.output("y", p.y);
  f.input("scale", p.scale);
  f.input("shift", p.shift);
  f.output("mean", p.mean);
  f.output("inverse_deviation", p.inverse_deviation);
  f.setting("groups", p.groups);
  f.setting("centred", p.centred);
  f.setting("epsilon", p.epsilon);
}

void backward_fields(GroupNormBackward& p, Fields& f) {
  f.input("x", p.x);
  f.input("dy", p.dy);
  f.output("dx", p.dx);
  f.input("mean", p.mean);
  f.input("inverse_deviation", p.inverse_deviation);
  f.input("scale", p.scale);
  f.output("dscale", p.dscale, p.beta);
  f.output("dshift", p.dshift, p.beta);
  f.setting("beta", p.beta);
}

template <class P>
void validate_shared(const P& p, int64_t groups) {
  require_floating("x", p.x);
  require(p.x.rank() >= 2, "x is {}, but needs an axis of samples and one of channels",
          to_string(p.x.sizes));
  require(groups > 0 && p.x.sizes[1] % groups == 0,
          "the {} channels of x do not divide into {} groups", p.x.sizes[1], groups);
  require(Shape(p).group_size() > 0, "x is {}, so its groups are empty", to_string(p.x.sizes));
  require_optional("scale", p.scale, kF32, {p.x.sizes[1]});
  require_optional("mean", p.mean, kF32, {p.x.sizes[0], groups});
  require_optional("inverse_deviation", p.inverse_deviation, kF32, {p.x.sizes[0], groups});
}

void validate_forward(const GroupNormForward& p) {
  validate_shared(p, p.groups);
  require_tensor("y", p.y, p.x.type, p.x.sizes);
  require(!may_overlap(p.y, p.x), "y overlaps x; give it a buffer of its own");
  require_optional("shift", p.shift, kF32, {p.x.sizes[1]});
  require(p.epsilon >= 0, "epsilon is {}, but must be 0 or more", p.epsilon);
}

void validate_backward(const GroupNormBackward& p) {
  require(p.inverse_deviation.rank() == 2, "inverse_deviation must be f32, samples x groups");
  validate_shared(p, p.inverse_deviation.sizes[1]);
  require_tensor("dy", p.dy, p.x.type, p.x.sizes);
  require_tensor("dx", p.dx, p.x.type, p.x.sizes);
  require(!may_overlap(p.dx, p.x) && !may_overlap(p.dx, p.dy),
          "dx overlaps x or dy; give it a buffer of its own");
  require_optional("dscale", p.dscale, kF32, {p.x.sizes[1]});
  require_optional("dshift", p.dshift, kF32, {p.x.sizes[1]});
}

// In logical order, each group of each sample is one run of values.
void forward_reference(const GroupNormForward& p, Values& values) {
  const Shape s(p);
  const int64_t size = s.group_size();
  const std::vector<double>&scale = values[p.scale], &shift = values[p.shift];
  std::vector<double>& y = values[p.y];
  for (int64_t run = 0; run < s.samples * s.groups; ++run) {
    const auto x = std::span(values[p.x]).subspan(run * size, size);
    const double mean = p.centred ? std::accumulate(x.begin(), x.end(), 0.0) / size : 0;
    double variance = 0;
    for (const double value : x) variance += (value - mean) * (value - mean) / size;
    const double inverse = 1 / std::sqrt(variance + p.epsilon);
    if (p.mean) values[p.mean][run] = mean;
    if (p.inverse_deviation) values[p.inverse_deviation][run] = inverse;
    for (int64_t i = 0; i < size; ++i) {
      const int64_t c = (run * size + i) / s.pixels % s.channels;
      y[run * size + i] =
          (x[i] - mean) * inverse * (p.scale ? scale[c] : 1) + (p.shift ? shift[c] : 0);
    }
  }
}

void backward_reference(const GroupNormBackward& p, Values& values) {
  const Shape s(p);
  const int64_t size = s.group_size();
  const std::vector<double>&x = values[p.x], &dy = values[p.dy], &scale = values[p.scale];
  std::vector<double>&dx = values[p.dx], &dscale = values[p.dscale], &dshift = values[p.dshift];
  for (std::vector<double>* blended : {&dscale, &dshift}) {
    for (double& value : *blended) value = p.beta == 0 ? 0 : p.beta * value;
  }
  for (int64_t run = 0; run < s.samples * s.groups; ++run) {
    const double mean = p.mean ? values[p.mean][run] : 0;
    const double inverse = values[p.inverse_deviation][run];
    double level = 0, slope = 0;
    for (int64_t i = run * size; i < (run + 1) * size; ++i) {
      const int64_t c = i / s.pixels % s.channels;
      const double normalized = (x[i] - mean) * inverse;
      if (p.dscale) dscale[c] += dy[i] * normalized;
      if (p.dshift) dshift[c] += dy[i];
      dx[i] = dy[i] * (p.scale ? scale[c] : 1);
      level += p.mean ? dx[i] / size : 0;
      slope += dx[i] * normalized / size;
    }
    for (int64_t i = run * size; i < (run + 1) * size; ++i) {
      dx[i] = (dx[i] - level - (x[i] - mean) * inverse * slope) * inverse;
    }
  }
}

}  // namespace

const Operation& GroupNormForward::operation() {
  static const Operation op =
      define<GroupNormForward>({.name = "group_norm_fwd",
                                .fields = forward_fields,
                                .validate = validate_forward,
                                .reference = forward_reference,
                                .engines = {
                                    {"cpu", DeviceKind::cpu, group_norm::cpu_forward},
#if CORTADO_WITH_CUDA
                                    {"rows", DeviceKind::cuda, group_norm::rows_forward},
                                    {"tiles", DeviceKind::cuda, group_norm::tiles_forward},
                                    {"general", DeviceKind::cuda, group_norm::general_forward},
#endif
                                }});
  return op;
}

const Operation& GroupNormBackward::operation() {
  static const Operation op =
      define<GroupNormBackward>({.name = "group_norm_bwd",
                                 .fields = backward_fields,
                                 .validate = validate_backward,
                                 .reference = backward_reference,
                                 .engines = {
                                     {"cpu", DeviceKind::cpu, group_norm::cpu_backward},
#if CORTADO_WITH_CUDA
                                     {"rows", DeviceKind::cuda, group_norm::rows_backward},
                                     {"tiles", DeviceKind::cuda, group_norm::tiles_backward},
                                     {"general", DeviceKind::cuda, group_norm::general_backward},
#endif
                                 }});
  return op;
}

}  // namespace cortado
