// Layers that apply a formula to each value. How one is written decides its slope at a kink.
#include <cmath>
#include <numbers>
#include <numeric>

#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

using namespace formula;

// The natural logarithm of Caffe's `base`, where -1 stands for e.
double log_of_base(float base) {
  require(base == -1 || (base > 0 && std::isfinite(base)),
          "base is {}; it must be above 0, or -1 for e", base);
  return base == -1 ? 1 : std::log(base);
}

const LayerType kReLU("ReLU", [](Forward& f) {
  const float slope = f.config().relu_param().negative_slope();
  const Expression x = f.bottom(0);
  f.apply(slope == 0 ? max(x, 0) : select(x > 0, x, slope * x));
});

// As in Caffe, the gradient passes at the bounds themselves; but for ReLU6, which is like ReLU.
const LayerType kClip("Clip", [](Forward& f) {
  const proto::ClipParameter& clip = f.config().clip_param();
  const float low = clip.min(), high = clip.max();
  require(clip.has_min() && clip.has_max() && low <= high,
          "clip_param needs a min and a max, in that order of size");
  const Expression x = f.bottom(0);
  f.apply(low == 0 && high == 6 ? min(max(x, 0), 6)
                                : select(x < low, low, select(x > high, high, x)));
});

const LayerType kSigmoid("Sigmoid", [](Forward& f) { f.apply(sigmoid(f.bottom(0))); });

const LayerType kTanH("TanH", [](Forward& f) { f.apply(tanh(f.bottom(0))); });

const LayerType kELU("ELU", [](Forward& f) {
  const Expression x = f.bottom(0);
  f.apply(select(x > 0, x, f.config().elu_param().alpha() * expm1(x)));
});

const LayerType kSwish("Swish", [](Forward& f) {
  const Expression x = f.bottom(0);
  f.apply(x * sigmoid(f.config().swish_param().beta() * x));
});

const LayerType kSiLU("SiLU", [](Forward& f) { f.apply(f.bottom(0) * sigmoid(f.bottom(0))); });

const LayerType kGELU("GELU", [](Forward& f) {
  // The approximation's (1 + tanh(v)) / 2 is sigmoid(2 v).
  constexpr double kLinear = 4 * std::numbers::inv_sqrtpi / std::numbers::sqrt2,
                   kCubic = 0.044715 * kLinear;
  const Expression x = f.bottom(0);
  f.apply(x * (f.config().gelu_param().approximate()
                   ? sigmoid(x * (kLinear + kCubic * x * x))
                   : 0.5 + 0.5 * erf(x * (1 / std::numbers::sqrt2))));
});

const LayerType kHardSwish("HardSwish", [](Forward& f) {
  const Expression x = f.bottom(0);
  f.apply(x * min(max(x * (1.0 / 6) + 0.5, 0), 1));
});

const LayerType kBNLL("BNLL", [](Forward& f) {
  const Expression x = f.bottom(0);
  f.apply(select(x > 0, x + log1p(exp(-x)), log1p(exp(x))));
});

const LayerType kAbsVal("AbsVal", [](Forward& f) { f.apply(abs(f.bottom(0))); });

const LayerType kThreshold("Threshold", [](Forward& f) {
  f.apply(f.bottom(0) > f.config().threshold_param().threshold());
});

const LayerType kPower("Power", [](Forward& f) {
  const proto::PowerParameter& settings = f.config().power_param();
  const float power = settings.power();
  const Expression inner = settings.scale() * f.bottom(0) + settings.shift();
  f.apply(power == 0   ? Expression(1)
          : power == 1 ? inner
          : power == 2 ? inner * inner
                       : pow(inner, power));
});

const LayerType kExp("Exp", [](Forward& f) {
  const proto::ExpParameter& settings = f.config().exp_param();
  const double log_base = log_of_base(settings.base());
  f.apply(exp(log_base * settings.scale() * f.bottom(0) + log_base * settings.shift()));
});

const LayerType kLog("Log", [](Forward& f) {
  const proto::LogParameter& settings = f.config().log_param();
  require(settings.base() != 1, "there is no logarithm to base 1");
  f.apply(log(settings.scale() * f.bottom(0) + settings.shift()) / log_of_base(settings.base()));
});

// The backward pass draws the same numbers again, so no mask is stored.
const LayerType kDropout("Dropout", [](Forward& f) {
  const float ratio = f.config().dropout_param().dropout_ratio();
  require(ratio >= 0 && ratio < 1, "dropout_ratio is {}; it must be from 0 to below 1", ratio);
  if (f.training() && ratio > 0)
    return f.apply(f.bottom(0) * select(f.random() >= ratio, 1 / (1 - ratio), 0));
  f.pass_through();
});

const LayerType kDropPath("DropPath", [](Forward& f) {
  const proto::DropPathParameter& settings = f.config().drop_path_param();
  float ratio = settings.ratio();
  require(ratio >= 0 && ratio < 1, "ratio is {}; it must be from 0 to below 1", ratio);
  if (settings.has_blocks() || !settings.place().empty()) {
    const int64_t place =
        std::accumulate(settings.place().begin(), settings.place().end(), int64_t{0});
    require(place < settings.blocks(),
            "its place is {}, but blocks is {}; give a number above that", place,
            settings.blocks());
    if (settings.blocks() > 1) ratio *= static_cast<float>(place) / (settings.blocks() - 1);
  }
  if (!f.training() || ratio == 0) return f.pass_through();
  const Tensor x = f.bottom(0);
  require(x.rank() >= 1, "its bottom has no axes");
  const Tensor samples = Tensor::packed(DataType::f32, {x.sizes[0]});
  f.apply(x *
          f.compute(samples, select(f.random() >= ratio, 1 / (1 - ratio), 0)).along(0, x.rank()));
});

}  // namespace
}  // namespace cortado::framework
