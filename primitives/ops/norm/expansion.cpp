// The formulas of expansion.hpp, as loops for the reference and as other primitives.
#include "ops/norm/expansion.hpp"

#include <cmath>

#include "cortado/conv.hpp"
#include "cortado/matmul.hpp"
#include "cortado/pointwise.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

using enum DataType;

void state_fields(ExpansionState& state, Fields& f, Access results) {
  f.input("w", state.w);
  f.input("u", state.u);
  f.input("scale", state.scale);
  f.setting("epsilon", state.epsilon);
  f.tensor("variance", state.variance, results);
  f.tensor("ws", state.ws, results);
  f.tensor("scaled_w", state.scaled_w, results);
}

void expansion_fields(ExpansionForward& p, Fields& f) {
  state_fields(p.state, f, Access::write);
  f.input("a", p.a);
  f.input("products", p.products);
  f.input("shift", p.shift);
  f.output("mean", p.mean);
  f.output("bias", p.bias);
  f.setting("math", p.math);
}

void expansion_backward_fields(ExpansionBackward& p, Fields& f) {
  state_fields(p.state, f, Access::read);
  f.input("products", p.products);
  f.input("sum", p.sum);
  f.setting("share", p.share);
  f.output("dscale", p.dscale);
  f.output("dshift", p.dshift);
  f.setting("beta", p.beta);
  f.output("dw", p.dw, p.beta);
  f.output("mixing", p.mixing);
  f.output("offsets", p.offsets);
}

void validate_state(const ExpansionState& state) {
  const Tensor& w = state.w;
  require(w && w.rank() == 2 && is_floating(w.type), "w must be a floating matrix");
  require_tensor("u", state.u, f32, {w.sizes[1]});
  require_optional("scale", state.scale, f32, {w.sizes[0]});
  require_tensor("variance", state.variance, f32, {w.sizes[0]});
  require_tensor("ws", state.ws, f32, w.sizes);
  require_tensor("scaled_w", state.scaled_w, w.type, w.sizes);
}

void validate_expansion(const ExpansionForward& p) {
  validate_state(p.state);
  const Dims& wide = p.state.variance.sizes;
  require(p.a.type == p.state.w.type && p.a.rank() > 2 && p.a.count() > 0 &&
              p.a.sizes[1] == p.state.u.count(),
          "a must be images of w's type, with a channel for each of its columns");
  require_tensor("products", p.products, f32, Dims(2, p.state.u.count()));
  require_optional("shift", p.shift, f32, wide);
  require_tensor("mean", p.mean, f32, wide);
  require_tensor("bias", p.bias, f32, wide);
}

void validate_expansion_backward(const ExpansionBackward& p) {
  validate_state(p.state);
  const Tensor& w = p.state.w;
  require_tensor("products", p.products, f32, w.sizes);
  require_tensor("sum", p.sum, f32, {w.sizes[0]});
  require_tensor("dscale", p.dscale, f32, {w.sizes[0]});
  require_tensor("dshift", p.dshift, f32, {w.sizes[0]});
  require_tensor("dw", p.dw, p.dw.type == f32 ? f32 : w.type, w.sizes);
  require_tensor("mixing", p.mixing, w.type, Dims(2, w.sizes[1]));
  require_tensor("offsets", p.offsets, f32, {w.sizes[1]});
}

// The least traffic: a is not read as a rule.
double forward_bytes(const ExpansionForward& p) {
  double bytes = 0;
  for (const Operand& operand : Problem(p).operands()) {
    if (operand.name != "a") bytes += static_cast<double>(operand.tensor.bytes());
  }
  return bytes;
}

