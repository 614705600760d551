// Pooling: fields, checks and references.
#include <cmath>

#include "ops/pool/engines.hpp"
#include "ops/pool/geometry.hpp"
#include "plan/checks.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

void forward_fields(PoolForward& p, Fields& f) {
  f.input("x", p.x);
  f.output("y", p.y);
  f.output("indices", p.indices);
  pool::geometry_fields(p.geometry, f);
}

void backward_fields(PoolBackward& p, Fields& f) {
  f.input("dy", p.dy);
  f.input("indices", p.indices);
  f.output("dx", p.dx);
  pool::geometry_fields(p.geometry, f);
}

void validate_output(const char* name, const Tensor& y, const Tensor& x, const Tensor& indices,
                     const PoolGeometry& geometry) {
  const bool rounded_up = y.sizes == pool_output_sizes(x.sizes, geometry, true);
  require_tensor(name, y, x.type, pool_output_sizes(x.sizes, geometry, rounded_up));
  if (!indices) return;
  require(geometry.mode == PoolMode::max, "only max pooling has indices; leave them out");
  require_tensor("indices", indices,
                 indices.type == DataType::i32 ? DataType::i32 : pool_index_type(geometry),
                 y.sizes);
}

void validate_forward(const PoolForward& p) {
  require_floating("x", p.x);
  validate_output("y", p.y, p.x, p.indices, p.geometry);
}

void validate_backward(const PoolBackward& p) {
  require_floating("dx", p.dx);
  validate_output("dy", p.dy, p.dx, p.indices, p.geometry);
  require(p.indices || p.geometry.mode != PoolMode::max,
          "max pooling needs the indices that its forward pass wrote");
}

// One window, spelled out.
struct Window {
  struct Element {
    int64_t index;  // in packed x
    int64_t position;
  };
  std::vector<Element> real;
  double divisor = 0;
};

Window window_of(int64_t output, const Dims& x, const Dims& y, const PoolGeometry& g) {
  Window window;
  const int64_t positions = product(g.window);
  for (int64_t position = 0; position < positions; ++position) {
    int64_t rest_of_output = output;
    int64_t rest_of_position = position;
    int64_t index = 0;
    int64_t stride = 1;
    bool real = true;
    bool overhangs = false;
    for (size_t axis = g.window.size(); axis-- > 0;) {
      const int64_t size = x[axis + 2];
      const int64_t at = rest_of_output % y[axis + 2] * g.stride[axis] - g.pad[axis] +
                         rest_of_position % g.window[axis];
      real = real && at >= 0 && at < size;
      overhangs = overhangs || at >= size + g.pad_after[axis];
      index += at * stride;
      stride *= size;
      rest_of_output /= y[axis + 2];
      rest_of_position /= g.window[axis];
    }
    if (real) window.real.push_back({rest_of_output * stride + index, position});
    if (g.mode == PoolMode::average ? !overhangs : real) ++window.divisor;
  }
  return window;
}

void forward_reference(const PoolForward& p, Values& values) {
  const PoolGeometry g = pool::complete(p.x.sizes, p.geometry);
  const std::vector<double>& x = values[p.x];
  std::vector<double>& y = values[p.y];
  std::vector<double>& indices = values[p.indices];
  for (size_t o = 0; o < y.size(); ++o) {
    const Window window = window_of(o, p.x.sizes, p.y.sizes, g);
    y[o] = 0;
    int64_t winner = -1;
    for (const auto [i, position] : window.real) {
      if (g.mode != PoolMode::max) {
        y[o] += x[i] / window.divisor;
      } else if (winner < 0 || x[i] > y[o] || (std::isnan(x[i]) && !std::isnan(y[o]))) {
        y[o] = x[i];
        winner = position;
      }
    }
    if (p.indices) indices[o] = winner < 0 ? 0 : winner;
  }
}

void backward_reference(const PoolBackward& p, Values& values) {
  const PoolGeometry g = pool::complete(p.dx.sizes, p.geometry);
  const std::vector<double>& dy = values[p.dy];
  const std::vector<double>& indices = values[p.indices];
  std::vector<double>& dx = values[p.dx];
  dx.assign(dx.size(), 0);
  for (size_t o = 0; o < dy.size(); ++o) {
    const Window window = window_of(o, p.dx.sizes, p.dy.sizes, g);
    for (const auto [i, position] : window.real) {
      if (g.mode != PoolMode::max) {
        dx[i] += dy[o] / window.divisor;
      } else if (indices[o] == position) {
        dx[i] += dy[o];
      }
    }
  }
}

}  // namespace

const Operation& PoolForward::operation() {
  static const Operation op =
      define<PoolForward>({.name = "pool_fwd",
                           .fields = forward_fields,
                           .validate = validate_forward,
                           .reference = forward_reference,
                           .engines = {
                               {"cpu", DeviceKind::cpu, pool::cpu_forward},
#if CORTADO_WITH_CUDA
                               {"nhwc", DeviceKind::cuda, pool::nhwc_forward},
                               {"plane", DeviceKind::cuda, pool::plane_forward},
                               {"general", DeviceKind::cuda, pool::general_forward},
#endif
                           }});
  return op;
}

const Operation& PoolBackward::operation() {
  static const Operation op =
      define<PoolBackward>({.name = "pool_bwd",
                            .fields = backward_fields,
                            .validate = validate_backward,
                            .reference = backward_reference,
                            .engines = {
                                {"cpu", DeviceKind::cpu, pool::cpu_backward},
#if CORTADO_WITH_CUDA
                                {"nhwc", DeviceKind::cuda, pool::nhwc_backward},
                                {"plane", DeviceKind::cuda, pool::plane_backward},
                                {"general", DeviceKind::cuda, pool::general_backward},
#endif
                            }});
  return op;
}

}  // namespace cortado
