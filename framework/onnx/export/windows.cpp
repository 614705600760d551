// Convolution, pooling, LRN and Resize.
#include <algorithm>

#include "cortado/pool.hpp"
#include "framework/onnx/export/writer.hpp"

namespace cortado::framework::onnx {
namespace {

Dims joined(Dims a, const Dims& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// The layer has checked its settings: at most one way of giving each is used.
template <class List>
Dims each_axis(const List& listed, size_t axes, Dims otherwise) {
  if (!listed.empty()) otherwise.assign(listed.begin(), listed.end());
  otherwise.resize(axes, otherwise[0]);
  return otherwise;
}

// Axes before the channels count as one batch.
Names convolved(GraphWriter& g, const ExportedLayer& l, const Array& filters, const Array* bias) {
  const proto::ConvolutionParameter& s = l.config.convolution_param();
  const int axis = l.in[0].axis(s.axis());
  const bool transposed = l.config.type() == "Deconvolution";
  const size_t axes = filters.sizes.size() - 2;
  const Dims pad = each_axis(s.pad(), axes, {s.pad_h(), s.pad_w()});
  Attributes attributes = {
      {"kernel_shape", Dims(filters.sizes.begin() + 2, filters.sizes.end())},
      {"strides",
       each_axis(s.stride(), axes, s.has_stride_h() ? Dims{s.stride_h(), s.stride_w()} : Dims{1})},
      {"pads", joined(pad, each_axis(s.pad_after(), axes, pad))},
      {"dilations", each_axis(s.dilation(), axes, {1})},
      {"group", (transposed ? l.out : l.in)[0].sizes[axis] / filters.sizes[1]}};
  if (transposed) attributes["output_padding"] = each_axis(s.output_padding(), axes, {0});
  Names inputs = {"", l.parameters.empty() ? g.constant(filters) : g.weights("weight", filters)},
        tops;
  if (bias != nullptr) inputs.push_back(g.weights("bias", *bias));
  Dims images = {-1};
  for (int i = axis; axis != 1 && i < l.in[0].rank(); ++i) images.push_back(l.fixed_size(i));
  for (const std::string& bottom : l.bottoms) {
    inputs[0] = axis == 1 ? bottom : g.reshape(bottom, images);
    const std::string y = g.node(transposed ? "ConvTranspose" : "Conv", inputs, attributes);
    tops.push_back(axis == 1 ? y : l.shaped(g, y));
  }
  return tops;
}

Names export_convolution(GraphWriter& g, const ExportedLayer& l) {
  return convolved(g, l, l.parameters[0], l.parameters.size() > 1 ? &l.parameters[1] : nullptr);
}

// Each filter picks one tap of one channel.
Names export_im2col(GraphWriter& g, const ExportedLayer& l) {
  const proto::ConvolutionParameter& s = l.config.convolution_param();
  const int axis = l.in[0].axis(s.axis());
  const Dims kernel =
      each_axis(s.kernel_size(), l.in[0].rank() - axis - 1, {s.kernel_h(), s.kernel_w()});
  const int64_t count = l.out[0].sizes[axis], taps = product(kernel);
  Array filters{joined({count, 1}, kernel), std::vector<float>(count * taps)};
  for (int64_t k = 0; k < count; ++k) filters.values[k * taps + k % taps] = 1;
  return convolved(g, l, filters, nullptr);
}

// Caffe counts padding in an average, but not what a window overhangs beyond it. This turns a
// division by the whole window into that.
Array overhang_factors(const PoolGeometry& p, const Dims& input, const Dims& output) {
  Array factors{output, std::vector<float>(product(output), 1)};
  for (int64_t i = 0; i < product(output); ++i) {
    int64_t rest = i;
    for (size_t axis = output.size(); axis-- > 0; rest /= output[axis]) {
      const int64_t left =
          p.pad[axis] + input[axis] + p.pad_after[axis] - rest % output[axis] * p.stride[axis];
      factors.values[i] *= static_cast<float>(p.window[axis]) / std::min(p.window[axis], left);
    }
  }
  return factors;
}

// Runtimes disagree on ONNX's ceil_mode, so rounding up is written as more padding at the end.
std::string pooled(GraphWriter& g, const std::string& x, const PoolGeometry& p, const Dims& input,
                   const Dims& output) {
  Dims after = p.pad_after, inside = output, empty(output.size());
  for (size_t i = 0; i < input.size(); ++i) {
    inside[i] = std::min(output[i], (p.pad[i] + input[i] - 1) / p.stride[i] + 1);
    empty[i] = output[i] - inside[i];
    const int64_t needed = (inside[i] - 1) * p.stride[i] + p.window[i] - p.pad[i] - input[i];
    after[i] = std::clamp(after[i], needed, std::min(needed + p.stride[i], p.window[i]) - 1);
    after[i] = std::max<int64_t>(after[i], 0);
  }
  Attributes attributes = {
      {"kernel_shape", p.window}, {"strides", p.stride}, {"pads", joined(p.pad, after)}};
  const bool counts =
      p.mode == PoolMode::average && std::ranges::max(joined(p.pad, p.pad_after)) > 0;
  if (counts) attributes["count_include_pad"] = int64_t{1};
  std::string y = g.node(p.mode == PoolMode::max ? "MaxPool" : "AveragePool", {x}, attributes);
  if (const Array factors = overhang_factors(p, input, inside);
      counts && std::ranges::max(factors.values) > 1)
    y = g.node("Mul", {y, g.constant(factors)});
  // A window that holds nothing gives 0.
  if (inside != output) y = g.node("Pad", {y, g.integers(joined(Dims(input.size() + 4), empty))});
  return y;
}

Dims spatial(const BlobSizes& blob) { return {blob.sizes.begin() + 2, blob.sizes.end()}; }

Names export_pooling(GraphWriter& g, const ExportedLayer& l) {
  const proto::PoolingParameter& s = l.config.pooling_param();
  const bool largest = s.pool() == proto::PoolingParameter::MAX;
  if (s.global_pooling() && l.out.size() == 1)
    return {g.node(largest ? "GlobalMaxPool" : "GlobalAveragePool", {l.x()})};
  const size_t axes = l.in[0].rank() - 2;
  PoolGeometry p{
      .mode = largest             ? PoolMode::max
              : s.count_padding() ? PoolMode::average
                                  : PoolMode::average_inside,
      .window =
          each_axis(s.window(), axes,
                    s.has_kernel_h() ? Dims{s.kernel_h(), s.kernel_w()} : Dims{s.kernel_size()}),
      .stride = each_axis(s.step(), axes,
                          s.has_stride_h() ? Dims{s.stride_h(), s.stride_w()} : Dims{s.stride()}),
      .pad = each_axis(s.pad_before(), axes,
                       s.has_pad_h() ? Dims{s.pad_h(), s.pad_w()} : Dims{s.pad()})};
  p.pad_after = each_axis(s.pad_after(), axes, p.pad);
  if (s.global_pooling()) p.window = spatial(l.in[0]);
  const std::string y = pooled(g, l.x(), p, spatial(l.in[0]), spatial(l.out[0]));
  if (l.out.size() == 1) return {y};
  require(g.graph.node().rbegin()->op_type() == "MaxPool",
          "it has a second top, and a window outside its input");
  // ONNX counts through the whole batch, and Caffe through one plane.
  const std::string places = g.next_output();
  return {y, g.to_float(g.node("Mod", {places, g.integers({product(spatial(l.in[0]))})}))};
}

Names export_pyramid(GraphWriter& g, const ExportedLayer& l) {
  const proto::SPPParameter& s = l.config.spp_param();
  Names levels;
  for (int64_t bins = 1; levels.size() < s.pyramid_height(); bins *= 2) {
    PoolGeometry p{.mode =
                       s.pool() == proto::SPPParameter::MAX ? PoolMode::max : PoolMode::average};
    for (const int64_t size : spatial(l.in[0])) {
      p.window.push_back((size + bins - 1) / bins);
      p.pad.push_back((p.window.back() * bins - size + 1) / 2);
    }
    p.stride = p.window;
    p.pad_after = p.pad;
    const Dims output = spatial({pool_output_sizes(l.in[0].sizes, p, /*round_up=*/true)});
    const std::string level = pooled(g, l.x(), p, spatial(l.in[0]), output);
    if (s.pyramid_height() == 1) return {level};
    levels.push_back(g.node("Flatten", {level}));
  }
  return {g.node("Concat", levels, {{"axis", int64_t{1}}})};
}

Names export_lrn(GraphWriter& g, const ExportedLayer& l) {
  const proto::LRNParameter& s = l.config.lrn_param();
  const int64_t size = s.local_size();
  if (s.norm_region() == proto::LRNParameter::ACROSS_CHANNELS) {
    return {g.node("LRN", {l.x()},
                   {{"size", size}, {"alpha", s.alpha()}, {"beta", s.beta()}, {"bias", s.k()}})};
  }
  const Dims pad(2, size / 2);
  const std::string energy =
      pooled(g, g.node("Mul", {l.x(), l.x()}), {PoolMode::average, {size, size}, {1, 1}, pad, pad},
             spatial(l.in[0]), spatial(l.in[0]));
  return {g.formula(fmt::format("x0 * (1 + {} * x1) ^ {}", s.alpha(), -s.beta()), {l.x(), energy})};
}

Names export_resize(GraphWriter& g, const ExportedLayer& l) {
  const proto::ResizeParameter& s = l.config.resize_param();
  const Dims from = spatial(l.in[0]), to = spatial(l.out[0]);
  const bool nearest = s.mode() == proto::ResizeParameter::NEAREST;
  // Runtimes round in floats, so unless that is exact, the pixels are named one by one.
  if (nearest && (to[0] % from[0] != 0 || to[1] % from[1] != 0)) {
    std::string y = l.x();
    for (const int64_t i : {0, 1}) {
      Dims indices(to[i]);
      for (int64_t p = 0; p < to[i]; ++p) indices[p] = p * from[i] / to[i];
      y = g.node("Gather", {y, g.integers(indices)}, {{"axis", 2 + i}});
    }
    return {y};
  }
  const std::string sizes =
      g.node("Concat", {g.node("Shape", {l.x()}, {{"end", int64_t{2}}}), g.integers(to)},
             {{"axis", int64_t{0}}});
  const std::string rule = nearest             ? "asymmetric"
                           : s.align_corners() ? "align_corners"
                                               : "half_pixel";
  return {g.node("Resize", {l.x(), "", "", sizes},
                 {{"mode", std::string(nearest ? "nearest" : "linear")},
                  {"coordinate_transformation_mode", rule},
                  {"nearest_mode", std::string("floor")}})};
}

}  // namespace

const std::map<std::string, Export>& window_exports() {
  static const std::map<std::string, Export> kExports = {
      {"Convolution", export_convolution},
      {"ConvolutionDepthwise", export_convolution},
      {"Deconvolution", export_convolution},
      {"Im2col", export_im2col},
      {"Pooling", export_pooling},
      {"SPP", export_pyramid},
      {"LRN", export_lrn},
      {"Resize", export_resize}};
  return kExports;
}

}  // namespace cortado::framework::onnx