// Row k of W S, from a - u.
std::vector<double> centred_row(const ExpansionForward& p, Values& values, size_t k) {
  const std::vector<double>&a = values[p.a], &w = values[p.state.w], &u = values[p.state.u];
  const size_t n = u.size();
  const size_t m = a.size() / n;
  const size_t plane = m / p.a.sizes[0];
  std::vector<double> ws(n);
  for (size_t i = 0; i < m; ++i) {
    const auto centred = [&](size_t j) {
      return a[(i / plane * n + j) * plane + i % plane] - u[j];
    };
    double x = 0;
    for (size_t j = 0; j < n; ++j) x += w[k * n + j] * centred(j);
    for (size_t j = 0; j < n; ++j) ws[j] += x * centred(j) / static_cast<double>(m);
  }
  return ws;
}

void expansion_reference(const ExpansionForward& p, Values& values) {
  const ExpansionState& state = p.state;
  const std::vector<double>&w = values[state.w], &u = values[state.u];
  const std::vector<double>& products = values[p.products];
  const size_t n = u.size();
  for (size_t k = 0; k < values[p.mean].size(); ++k) {
    double mean = 0;
    double squares = 0;
    double variance = 0;
    for (size_t j = 0; j < n; ++j) {
      double ws = 0;
      for (size_t i = 0; i < n; ++i) ws += w[k * n + i] * (products[i * n + j] - u[i] * u[j]);
      values[state.ws][k * n + j] = ws;
      mean += w[k * n + j] * u[j];
      squares += std::pow(w[k * n + j] * u[j], 2);
      variance += w[k * n + j] * ws;
    }
    if (cancels(static_cast<float>(mean), static_cast<float>(squares), static_cast<float>(variance),
                state.epsilon)) {
      const std::vector<double> ws = centred_row(p, values, k);
      variance = 0;
      for (size_t j = 0; j < n; ++j) {
        values[state.ws][k * n + j] = ws[j];
        variance += w[k * n + j] * ws[j];
      }
    }
    variance = variance < 0 ? 0 : variance;
    const double s =
        (state.scale ? values[state.scale][k] : 1) / std::sqrt(variance + state.epsilon);
    double bias = p.shift ? values[p.shift][k] : 0;
    for (size_t j = 0; j < n; ++j) {
      values[state.scaled_w][k * n + j] = s * w[k * n + j];
      bias -= round_to(state.w.type, s * w[k * n + j]) * u[j];
    }
    values[p.mean][k] = mean;
    values[state.variance][k] = variance;
    values[p.bias][k] = bias;
  }
}

void expansion_backward_reference(const ExpansionBackward& p, Values& values) {
  const ExpansionState& state = p.state;
  const std::vector<double>&w = values[state.w], &u = values[state.u], &sum = values[p.sum];
  const size_t n = u.size();
  std::vector<double> mixing(n * n);
  std::vector<double> offsets(n);
  for (size_t k = 0; k < sum.size(); ++k) {
    const auto centred = [&](size_t j) { return values[p.products][k * n + j] - sum[k] * u[j]; };
    const double r = 1 / std::sqrt(values[state.variance][k] + state.epsilon);
    const double s = (state.scale ? values[state.scale][k] : 1) * r;
    double dscale = 0;
    for (size_t j = 0; j < n; ++j) dscale += r * w[k * n + j] * centred(j);
    const double b = s * r * dscale;
    for (size_t j = 0; j < n; ++j) {
      double& dw = values[p.dw][k * n + j];
      dw = s * centred(j) - b * values[state.ws][k * n + j] + (p.beta == 0 ? 0 : p.beta * dw);
      offsets[j] -= p.share * sum[k] * values[state.scaled_w][k * n + j];
      for (size_t i = 0; i < n; ++i) mixing[i * n + j] -= p.share * w[k * n + i] * b * w[k * n + j];
    }
    values[p.dscale][k] = dscale;
  }
  for (size_t at = 0; at < n * n; ++at)
    offsets[at % n] -= round_to(state.w.type, mixing[at]) * u[at / n];
  values[p.dshift] = sum;
  values[p.mixing] = mixing;
  values[p.offsets] = offsets;
}

