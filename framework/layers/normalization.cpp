// BatchNorm, LRN and MVN.
#include "cortado/norm.hpp"
#include "cortado/pool.hpp"
#include "framework/fillers.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

using formula::equal;
using formula::select;

// What BatchNorm remembers of past batches. Caffe keeps decaying sums and the sum of their weights;
// NVCaffe keeps moving averages and leaves the third blob unused.
struct RunningStatistics {
  Tensor mean, variance, weight;
  bool averages = false;
  bool start_empty = true;

  Expression estimate(const Tensor& sum) const {
    return averages ? Expression(sum) : select(equal(weight, 0), 0, sum / weight);
  }

  void record_update(Forward& f, const Moments& batch, float decay) const {
    const double m = static_cast<double>(batch.x.count()) / mean.count();
    const Expression unbiased = batch.variance * (m > 1 ? m / (m - 1) : 1);
    if (averages) {
      const Expression kept = start_empty ? select(equal(variance, 0), 0, decay) : decay;
      f.update(mean, kept * mean + (1 - kept) * batch.mean);
      f.update(variance, kept * variance + (1 - kept) * unbiased);
    } else {
      f.update(mean, decay * mean + batch.mean);
      f.update(variance, decay * variance + unbiased);
      f.update(weight, decay * weight + 1);
    }
  }
};

void batch_norm(Forward& f) {
  const proto::BatchNormParameter& settings = f.config().batch_norm_param();
  const Dims sizes = f.bottom(0).sizes;
  require(!sizes.empty(), "its bottom has no axes");
  require(settings.eps() >= 0, "eps is {}; it must be 0 or more", settings.eps());
  const Tensor x = f.channels_last(
      f.reshape(f.bottom(0), sizes.size() == 1 ? Dims{sizes[0], 1} : sizes), f.bottom(0).type);
  const int rank = x.rank();
  const Dims channels = {x.sizes[1]};
  const auto per_channel = [=] { return Tensor::packed(DataType::f32, channels); };
  const bool affine =
      settings.scale_bias() || settings.has_scale_filler() || settings.has_bias_filler();
  // Three entries are how old files froze the statistics, so any values pass there.
  for (const proto::ParamSpec& spec : f.config().param()) {
    require(
        affine || f.config().param_size() == 3 || spec.lr_mult() == 0,
        "its statistics cannot learn; remove its param entries, and follow it with a Scale layer");
  }

  const auto statistic = [&](const Dims& of, float first) {
    return f.parameter(of, constant_filler(first), ParameterKind::statistic);
  };
  const Parameter means = statistic(channels, 0);
  const RunningStatistics running{means.value, statistic(channels, 0).value,
                                  statistic({1}, affine ? 1 : 0).value, affine, !means.lent};
  const bool global =
      f.frozen() || (settings.has_use_global_stats() ? settings.use_global_stats() : !f.training());
  const float epsilon = settings.eps();
  const Tensor mean = per_channel(), variance = per_channel(), normalized = Tensor::like(x);
  const Moments moments{.x = x, .mean = mean, .variance = variance};
  if (global) {
    f.add(Pointwise{
        {{mean, running.estimate(running.mean)}, {variance, running.estimate(running.variance)}}});
  } else {
    if (x.count() == channels[0]) {
      f.warn(
          "it has one value for each channel, so its output is a constant and nothing before it "
          "learns; raise the batch size, or use GroupNorm or LayerNorm");
    }
    f.add(moments);
  }
  f.add(BatchNormForward{
      .x = x, .mean = mean, .variance = variance, .y = normalized, .epsilon = epsilon});
  if (!global) running.record_update(f, moments, settings.moving_average_fraction());

  Parameter scale, shift;
  Tensor y = normalized;
  if (affine) {
    scale = f.parameter(channels,
                        settings.has_scale_filler() ? settings.scale_filler() : constant_filler(1));
    shift = f.parameter(channels, settings.bias_filler());
    y = f.compute(x, normalized * scale.value.along(1, rank) + shift.value.along(1, rank));
  }
  f.set_top(0, f.reshape(y, sizes));

  f.on_backward([=](Backward& b) {
    Tensor dy = b.reshape(b.top(0), x.sizes);
    if (affine) {
      b.sum_into(scale, dy * normalized, 1, rank);
      b.sum_into(shift, dy, 1, rank);
      dy = b.compute(x, dy * scale.value.along(1, rank));
    }
    if (!b.wants(0)) return;
    const Tensor dx = Tensor::like(x);
    if (global) {
      b.add(assign(dx, dy * formula::rsqrt(variance.along(1, rank) + epsilon)));
    } else {
      const Tensor dscale = per_channel(), dshift = per_channel();
      b.add(BatchNormSums{.x = x,
                          .dy = dy,
                          .mean = mean,
                          .variance = variance,
                          .dscale = dscale,
                          .dshift = dshift,
                          .epsilon = epsilon});
      b.add(BatchNormBackward{.x = x,
                              .dy = dy,
                              .mean = mean,
                              .variance = variance,
                              .dscale = dscale,
                              .dshift = dshift,
                              .dx = dx,
                              .epsilon = epsilon});
    }
    b.set_bottom(0, b.reshape(dx, sizes));
  });
}

