// LayerNorm, RMSNorm, GroupNorm and InstanceNorm. They differ only in how they see their bottom as
// samples, channels and groups.
#include "cortado/group_norm.hpp"

#include <algorithm>
#include <numeric>

#include "framework/fillers.hpp"
#include "framework/layer.hpp"
#include "framework/layers/gradients.hpp"

namespace cortado::framework {
namespace {

// The bottom, with its axes put in `order` and reshaped to `sizes`, is the primitive's x.
struct Grouping {
  std::vector<int> order;
  Dims sizes;
  Dims parameter_sizes;
  int64_t groups = 1;
  bool centred = true;
};

std::vector<int> axes_of(const Tensor& x) {
  std::vector<int> axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

// A parameter's values or gradient as a vector.
Tensor flat(const Tensor& tensor) { return tensor ? *tensor.reshape({tensor.count()}) : tensor; }

void normalize(Forward& f, const Grouping& g) {
  const proto::NormParameter& settings = f.config().norm_param();
  require(settings.eps() >= 0, "eps is {}; it must be 0 or more", settings.eps());
  const bool shifts =
      settings.has_bias_term() ? settings.bias_term() : settings.scale_term() && g.centred;
  const Parameter scale =
      settings.scale_term() ? f.parameter(g.parameter_sizes, constant_filler(1)) : Parameter();
  const Parameter shift = shifts ? f.parameter(g.parameter_sizes, constant_filler(0)) : Parameter();

  std::vector<int> back(g.order.size());
  for (int i = 0; i < std::ssize(back); ++i) back[g.order[i]] = i;
  const auto arrange = [g](LayerCalls& calls, const Tensor& blob) {
    return calls.reshape(blob.permute(g.order), g.sizes);
  };
  const auto restore = [back, sizes = f.bottom(0).permute(g.order).sizes](LayerCalls& calls,
                                                                          const Tensor& result) {
    return calls.reshape(result, sizes).permute(back);
  };

  const Tensor x = arrange(f, f.bottom(0));
  const auto per_group = [&] { return Tensor::packed(DataType::f32, {g.sizes[0], g.groups}); };
  const GroupNormForward norm{.x = x,
                              .y = Tensor::like(x),
                              .groups = g.groups,
                              .centred = g.centred,
                              .epsilon = settings.eps(),
                              .scale = flat(scale.value),
                              .shift = flat(shift.value),
                              .mean = g.centred ? per_group() : Tensor{},
                              .inverse_deviation = per_group()};
  f.add(norm);
  f.set_top(0, restore(f, norm.y));

  f.on_backward([=](Backward& b) {
    Gradients gradients(b, {scale, shift});
    const Tensor dx = Tensor::like(x);
    b.add(GroupNormBackward{.x = x,
                            .dy = arrange(b, b.top(0)),
                            .dx = dx,
                            .mean = norm.mean,
                            .inverse_deviation = norm.inverse_deviation,
                            .scale = norm.scale,
                            .dscale = flat(gradients.tensors[0]),
                            .dshift = flat(gradients.tensors[1]),
                            .beta = gradients.beta});
    gradients.finish(b);
    b.set_bottom(0, restore(b, dx));
  });
}

// The normalised axes go last. For the channels of a channels-last image that takes no copy.
void normalize_axes(Forward& f, bool centred) {
  const proto::NormParameter& settings = f.config().norm_param();
  const Tensor& x = f.bottom(0);
  require(!settings.has_group(), "only GroupNorm takes a group; remove it");
  const int first = axis_of(x, settings.axis());
  const int64_t last = settings.num_axes() == -1 ? x.rank() : first + int64_t{settings.num_axes()};
  require(last > first && last <= x.rank(), "axis {} and num_axes {} do not fit {}",
          settings.axis(), settings.num_axes(), to_string(x.sizes));
  const int end = static_cast<int>(last);
  std::vector<int> order = axes_of(x);
  std::rotate(order.begin() + first, order.begin() + end, order.end());
  const int64_t length = count_of(x, first, end);
  normalize(f, {.order = order,
                .sizes = {x.count() / length, length},
                .parameter_sizes = {x.sizes.begin() + first, x.sizes.begin() + end},
                .centred = centred});
}

void normalize_channels(Forward& f, bool each_alone) {
  const proto::NormParameter& settings = f.config().norm_param();
  const Tensor& x = f.bottom(0);
  require(x.rank() >= 2, "its bottom is {}; it needs samples and channels", to_string(x.sizes));
  require(!settings.has_axis() && !settings.has_num_axes(),
          "only LayerNorm and RMSNorm take axis and num_axes; remove them");
  require(!each_alone || !settings.has_group(), "only GroupNorm takes a group; remove it");
  const int64_t channels = x.sizes[1], groups = each_alone ? channels : settings.group();
  require(groups > 0 && channels % groups == 0,
          "{} channels do not divide into {} groups; change norm_param's group", channels, groups);
  normalize(f, {axes_of(x), x.sizes, {channels}, groups});
}

const LayerType kLayerNorm("LayerNorm", [](Forward& f) { normalize_axes(f, true); });
const LayerType kRMSNorm("RMSNorm", [](Forward& f) { normalize_axes(f, false); });
const LayerType kGroupNorm("GroupNorm", [](Forward& f) { normalize_channels(f, false); });
const LayerType kInstanceNorm("InstanceNorm", [](Forward& f) { normalize_channels(f, true); });

}  // namespace
}  // namespace cortado::framework
