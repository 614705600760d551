// The fused stem: its checks and references are those of its parts.
#include "ops/pool/normalized_pool.hpp"

#include "ops/common/axis_split.hpp"
#include "ops/pool/engines.hpp"
#include "ops/pool/geometry.hpp"
#include "plan/checks.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

void winners_fields(PoolWinners& p, Fields& f) {
  f.input("x", p.x);
  f.input("scale", p.scale);
  f.output("winners", p.winners);
  f.output("indices", p.indices);
  pool::geometry_fields(p.geometry, f);
}

void normalized_fields(NormalizedPoolBackward& p, Fields& f) {
  f.input("x", p.x);
  f.input("mean", p.mean);
  f.input("variance", p.variance);
  f.input("scale", p.scale);
  f.setting("epsilon", p.epsilon);
  pool::geometry_fields(p.geometry, f);
  f.input("dy", p.dy);
  f.input("indices", p.indices);
  f.input("dscale", p.dscale);
  f.input("dshift", p.dshift);
  f.output("dx", p.dx);
}

// Of x * scale.
PoolForward pooling_of(const PoolWinners& p) {
  return {Tensor::like(p.x), p.winners,
          p.indices ? p.indices : Tensor::like(p.winners, DataType::u8), p.geometry};
}

std::pair<PoolBackward, BatchNormBackward> parts_of(const NormalizedPoolBackward& p) {
  const Tensor g = Tensor::like(p.x);
  return {{p.dy, p.indices, g, p.geometry},
          {p.x, g, p.mean, p.variance, p.dscale, p.dshift, p.dx, p.epsilon, p.scale}};
}

template <class P>
void validate_pooling(const P& p, const char* pooled_name, const Tensor& pooled) {
  require_floating("x", p.x);
  require_floating(pooled_name, pooled);
  require(p.geometry.mode == PoolMode::max, "the pooling must be max");
}

void validate_winners(const PoolWinners& p) {
  validate_pooling(p, "winners", p.winners);
  Problem(pooling_of(p)).validate();
  require_optional("scale", p.scale, DataType::f32, {p.x.sizes[1]});
}

void validate_normalized(const NormalizedPoolBackward& p) {
  validate_pooling(p, "dy", p.dy);
  const auto [pooling, norm] = parts_of(p);
  Problem(pooling).validate();
  Problem(norm).validate();
}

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

void winners_reference(const PoolWinners& p, Values& values) {
  const PoolForward pooling = pooling_of(p);
  const std::vector<double>& x = values[p.x];
  std::vector<double>& scaled = values[pooling.x] = x;
  const AxisSplit s(p.x.sizes, 1);
  for (int64_t line = 0; p.scale && line < s.lines(); ++line) {
    for (int64_t c = 0; c < s.length; ++c) scaled[s.at(line, c)] *= values[p.scale][c];
  }
  run_reference(pooling, values);

  const PoolGeometry g = pool::complete(p.x.sizes, p.geometry);
  for (int64_t o = 0; o < p.winners.count(); ++o) {
    const int64_t i = element_at(o, values[pooling.indices][o], p.x.sizes, p.winners.sizes, g);
    values[p.winners][o] = i < 0 ? 0 : x[i];
  }
}

void normalized_reference(const NormalizedPoolBackward& p, Values& values) {
  const auto [pooling, norm] = parts_of(p);
  run_reference(pooling, values);
  run_reference(norm, values);
}

}  // namespace

const Operation& PoolWinners::operation() {
  static const Operation op = define<PoolWinners>({
      .name = "pool_winners",
      .fields = winners_fields,
      .validate = validate_winners,
      .reference = winners_reference,
#if CORTADO_WITH_CUDA
      .engines = {{"nhwc", DeviceKind::cuda, pool::nhwc_winners}},
#endif
  });
  return op;
}

const Operation& NormalizedPoolBackward::operation() {
  static const Operation op = define<NormalizedPoolBackward>({
      .name = "normalized_pool_bwd",
      .fields = normalized_fields,
      .validate = validate_normalized,
      .reference = normalized_reference,
#if CORTADO_WITH_CUDA
      .engines = {{"nhwc", DeviceKind::cuda, pool::nhwc_normalized_backward}},
#endif
  });
  return op;
}

}  // namespace cortado
