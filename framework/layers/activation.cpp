// Layers that apply a formula to each value. Each is its formula and its derivative.
#include <cmath>
#include <numbers>

#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

using namespace formula;

// The gradient of x, from the output and its gradient.
using Derivative = std::function<Expression(const Expression& y, const Expression& dy)>;

void elementwise(Forward& f, const Expression& formula, const Derivative& derivative) {
  const Tensor y = f.compute(f.bottom(0), formula);
  f.set_top(0, y);
  if (derivative) f.on_backward([=](Backward& b) { b.set_bottom(0, derivative(y, b.top(0))); });
}

// In the form that the graph folds into the operation before it.
void fusible(Forward& f, Activation activation) {
  elementwise(f, activate(activation, f.bottom(0)),
              [=](auto y, auto dy) { return activation_gradient(activation, y, dy); });
}

// The natural logarithm of Caffe's `base`, where -1 stands for e.
double log_of_base(float base) {
  require(base == -1 || (base > 0 && std::isfinite(base)),
          "base is {}; it must be above 0, or -1 for e", base);
  return base == -1 ? 1 : std::log(base);
}

Expression power_of(const Expression& x, float power) {
  if (power == 0) return 1;
  if (power == 1) return x;
  return power == 2 ? x * x : pow(x, power);
}

const LayerType kReLU("ReLU", [](Forward& f) {
  const float slope = f.config().relu_param().negative_slope();
  if (slope == 0) return fusible(f, Activation::relu);
  const Expression x = f.bottom(0);
  // A positive slope keeps the sign, so the backward pass need not keep x.
  elementwise(f, select(x > 0, x, slope * x),
              [=](auto y, auto dy) { return select((slope > 0 ? y : x) > 0, dy, slope * dy); });
});

const LayerType kClip("Clip", [](Forward& f) {
  const proto::ClipParameter& clip = f.config().clip_param();
  const float low = clip.min(), high = clip.max();
  require(clip.has_min() && clip.has_max() && low <= high,
          "clip_param needs a min and a max, in that order of size");
  if (low == 0 && high == 6) return fusible(f, Activation::relu6);
  const Expression x = f.bottom(0);
  elementwise(f, min(max(x, low), high),
              [=](auto /*y*/, auto dy) { return select((x >= low) * (x <= high), dy, 0); });
});

const LayerType kSigmoid("Sigmoid", [](Forward& f) {
  elementwise(f, sigmoid(f.bottom(0)), [](auto y, auto dy) { return dy * y * (1 - y); });
});

const LayerType kTanH("TanH", [](Forward& f) {
  elementwise(f, tanh(f.bottom(0)), [](auto y, auto dy) { return dy * (1 - y * y); });
});

const LayerType kELU("ELU", [](Forward& f) {
  const float alpha = f.config().elu_param().alpha();
  const Expression x = f.bottom(0);
  elementwise(f, select(x > 0, x, alpha * expm1(x)),
              [=](auto /*y*/, auto dy) { return select(x > 0, dy, dy * alpha * exp(x)); });
});

// y = x sigmoid(inner), where `slope` is the derivative of `inner`.
void gated(Forward& f, const Expression& inner, const Expression& slope) {
  const Expression x = f.bottom(0), gate = sigmoid(inner);
  elementwise(f, x * gate,
              [=](auto /*y*/, auto dy) { return dy * gate * (1 + slope * x * (1 - gate)); });
}

const LayerType kSwish("Swish", [](Forward& f) {
  const float beta = f.config().swish_param().beta();
  gated(f, beta * f.bottom(0), beta);
});

const LayerType kSiLU("SiLU", [](Forward& f) { gated(f, f.bottom(0), 1); });

const LayerType kGELU("GELU", [](Forward& f) {
  constexpr double kDensityAt0 = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  const Expression x = f.bottom(0);
  if (f.config().gelu_param().approximate()) {
    // (1 + tanh(v)) / 2 is sigmoid(2 v).
    constexpr double kLinear = 4 * kDensityAt0, kCubic = 0.044715 * kLinear;
    return gated(f, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  }
  const Expression below = 0.5 + 0.5 * erf(x * (1 / std::numbers::sqrt2));
  elementwise(f, x * below, [=](auto /*y*/, auto dy) {
    return dy * (below + kDensityAt0 * x * exp(-0.5 * x * x));
  });
});

const LayerType kHardSwish("HardSwish", [](Forward& f) {
  const Expression x = f.bottom(0);
  elementwise(f, x * min(max(x * (1.0 / 6) + 0.5, 0), 1), [=](auto /*y*/, auto dy) {
    return select(x <= -3, 0, select(x >= 3, dy, dy * (x * (1.0 / 3) + 0.5)));
  });
});

const LayerType kBNLL("BNLL", [](Forward& f) {
  const Expression x = f.bottom(0);
  elementwise(f, max(x, 0) + log1p(exp(-abs(x))),
              [=](auto /*y*/, auto dy) { return dy * sigmoid(x); });
});

const LayerType kAbsVal("AbsVal", [](Forward& f) {
  const Expression x = f.bottom(0);
  elementwise(f, abs(x), [=](auto /*y*/, auto dy) { return dy * ((x > 0) - (x < 0)); });
});

const LayerType kThreshold("Threshold", [](Forward& f) {
  elementwise(f, f.bottom(0) > f.config().threshold_param().threshold(), nullptr);
});

const LayerType kPower("Power", [](Forward& f) {
  const proto::PowerParameter& settings = f.config().power_param();
  const float power = settings.power(), slope = power * settings.scale();
  const Expression inner = settings.scale() * f.bottom(0) + settings.shift();
  elementwise(f, power_of(inner, power), [=](auto /*y*/, auto dy) {
    return slope == 0 ? Expression(0) : dy * slope * power_of(inner, power - 1);
  });
});

const LayerType kExp("Exp", [](Forward& f) {
  const proto::ExpParameter& settings = f.config().exp_param();
  const double log_base = log_of_base(settings.base()), slope = log_base * settings.scale();
  elementwise(f, exp(slope * f.bottom(0) + log_base * settings.shift()),
              [=](auto y, auto dy) { return dy * y * slope; });
});

const LayerType kLog("Log", [](Forward& f) {
  const proto::LogParameter& settings = f.config().log_param();
  require(settings.base() != 1, "there is no logarithm to base 1");
  const double log_base = log_of_base(settings.base()), slope = settings.scale() / log_base;
  const Expression inner = settings.scale() * f.bottom(0) + settings.shift();
  elementwise(f, log(inner) / log_base, [=](auto /*y*/, auto dy) { return dy * slope / inner; });
});

// The backward pass draws the same numbers again, so no mask is stored.
const LayerType kDropout("Dropout", [](Forward& f) {
  const float ratio = f.config().dropout_param().dropout_ratio();
  require(ratio >= 0 && ratio < 1, "dropout_ratio is {}; it must be from 0 to below 1", ratio);
  if (!f.training() || ratio == 0) {
    f.set_top(0, f.bottom(0));
    f.on_backward([](Backward& b) { b.set_bottom(0, b.top(0)); });
    return;
  }
  const Expression factor = select(f.random() >= ratio, 1 / (1 - ratio), 0);
  elementwise(f, f.bottom(0) * factor, [=](auto /*y*/, auto dy) { return dy * factor; });
});

}  // namespace
}  // namespace cortado::framework
