// Output sizes, and the normal form of a problem's geometry.
#include "ops/conv/shape.hpp"

#include "cortado/require.hpp"

namespace cortado {
namespace {

// Keeps every product of a size and a setting within 64 bits.
constexpr int64_t kLargestSetting = int64_t{1} << 30;

struct AxisSettings {
  int64_t stride;
  int64_t dilation;
  int64_t pad;
  int64_t pad_after;

  // How many input pixels lie from a filter's first tap to its last.
  int64_t span(int64_t filter) const { return (filter - 1) * dilation + 1; }
};

AxisSettings axis_settings(const ConvGeometry& geometry, size_t axis) {
  const auto at = [&](const Dims& values, int64_t fallback) {
    return values.empty() ? fallback : values[axis];
  };
  const int64_t pad = at(geometry.pad, 0);
  return {at(geometry.stride, 1), at(geometry.dilation, 1), pad, at(geometry.pad_after, pad)};
}

void check_setting(const char* name, const Dims& values, size_t axes, int64_t least) {
  require(values.empty() || values.size() == axes,
          "{} has {} values for {} spatial axes; give one for each axis, or none", name,
          values.size(), axes);
  for (const int64_t value : values) {
    require(value >= least && value <= kLargestSetting, "{} is {}; it must be from {} to {}", name,
            value, least, kLargestSetting);
  }
}

// Checks all that does not depend on the image's sizes, and returns the number of spatial axes.
size_t check_geometry(const Dims& image, const Dims& w, const ConvGeometry& geometry) {
  require(image.size() >= 3 && image.size() <= 2 + kConvAxes,
          "the image is {}; it needs a batch axis, a channel axis and one to three spatial axes",
          to_string(image));
  const size_t axes = image.size() - 2;
  const size_t filter_rank = 2 + (geometry.unshared ? 2 * axes : axes);
  require(w.size() == filter_rank, "the filter is {}; for an image of {} it needs {} axes",
          to_string(w), to_string(image), filter_rank);
  check_setting("stride", geometry.stride, axes, 1);
  check_setting("dilation", geometry.dilation, axes, 1);
  check_setting("pad", geometry.pad, axes, 0);
  check_setting("pad_after", geometry.pad_after, axes, 0);
  check_setting("groups", {geometry.groups}, 1, 1);
  check_setting("the filter's size", Dims(w.begin() + 2, w.begin() + 2 + axes), axes, 1);
  require(w[0] % geometry.groups == 0,
          "{} filters do not divide into {} groups; change the groups or the number of filters",
          w[0], geometry.groups);
  return axes;
}

ConvShape make_shape(const Dims& x, const Dims& w, const Dims& y, const ConvGeometry& geometry) {
  ConvShape shape;
  shape.n = x[0];
  shape.c = x[1];
  shape.k = y[1];
  shape.groups = geometry.groups;
  shape.axes = static_cast<int>(x.size()) - 2;
  shape.flip = geometry.flip;
  shape.unshared = geometry.unshared;
  for (int axis = 0; axis < shape.axes; ++axis) {
    const int to = kConvAxes - shape.axes + axis;
    const AxisSettings settings = axis_settings(geometry, axis);
    shape.input[to] = x[2 + axis];
    shape.filter[to] = w[2 + axis];
    shape.output[to] = y[2 + axis];
    shape.stride[to] = settings.stride;
    shape.dilation[to] = settings.dilation;
    shape.pad[to] = settings.pad;
    shape.pad_after[to] = settings.pad_after;
  }
  return shape;
}

}  // namespace

Dims conv_output_sizes(const Dims& x, const Dims& w, const ConvGeometry& geometry) {
  const size_t axes = check_geometry(x, w, geometry);
  require(x[1] % geometry.groups == 0,
          "{} input channels do not divide into {} groups; change the groups or the input", x[1],
          geometry.groups);
  require(x[1] / geometry.groups == w[1],
          "the filter {} reads {} channels, but the input {} has {} in each of {} groups",
          to_string(w), w[1], to_string(x), x[1] / geometry.groups, geometry.groups);
  Dims y = {x[0], w[0]};
  for (size_t axis = 0; axis < axes; ++axis) {
    const AxisSettings settings = axis_settings(geometry, axis);
    const int64_t padded = x[2 + axis] + settings.pad + settings.pad_after;
    const int64_t span = settings.span(w[2 + axis]);
    require(span <= padded,
            "the filter spans {} pixels on spatial axis {} and does not fit the padded input's {}; "
            "use a smaller filter or dilation, or more padding",
            span, axis, padded);
    y.push_back((padded - span) / settings.stride + 1);
  }
  return y;
}

Dims conv_input_sizes(const Dims& y, const Dims& w, const ConvGeometry& geometry) {
  const size_t axes = check_geometry(y, w, geometry);
  require(y[1] == w[0], "the filter {} is for {} channels, but the image {} has {}", to_string(w),
          w[0], to_string(y), y[1]);
  Dims x = {y[0], product({w[1], geometry.groups})};
  for (size_t axis = 0; axis < axes; ++axis) {
    const AxisSettings settings = axis_settings(geometry, axis);
    require(y[2 + axis] >= 1, "the image {} has no pixels", to_string(y));
    const int64_t padded = product({y[2 + axis] - 1, settings.stride}) + settings.span(w[2 + axis]);
    const int64_t padding = settings.pad + settings.pad_after;
    require(padding < padded,
            "padding of {} leaves nothing of the {} pixels on spatial axis {}; use less padding",
            padding, padded, axis);
    x.push_back(padded - padding);
  }
  return x;
}

ConvShape conv_shape(const ConvForward& problem) {
  return make_shape(problem.x.sizes, problem.w.sizes, problem.y.sizes, problem.geometry);
}

ConvShape conv_shape(const ConvBackwardData& problem) {
  return make_shape(problem.dx.sizes, problem.w.sizes, problem.dy.sizes, problem.geometry);
}

ConvShape conv_shape(const ConvBackwardFilter& problem) {
  return make_shape(problem.x.sizes, problem.dw.sizes, problem.dy.sizes, problem.geometry);
}

ConvStrides conv_strides(const Tensor& tensor, const ConvShape& shape) {
  if (!tensor) return {};
  const auto stride = [&](int axis) {
    return axis < tensor.rank() && tensor.sizes[axis] != 1 ? tensor.strides[axis] : 0;
  };
  ConvStrides strides = {.outer = stride(0), .channel = stride(1)};
  for (int axis = 0; axis < shape.axes; ++axis) {
    const int to = kConvAxes - shape.axes + axis;
    strides.spatial[to] = stride(2 + axis);
    strides.position[to] = stride(2 + shape.axes + axis);
  }
  return strides;
}

}  // namespace cortado
