// Convolution and its relatives, over one to three spatial axes.
#include "cortado/conv.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

using ConvSettings = proto::ConvolutionParameter;

// A setting with a value for each spatial axis, from its repeated field or its _h and _w pair.
Dims per_axis(const char* name, const google::protobuf::RepeatedField<uint32_t>& listed,
              std::optional<Dims> pair, int axes, int64_t otherwise, int64_t least) {
  Dims values(listed.begin(), listed.end());
  if (pair) {
    require(values.empty() && axes == 2,
            "{} is given with _h and _w, which need two spatial axes and exclude the plain field",
            name);
    values = *pair;
  }
  if (values.size() <= 1) values.assign(axes, values.empty() ? otherwise : values[0]);
  require(std::ssize(values) == axes, "{} has {} values, but the bottom has {} spatial axes", name,
          values.size(), axes);
  for (const int64_t value : values) {
    require(value >= least, "{} is {}; give every axis {} or more", name, to_string(values), least);
  }
  return values;
}

// The settings, resolved against the first bottom.
struct Shape {
  explicit Shape(Forward& f) {
    const ConvSettings& s = f.config().convolution_param();
    const Tensor& x = f.bottom(0);
    const int axis = axis_of(x, s.axis());
    const int axes = x.rank() - axis - 1;
    require(axes >= 1 && axes <= 3,
            "its bottom is {}, which leaves {} spatial axes; it takes 1 to 3", to_string(x.sizes),
            axes);
    const auto pair = [](bool given, int64_t h, int64_t w) {
      return given ? std::optional(Dims{h, w}) : std::nullopt;
    };
    kernel = per_axis("kernel_size", s.kernel_size(),
                      pair(s.has_kernel_h() || s.has_kernel_w(), s.kernel_h(), s.kernel_w()), axes,
                      0, 1);
    geometry.stride = per_axis(
        "stride", s.stride(),
        pair(s.has_stride_h() || s.has_stride_w(), s.stride_h(), s.stride_w()), axes, 1, 1);
    geometry.pad = per_axis("pad", s.pad(),
                            pair(s.has_pad_h() || s.has_pad_w(), s.pad_h(), s.pad_w()), axes, 0, 0);
    if (!s.pad_after().empty())
      geometry.pad_after = per_axis("pad_after", s.pad_after(), std::nullopt, axes, 0, 0);
    output_padding = per_axis("output_padding", s.output_padding(), std::nullopt, axes, 0, 0);
    geometry.dilation = per_axis("dilation", s.dilation(), std::nullopt, axes, 1, 1);
    geometry.groups = s.group();
    batch.assign(x.sizes.begin(), x.sizes.begin() + axis);
    input.assign(x.sizes.begin() + axis, x.sizes.end());
    input.insert(input.begin(), product(batch));
  }

  Dims filters(int64_t outer, int64_t inner) const {
    Dims sizes = {outer, inner / geometry.groups};
    sizes.insert(sizes.end(), kernel.begin(), kernel.end());
    return sizes;
  }
  // Splits axis 0 of an output back into the bottom's batch axes.
  Dims unbatched(const Dims& output) const {
    Dims sizes = batch;
    sizes.insert(sizes.end(), output.begin() + 1, output.end());
    return sizes;
  }

  ConvGeometry geometry;
  Dims kernel;
  Dims output_padding;
  Dims batch;  // the axes before the channels
  Dims input;  // with those merged into one
};

enum class Variant { plain, transposed, depthwise };

