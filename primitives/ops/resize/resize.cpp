// Resize: fields, checks and references.
#include <algorithm>
#include <cmath>

#include "ops/resize/weights.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

void validate_images(const char* x_name, const Tensor& x, const char* y_name, const Tensor& y) {
  constexpr int64_t kLongestSide = 1 << 24;
  require_floating(x_name, x);
  require_floating(y_name, y);
  require(x.rank() == 4 && y.rank() == 4, "{} is {} and {} is {}, but both must be N x C x H x W",
          x_name, to_string(x.sizes), y_name, to_string(y.sizes));
  require_tensor(y_name, y, x.type, {x.sizes[0], x.sizes[1], y.sizes[2], y.sizes[3]});
  for (const int64_t side : {x.sizes[2], x.sizes[3], y.sizes[2], y.sizes[3]}) {
    require(side >= 1 && side <= kLongestSide, "an image's side is {}, but must be from 1 to {}",
            side, kLongestSide);
  }
}

// Calls visit(pixel of x, weight) for the one or two that pixel p of y is made of.
template <class Visit>
void neighbours(int64_t p, int64_t x_size, int64_t y_size, Interpolation how, const Visit& visit) {
  if (how == Interpolation::nearest) return visit(p * x_size / y_size, 1.0);
  const auto in = static_cast<double>(x_size), out = static_cast<double>(y_size);
  const auto place = static_cast<double>(p);
  const double at = how == Interpolation::corners
                        ? place * (in - 1) / std::max(out - 1, 1.0)
                        : std::clamp((place + 0.5) * in / out - 0.5, 0.0, in - 1);
  const double below = std::floor(at);
  visit(static_cast<int64_t>(below), 1 - (at - below));
  if (at > below) visit(static_cast<int64_t>(below) + 1, at - below);
}

// Calls visit(element of x, element of y, weight).
template <class Visit>
void for_each_pair(const Dims& x, const Dims& y, Interpolation how, const Visit& visit) {
  for (int64_t i = 0; i < product(y); ++i) {
    neighbours(i / y[3] % y[2], x[2], y[2], how, [&](int64_t row, double down) {
      neighbours(i % y[3], x[3], y[3], how, [&](int64_t column, double across) {
        visit((i / y[3] / y[2] * x[2] + row) * x[3] + column, i, down * across);
      });
    });
  }
}

template <class P>
std::vector<Engine<P>> resize_engines() {
  const auto engine = [](const char* name, DeviceKind kind, auto make_offer) {
    return Engine<P>{name, kind, [=](const P& p, const Device& device) {
                       return make_offer(resize::Task(p), Problem(p).bytes(), device);
                     }};
  };
  return {
      engine("cpu", DeviceKind::cpu, resize::cpu_resize),
#if CORTADO_WITH_CUDA
      engine("general", DeviceKind::cuda, resize::general_resize),
#endif
  };
}

void interpolation_field(Interpolation& value, Fields& f) {
  f.setting("interpolation", value, {"nearest", "bilinear", "corners"});
}

}  // namespace

resize::Axis::Axis(int64_t x_size, int64_t y_size, Interpolation interpolation, bool backward)
    : x_size(x_size),
      y_size(y_size),
      slope(x_size),
      divisor(y_size),
      nearest(interpolation == Interpolation::nearest),
      backward(backward) {
  if (interpolation == Interpolation::bilinear) {
    slope *= 2;
    offset = x_size - y_size;
    divisor *= 2;
  } else if (interpolation == Interpolation::corners) {
    slope = x_size - 1;
    divisor = std::max<int64_t>(y_size - 1, 1);
  }
}

const Operation& ResizeForward::operation() {
  static const Operation op = define<ResizeForward>({
      .name = "resize_fwd",
      .fields =
          [](ResizeForward& p, Fields& f) {
            f.input("x", p.x);
            f.output("y", p.y);
            interpolation_field(p.interpolation, f);
          },
      .validate = [](const ResizeForward& p) { validate_images("x", p.x, "y", p.y); },
      .reference =
          [](const ResizeForward& p, Values& values) {
            const std::vector<double>& x = values[p.x];
            std::vector<double>& y = values[p.y];
            y.assign(y.size(), 0);
            for_each_pair(
                p.x.sizes, p.y.sizes, p.interpolation,
                [&](int64_t from, int64_t to, double weight) { y[to] += weight * x[from]; });
          },
      .engines = resize_engines<ResizeForward>(),
  });
  return op;
}

const Operation& ResizeBackward::operation() {
  static const Operation op = define<ResizeBackward>({
      .name = "resize_bwd",
      .fields =
          [](ResizeBackward& p, Fields& f) {
            f.input("dy", p.dy);
            f.output("dx", p.dx);
            interpolation_field(p.interpolation, f);
          },
      .validate = [](const ResizeBackward& p) { validate_images("dx", p.dx, "dy", p.dy); },
      .reference =
          [](const ResizeBackward& p, Values& values) {
            const std::vector<double>& dy = values[p.dy];
            std::vector<double>& dx = values[p.dx];
            dx.assign(dx.size(), 0);
            for_each_pair(
                p.dx.sizes, p.dy.sizes, p.interpolation,
                [&](int64_t to, int64_t from, double weight) { dx[to] += weight * dy[from]; });
          },
      .engines = resize_engines<ResizeBackward>(),
  });
  return op;
}

}  // namespace cortado
