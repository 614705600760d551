// Resize: images at another height and width.
#include "cortado/resize.hpp"

#include <cmath>

#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

Dims resized_sizes(const Forward& f) {
  const proto::ResizeParameter& settings = f.config().resize_param();
  for (int i = 0; i < f.bottoms(); ++i) {
    require(f.bottom(i).rank() == 4, "\"{}\" is {}; it takes N x C x H x W", f.config().bottom(i),
            to_string(f.bottom(i).sizes));
  }
  const bool sized = settings.has_height() && settings.has_width();
  require((sized ? 1 : 0) + (settings.has_scale() ? 1 : 0) + f.bottoms() == 2 &&
              settings.has_height() == settings.has_width(),
          "give the size once: as resize_param's scale, as its height and width, or as a second "
          "bottom of that size");
  Dims sizes = f.bottom(0).sizes;
  for (const int axis : {2, 3}) {
    const double side = f.bottoms() == 2 ? static_cast<double>(f.bottom(1).sizes[axis])
                        : sized          ? (axis == 2 ? settings.height() : settings.width())
                                : std::floor(static_cast<double>(sizes[axis]) * settings.scale());
    require(side >= 1 && side <= 1 << 24, "a side of {} would become {}; it must be from 1 to {}",
            sizes[axis], side, 1 << 24);
    sizes[axis] = static_cast<int64_t>(side);
  }
  return sizes;
}

void resize_layer(Forward& f) {
  const proto::ResizeParameter& settings = f.config().resize_param();
  const bool nearest = settings.mode() == proto::ResizeParameter::NEAREST;
  require(!nearest || !settings.align_corners(),
          "align_corners applies to BILINEAR alone; remove it");
  const Interpolation interpolation = nearest                    ? Interpolation::nearest
                                      : settings.align_corners() ? Interpolation::corners
                                                                 : Interpolation::bilinear;
  const Dims sizes = resized_sizes(f);
  const Tensor x = f.channels_last(f.bottom(0), f.bottom(0).type);
  const Tensor y = Tensor::channels_last(x.type, sizes);
  f.add(ResizeForward{x, y, interpolation});
  f.set_top(0, y);
  f.on_backward([=](Backward& b) {
    if (!b.wants(0)) return;
    const Tensor dx = Tensor::channels_last(x.type, x.sizes);
    b.add(ResizeBackward{b.channels_last(b.top(0), x.type), dx, interpolation});
    b.set_bottom(0, dx);
  });
}

const LayerType kResize("Resize", resize_layer, {.bottoms = {1, 2}});

}  // namespace
}  // namespace cortado::framework