// A transposed convolution is a convolution run backwards: its forward pass is the data gradient,
// and x and y trade places in the other two.
void convolution(Forward& f, Variant variant) {
  const ConvSettings& settings = f.config().convolution_param();
  const bool transposed = variant == Variant::transposed;
  Shape shape(f);
  const int64_t channels = shape.input[1];
  int64_t outputs = settings.num_output();
  if (variant == Variant::depthwise) {
    shape.geometry.groups = channels;
    if (!settings.has_num_output()) outputs = channels;
  }
  const ConvGeometry geometry = shape.geometry;
  require(outputs > 0, "give convolution_param a num_output above 0");
  require(geometry.groups > 0 && channels % geometry.groups == 0 && outputs % geometry.groups == 0,
          "{} input and {} output channels do not both divide into {} groups; change group or "
          "num_output",
          channels, outputs, geometry.groups);
  require(f.bottoms() == f.tops(), "it has {} bottoms but {} tops", f.bottoms(), f.tops());

  const Parameter weights =
      f.parameter(transposed ? shape.filters(channels, outputs) : shape.filters(outputs, channels),
                  settings.weight_filler(), ParameterKind::filter);
  const Parameter bias =
      settings.bias_term() ? f.parameter({outputs}, settings.bias_filler()) : Parameter();
  const Tensor w = f.operand(weights);
  const Dims bottom_sizes = f.bottom(0).sizes;
  Dims output = (transposed ? conv_input_sizes : conv_output_sizes)(shape.input, w.sizes, geometry);
  for (size_t i = 0; i < shape.kernel.size(); ++i) {
    require(shape.output_padding[i] < (transposed ? geometry.stride[i] : 1),
            "output_padding is {}; only Deconvolution takes it, and less than the stride",
            to_string(shape.output_padding));
    output[2 + i] += shape.output_padding[i];
  }

  std::vector<Tensor> inputs;
  for (int i = 0; i < f.bottoms(); ++i) {
    require(f.bottom(i).sizes == bottom_sizes, "its bottoms are {} and {}; they must be alike",
            to_string(bottom_sizes), to_string(f.bottom(i).sizes));
    const Tensor x = f.channels_last(f.reshape(f.bottom(i), shape.input), f.type());
    const Tensor y = Tensor::channels_last(f.type(), output);
    if (transposed) {
      f.add(ConvBackwardData{
          .dy = x, .w = w, .dx = y, .geometry = geometry, .math = f.math(), .bias = bias.value});
    } else {
      f.add(ConvForward{
          .x = x, .w = w, .y = y, .geometry = geometry, .math = f.math(), .bias = bias.value});
    }
    f.set_top(i, f.reshape(y, shape.unbatched(output)));
    inputs.push_back(x);
  }

  f.on_backward([=](Backward& b) {
    for (int i = 0; i < b.bottoms(); ++i) {
      const Tensor& x = inputs[i];
      const Tensor dy = b.channels_last(b.reshape(b.top(i), output), b.type());
      if (bias.value) b.sum_into(bias, dy, 1, dy.rank());
      if (const auto to = b.target(weights)) {
        b.add(ConvBackwardFilter{.x = transposed ? dy : x,
                                 .dy = transposed ? x : dy,
                                 .dw = to->gradient,
                                 .geometry = geometry,
                                 .math = b.math(),
                                 .beta = to->beta});
      }
      if (!b.wants(i)) continue;
      const Tensor dx = Tensor::channels_last(b.type(), x.sizes);
      if (transposed) {
        b.add(ConvForward{.x = dy, .w = w, .y = dx, .geometry = geometry, .math = b.math()});
      } else {
        b.add(ConvBackwardData{.dy = dy, .w = w, .dx = dx, .geometry = geometry, .math = b.math()});
      }
      b.set_bottom(i, b.reshape(dx, bottom_sizes));
    }
  });
}

// Copies each window into the channels: a depthwise convolution with one filter for each tap.
void im2col(Forward& f) {
  Shape shape(f);
  const int64_t channels = shape.input[1], taps = product(shape.kernel);
  shape.geometry.groups = channels;
  Array filters{shape.filters(channels * taps, channels)};
  filters.values.resize(product(filters.sizes));
  for (int64_t k = 0; k < channels * taps; ++k) filters.values[k * taps + k % taps] = 1;

  const Tensor bottom = f.bottom(0);
  const Tensor x = f.channels_last(f.reshape(bottom, shape.input), bottom.type);
  const Tensor w = f.channels_last(f.constant(filters), x.type);
  const Tensor y =
      Tensor::channels_last(x.type, conv_output_sizes(x.sizes, w.sizes, shape.geometry));
  f.add(ConvForward{.x = x, .w = w, .y = y, .geometry = shape.geometry});
  f.set_top(0, f.reshape(y, shape.unbatched(y.sizes)));
  f.on_backward([=](Backward& b) {
    const Tensor dx = Tensor::like(x);
    b.add(ConvBackwardData{
        .dy = b.reshape(b.top(0), y.sizes), .w = w, .dx = dx, .geometry = shape.geometry});
    b.set_bottom(0, b.reshape(dx, bottom.sizes));
  });
}

constexpr LayerTraits kPairs = {.bottoms = {1, Count::kMany}, .tops = {1, Count::kMany}};
const LayerType kConvolution(
    "Convolution", [](Forward& f) { convolution(f, Variant::plain); }, kPairs);
const LayerType kDeconvolution(
    "Deconvolution", [](Forward& f) { convolution(f, Variant::transposed); }, kPairs);
const LayerType kDepthwise(
    "ConvolutionDepthwise", [](Forward& f) { convolution(f, Variant::depthwise); }, kPairs);
const LayerType kIm2col("Im2col", im2col);

}  // namespace
}  // namespace cortado::framework