// The mean of the squares around each pixel is an average pooling.
void lrn_within_channel(Forward& f, const Tensor& x, const LrnSettings& s) {
  const PoolGeometry square{
      .mode = PoolMode::average, .window = {s.size, s.size}, .pad = {s.size / 2, s.size / 2}};
  const Tensor energy = Tensor::like(x, DataType::f32);
  f.add(PoolForward{.x = f.compute(energy, x * x), .y = energy, .geometry = square});
  const Expression base = 1 + s.alpha * energy, gain = formula::pow(base, -s.beta);
  f.set_top(0, f.compute(x, x * gain));
  f.on_backward([=](Backward& b) {
    const Tensor dy = b.top(0), spread = Tensor::like(energy);
    b.add(PoolBackward{
        .dy = b.compute(energy, dy * x * gain / base), .dx = spread, .geometry = square});
    b.set_bottom(0, dy * gain - 2 * s.alpha * s.beta * x * spread);
  });
}

void lrn(Forward& f) {
  const proto::LRNParameter& config = f.config().lrn_param();
  require(f.bottom(0).rank() == 4, "its bottom is {}; it needs 4 axes",
          to_string(f.bottom(0).sizes));
  require(config.local_size() % 2 == 1, "local_size is {}; it must be odd", config.local_size());
  const LrnSettings settings{config.local_size(), config.alpha(), config.beta(), config.k()};
  const Tensor x = f.channels_last(f.bottom(0), f.bottom(0).type);
  if (config.norm_region() == proto::LRNParameter::WITHIN_CHANNEL) {
    return lrn_within_channel(f, x, settings);
  }
  const Tensor y = Tensor::like(x);
  f.add(LrnForward{.x = x, .y = y, .settings = settings});
  f.set_top(0, y);
  f.on_backward([=](Backward& b) {
    const Tensor dx = Tensor::like(x);
    b.add(LrnBackward{.x = x, .dy = b.top(0), .dx = dx, .settings = settings});
    b.set_bottom(0, dx);
  });
}

void mvn(Forward& f) {
  const proto::MVNParameter& settings = f.config().mvn_param();
  const Tensor x = f.bottom(0);
  Dims groups = x.sizes;
  for (int axis = settings.across_channels() ? 1 : 2; axis < x.rank(); ++axis) groups[axis] = 1;
  const auto mean = [groups, share = static_cast<float>(product(groups)) / x.count()](
                        LayerCalls& calls, const Expression& of) {
    return calls.sum(groups, of, share);
  };

  const Expression centred = x - mean(f, x);
  if (!settings.normalize_variance()) {
    f.set_top(0, f.compute(x, centred));
    f.on_backward([=](Backward& b) { b.set_bottom(0, b.top(0) - mean(b, b.top(0))); });
    return;
  }
  const Expression deviation = formula::sqrt(mean(f, centred * centred)) + settings.eps();
  const Tensor y = f.compute(x, centred / deviation);
  f.set_top(0, y);
  f.on_backward([=](Backward& b) {
    const Tensor dy = b.top(0), shift = mean(b, dy), slope = mean(b, dy * y);
    b.set_bottom(0, (dy - shift - y * slope) / deviation);
  });
}

const LayerType kBatchNorm("BatchNorm", batch_norm);
const LayerType kLRN("LRN", lrn);
const LayerType kMVN("MVN", mvn);

}  // namespace
}  // namespace cortado::framework
