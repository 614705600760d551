// The fused stem: its checks and references are those of its parts.
#include "pool/normalized_pool.hpp"

#include "core/axis_split.hpp"
#include "core/build_config.hpp"
#include "core/numeric.hpp"
#include "core/require.hpp"
#include "pool/engines.hpp"
#include "pool/geometry.hpp"

namespace cortado {
namespace {

template <class P>
void common_fields(P& p, Fields& f) {
  f.input("x", p.x);
  f.input("mean", p.mean);
  f.input("variance", p.variance);
  f.input("scale", p.scale);
  f.setting("epsilon", p.epsilon);
  pool::geometry_fields(p.geometry, f);
}

void forward_fields(NormalizedPoolForward& p, Fields& f) {
  common_fields(p, f);
  f.input("shift", p.shift);
  f.output("y", p.y);
  f.output("indices", p.indices);
  f.output("winners", p.winners);
  f.output("mask", p.mask);
  f.setting("activation", p.activation);
}

void backward_fields(NormalizedPoolBackward& p, Fields& f) {
  common_fields(p, f);
  f.input("dy", p.dy);
  f.input("indices", p.indices);
  f.input("dscale", p.dscale);
  f.input("dshift", p.dshift);
  f.output("dx", p.dx);
}

std::pair<BatchNormForward, PoolForward> parts_of(const NormalizedPoolForward& p) {
  const Tensor normalized = Tensor::like(p.x);
  return {{p.x, p.mean, p.variance, normalized, p.epsilon, p.scale, p.shift, {}, p.activation},
          {normalized, p.y, Tensor::like(p.y, DataType::u8), p.geometry}};
}

std::pair<PoolBackward, BatchNormBackward> parts_of(const NormalizedPoolBackward& p) {
  const Tensor g = Tensor::like(p.x);
  return {{p.dy, p.indices, g, p.geometry},
          {p.x, g, p.mean, p.variance, p.dscale, p.dshift, p.dx, p.epsilon, p.scale}};
}

template <class P>
void validate_parts(const P& p, const char* pooled_name, const Tensor& pooled) {
  require_floating("x", p.x);
  require_floating(pooled_name, pooled);
  require(p.geometry.mode == PoolMode::max, "the pooling must be max");
  const auto [first, second] = parts_of(p);
  Problem(first).validate();
  Problem(second).validate();
  require_optional("indices", p.indices, DataType::u8, pooled.sizes);
}

void validate_forward(const NormalizedPoolForward& p) {
  validate_parts(p, "y", p.y);
  require_optional("winners", p.winners, p.y.type, p.y.sizes);
  if (p.mask) {
    Problem(BatchNormForward{
                .x = p.y, .mean = p.mean, .variance = p.variance, .y = p.y, .mask = p.mask})
        .validate();
  }
}

void validate_backward(const NormalizedPoolBackward& p) { validate_parts(p, "dy", p.dy); }

// The packed index in x of a position in the window of packed output `o`, or -1 in the padding.
int64_t element_at(int64_t o, int64_t position, const Dims& x, const Dims& y,
                   const PoolGeometry& g) {
  int64_t index = 0;
  int64_t stride = 1;
  for (size_t axis = g.window.size(); axis-- > 0;) {
    const int64_t at = o % y[axis + 2] * g.stride[axis] - g.pad[axis] + position % g.window[axis];
    if (at < 0 || at >= x[axis + 2]) return -1;
    index += at * stride;
    stride *= x[axis + 2];
    o /= y[axis + 2];
    position /= g.window[axis];
  }
  return o * stride + index;
}

void forward_reference(const NormalizedPoolForward& p, Values& values) {
  const auto [norm, pooling] = parts_of(p);
  run_reference(norm, values);
  for (double& value : values[norm.y]) value = round_to(p.x.type, value);
  run_reference(pooling, values);

  const PoolGeometry g = pool::complete(p.x.sizes, p.geometry);
  const AxisSplit s(p.y.sizes, 1);
  const AxisSplit bytes = s.resized(s.length / 8);
  const std::vector<double>& x = values[p.x];
  const std::vector<double>& y = values[p.y];
  const std::vector<double>& positions = values[pooling.indices];
  std::vector<double>& indices = values[p.indices];
  std::vector<double>& winners = values[p.winners];
  std::vector<double>& mask = values[p.mask];
  mask.assign(mask.size(), 0);
  for (int64_t line = 0; line < s.lines(); ++line) {
    for (int64_t c = 0; c < s.length; ++c) {
      const int64_t o = s.at(line, c);
      const int64_t i = element_at(o, positions[o], p.x.sizes, p.y.sizes, g);
      const bool wins = i >= 0 && passes_gradient(p.activation, y[o]);
      if (p.indices) indices[o] = wins ? positions[o] : kNoWinner;
      if (p.winners) winners[o] = wins ? x[i] : 0;
      if (p.mask && wins) mask[bytes.at(line, c / 8)] += 1 << (c % 8);
    }
  }
}

void backward_reference(const NormalizedPoolBackward& p, Values& values) {
  const auto [pooling, norm] = parts_of(p);
  run_reference(pooling, values);
  run_reference(norm, values);
}

}  // namespace

const Operation& NormalizedPoolForward::operation() {
  static const Operation op = define<NormalizedPoolForward>({
      .name = "normalized_pool_fwd",
      .fields = forward_fields,
      .validate = validate_forward,
      .reference = forward_reference,
#if CORTADO_WITH_CUDA
      .engines = {{"nhwc", DeviceKind::cuda, pool::nhwc_normalized_forward}},
#endif
  });
  return op;
}

const Operation& NormalizedPoolBackward::operation() {
  static const Operation op = define<NormalizedPoolBackward>({
      .name = "normalized_pool_bwd",
      .fields = backward_fields,
      .validate = validate_backward,
      .reference = backward_reference,
#if CORTADO_WITH_CUDA
      .engines = {{"nhwc", DeviceKind::cuda, pool::nhwc_normalized_backward}},
#endif
  });
  return op;
}

}  // namespace cortado