Tensor column(const Tensor& vector) { return vector.along(0, 2); }
Tensor row(const Tensor& vector) { return vector.along(1, 2); }

Expression r_of(const ExpansionState& state, const Expression& variance) {
  return formula::rsqrt(variance + state.epsilon);
}
Expression s_of(const ExpansionState& state, const Expression& variance) {
  return state.scale ? r_of(state, variance) * column(state.scale) : r_of(state, variance);
}

}  // namespace

// These cannot choose row by row, so all of S comes from a centred copy of a, and `products` is
// unused.
std::vector<Problem> ExpansionForward::parts() const {
  const Tensor &w = state.w, &u = state.u;
  // In a's type, so that the differences from it are exact where the mean is large.
  const Tensor centre = Tensor::like(u, a.type);
  const Tensor centred = Tensor::like(a);
  Dims filter(a.rank(), 1);
  filter[0] = filter[1] = u.count();
  const Tensor moments = Tensor::channels_last(f32, filter);
  const auto share =
      static_cast<float>(static_cast<double>(u.count()) / static_cast<double>(a.count()));
  const Tensor w_floats = Tensor::packed(f32, w.sizes);
  const Tensor covariance = Tensor::like(products);
  const Tensor variance = Tensor::like(state.variance);
  const Expression spread = formula::max(column(variance), 0);
  const Expression offsets = -(state.scaled_w * row(u));
  return {
      assign(w_floats, w),
      Reduce{column(mean), w * row(u)},
      assign(centre, u),
      assign(centred, a - centre.along(1, a.rank())),
      ConvBackwardFilter{.x = centred, .dy = centred, .dw = moments, .math = math, .alpha = share},
      assign(covariance, *moments.reshape(products.sizes) -
                             (column(u) - column(centre)) * (row(u) - row(centre))),
      Matmul{w_floats, covariance, state.ws},
      Reduce{column(variance), w * state.ws},
      assign(column(state.variance), spread),
      assign(state.scaled_w, w * s_of(state, spread)),
      Reduce{column(bias),
             shift ? offsets + column(shift) / static_cast<float>(u.count()) : offsets},
  };
}

std::vector<Problem> ExpansionBackward::parts() const {
  const Tensor &w = state.w, &u = state.u;
  const Tensor bw = Tensor::packed(w.type, w.sizes);
  const Expression r = r_of(state, column(state.variance));
  const Expression s = s_of(state, column(state.variance));
  const Expression centred = products - column(sum) * row(u);
  const Expression b = s * r * column(dscale);
  const Expression gradient = s * centred - b * state.ws;
  return {
      Reduce{column(dscale), r * w * centred},
      Pointwise{{{dw, beta == 0 ? gradient : gradient + beta * dw}, {bw, b * w}}},
      Matmul{.a = w.transpose(0, 1), .b = bw, .c = mixing, .alpha = -share},
      Reduce{row(offsets), column(sum) * state.scaled_w, Reduction::sum, -share},
      Reduce{row(offsets), mixing * column(u), Reduction::sum, -1, 1},
      assign(dshift, sum),
  };
}

const Operation& ExpansionForward::operation() {
  static const Operation op = define<ExpansionForward>({
      .name = "expansion_fwd",
      .fields = expansion_fields,
      .validate = validate_expansion,
      .bytes = forward_bytes,
      .reference = expansion_reference,
#if CORTADO_WITH_CUDA
      .engines = {{"rows", DeviceKind::cuda, norm::expansion_forward}},
#endif
  });
  return op;
}

const Operation& ExpansionBackward::operation() {
  static const Operation op = define<ExpansionBackward>({
      .name = "expansion_bwd",
      .fields = expansion_backward_fields,
      .validate = validate_expansion_backward,
      .reference = expansion_backward_reference,
#if CORTADO_WITH_CUDA
      .engines = {{"rows", DeviceKind::cuda, norm::expansion_backward}},
#endif
  });
  return op;
}

}  // namespace cortado
