// PReLU: y = x where x > 0, and else x times a slope that is learnt.
#include "framework/fillers.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

void prelu(Forward& f) {
  using formula::select;
  const proto::PReLUParameter& settings = f.config().prelu_param();
  const Tensor x = f.bottom(0);
  require(x.rank() >= 2, "its bottom is {}; it needs a batch axis and channels",
          to_string(x.sizes));

  const Parameter slopes =
      f.parameter(settings.channel_shared() ? Dims{} : Dims{x.sizes[1]},
                  settings.has_filler() ? settings.filler() : constant_filler(0.25));
  const Tensor slope = slopes.value.along(1, x.rank());
  f.set_top(0, f.compute(x, select(x > 0, x, slope * x)));

  f.on_backward([=](Backward& b) {
    const Tensor dy = b.top(0);
    b.sum_into(slopes, select(x > 0, 0, dy * x), 1, x.rank());
    b.set_bottom(0, select(x > 0, dy, slope * dy));
  });
}

const LayerType kPReLU("PReLU", prelu);

}  // namespace
}  // namespace cortado::framework
