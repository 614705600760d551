// Convolution, pooling and resizing.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "framework/onnx/import/builder.hpp"

namespace cortado::framework::onnx {
namespace {

bool is_uniform(const Dims& values) {
  return std::ranges::count(values, values[0]) == std::ssize(values);
}

// A repeated field, as briefly as it can be given.
std::string field_text(const std::string& name, const Dims& values, int64_t otherwise) {
  if (!is_uniform(values)) return fmt::format(" {}: {}", name, list_text(values));
  return values[0] == otherwise ? "" : fmt::format(" {}: {}", name, values[0]);
}

struct Window {
  Window(const Call& c, Dims given_kernel) : kernel(std::move(given_kernel)) {
    const int axes = c[0].rank() - 2;
    require(axes >= 1 && axes <= 3 && std::ssize(kernel) == axes,
            "its input is {} and its kernel {}; it takes 1 to 3 spatial axes",
            list_text(c[0].sizes), list_text(kernel));
    input.assign(c[0].sizes.begin() + 2, c[0].sizes.end());
    stride = listed(c, "strides", axes, 1);
    dilation = listed(c, "dilations", axes, 1);
    const Dims pads = listed(c, "pads", 2 * axes, 0);
    before.assign(pads.begin(), pads.begin() + axes);
    after.assign(pads.begin() + axes, pads.end());
    mode = c.text("auto_pad", "NOTSET");
    require(is_same() || mode == "NOTSET" || mode == "VALID", "its auto_pad is \"{}\"", mode);
    require(std::ranges::min(kernel) > 0, "its kernel is {}", list_text(kernel));
  }

  static Dims listed(const Call& c, const std::string& name, int count, int64_t least) {
    Dims values = c.list(name).value_or(Dims(count, least));
    require(std::ssize(values) == count && std::ranges::min(values) >= least,
            "its {} are {}; it needs {}, from {} up", name, list_text(values), count, least);
    return values;
  }

  bool is_same() const { return mode == "SAME_UPPER" || mode == "SAME_LOWER"; }
  int64_t span(size_t i) const { return (kernel[i] - 1) * dilation[i] + 1; }
  void share_padding(size_t i, int64_t total) {
    before[i] = mode == "SAME_UPPER" ? total >> 1 : total - (total >> 1);
    after[i] = total - before[i];
  }
  void pad_as_asked() {
    for (size_t i = 0; i < input.size() && is_same(); ++i) {
      const int64_t last = (input[i] - 1) / stride[i] * stride[i];
      share_padding(i, std::max<int64_t>(last + span(i) - input[i], 0));
    }
  }

  Dims kernel, input, stride, dilation, before, after;
  std::string mode;
};

// A transposed convolution's padding cuts its result. Less than none lengthens it.
Dims settle_output(const Call& c, Window& w) {
  const int axes = static_cast<int>(w.input.size());
  Dims extra = Window::listed(c, "output_padding", axes, 0);
  const std::optional<Dims> wanted = c.list("output_shape");
  require(!wanted || std::ssize(*wanted) == axes, "its output_shape needs {} sizes", axes);
  for (int i = 0; i < axes; ++i) {
    const int64_t whole = w.stride[i] * (w.input[i] - 1) + extra[i] + w.span(i);
    if (wanted || w.is_same()) {
      const int64_t total = whole - (wanted ? (*wanted)[i] : w.input[i] * w.stride[i]);
      w.share_padding(i, std::max<int64_t>(total, 0));
      extra[i] -= std::min<int64_t>(total, 0);
    }
    const int64_t shared = extra[i] < w.stride[i] ? 0 : std::min(extra[i], w.after[i]);
    extra[i] -= shared;
    w.after[i] -= shared;
  }
  return extra;
}

Values convolution_op(Builder& b, const Call& c, bool transposed) {
  const Value& filters = c.known(1);
  require(filters.rank() >= 3, "its filters are {}", list_text(filters.sizes));
  Window w(c, {filters.sizes.begin() + 2, filters.sizes.end()});
  const int64_t groups = c.integer("group", 1);
  const int64_t outputs = transposed ? filters.sizes[1] * groups : filters.sizes[0];
  require(c[0].sizes[1] == (transposed ? filters.sizes[0] : filters.sizes[1] * groups),
          "its filters {} do not fit {}", list_text(filters.sizes), list_text(c[0].sizes));
  std::string settings = fmt::format("num_output: {}", outputs);
  if (transposed) settings += field_text("output_padding", settle_output(c, w), 0);
  if (!transposed) w.pad_as_asked();
  settings += field_text("kernel_size", w.kernel, 0) + field_text("stride", w.stride, 1) +
              field_text("pad", w.before, 0) + field_text("dilation", w.dilation, 1) +
              field_text("group", {groups}, 1);
  if (w.after != w.before) settings += field_text("pad_after", w.after, -1);
  Values parameters = {filters};
  // For a convolution that has no bias, PyTorch computes one of zeros.
  const auto is_zero = [](float value) { return value == 0; };
  const bool biased = c.has(2) && (!c.known(2).constant->source.empty() ||
                                   !std::ranges::all_of(c.real(2).constant->floats, is_zero));
  if (biased) parameters.push_back(b.reshape(c[2], {outputs}));
  if (!biased) settings += " bias_term: false";
  return {b.layer(transposed ? "Deconvolution" : "Convolution", {c.real(0)}, settings, parameters)};
}

Values pool_op(Builder& b, const Call& c, bool average) {
  Window w(c, c.list("kernel_shape").value_or(Dims()));
  require(std::ranges::max(w.dilation) == 1, "it has dilations");
  w.pad_as_asked();
  const bool round_up = c.integer("ceil_mode", 0) != 0;
  std::string settings =
      fmt::format("pool: {} round_mode: {}", average ? "AVE" : "MAX", round_up ? "CEIL" : "FLOOR");
  const auto add = [&](const char* one, const char* each, const Dims& values, int64_t otherwise) {
    settings += field_text(is_uniform(values) ? one : each, values, otherwise);
  };
  add("kernel_size", "window", w.kernel, 0);
  add("stride", "step", w.stride, 1);
  add("pad", "pad_before", w.before, 0);
  if (w.after != w.before) settings += " pad_after: " + list_text(w.after);
  const bool padded = std::ranges::max(w.before) + std::ranges::max(w.after) > 0;
  if (average && padded && c.integer("count_include_pad", 0) == 0)
    settings += " count_padding: false";
  Value top = b.layer("Pooling", {c.real(0)}, settings);
  // Without padding, Caffe keeps a last window that starts past the input.
  for (int i = 0; i < std::ssize(w.input) && round_up; ++i) {
    if ((top.sizes[2 + i] - 1) * w.stride[i] >= w.input[i] + w.before[i])
      top = b.take(top, 2 + i, 0, top.sizes[2 + i] - 1);
  }
  return {top};
}

Translate global_pool(const std::string& method) {
  return [=](Builder& b, const Call& c) {
    return Values{b.layer("Pooling", {c.real(0)}, "global_pooling: true pool: " + method)};
  };
}

// One axis of a Resize.
struct Stretch {
  int64_t from = 0, to = 0;
  double scale = 1;

  // Where place i of the result lies in the input.
  double source(const std::string& rule, int64_t place) const {
    const auto i = static_cast<double>(place), size = static_cast<double>(from);
    const double length = scale * size, centred = (i + 0.5) / scale - 0.5;
    if (rule == "asymmetric") return i / scale;
    if (rule == "align_corners") return to == 1 ? 0 : i * (size - 1) / static_cast<double>(to - 1);
    if (rule == "pytorch_half_pixel") return to == 1 ? 0 : centred;
    if (rule == "half_pixel_symmetric")
      return size / 2 * (1 - static_cast<double>(to) / length) + centred;
    require(rule == "half_pixel", "its coordinates are \"{}\"", rule);
    return centred;
  }
  bool is_exact() const {
    return std::abs(scale * static_cast<double>(from) - static_cast<double>(to)) < 1e-9;
  }
};

std::vector<Stretch> stretches_of(const Call& c) {
  const Value& x = c[0];
  require(c.opset >= 11, "it is from before opset 11");
  require(c.text("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio");
  Dims all(x.rank());
  std::iota(all.begin(), all.end(), 0);
  const Dims axes = c.list("axes").value_or(all);
  const bool sized = c.has(3) && product(c[3].sizes) > 0;
  const Constant& given = *c.known(sized ? 3 : 2).constant;
  require(given.count() == std::ssize(axes), "it needs a scale or a size for each axis");
  std::vector<Stretch> stretches;
  for (const int64_t size : x.sizes) stretches.push_back({size, size});
  for (int i = 0; i < std::ssize(axes); ++i) {
    Stretch& s = stretches[x.axis(axes[i])];
    const auto from = static_cast<double>(s.from);
    const double to = sized ? given.at(i) : std::floor(from * given.at(i));
    require(from >= 1 && to >= 1 && to <= 1 << 24, "a size of {} would become {}", from, to);
    s.to = static_cast<int64_t>(to);
    s.scale = sized ? to / from : given.at(i);
  }
  return stretches;
}

Dims nearest_indices(const Call& c, const std::string& rule, const Stretch& s) {
  constexpr double kTie = 1e-9;  // places that differ from a tie by rounding alone count as one
  const std::string rounding = c.text("nearest_mode", "round_prefer_floor");
  Dims indices(s.to);
  for (int64_t i = 0; i < s.to; ++i) {
    const double at = s.source(rule, i);
    const double index = rounding == "floor"               ? std::floor(at + kTie)
                         : rounding == "ceil"              ? std::ceil(at - kTie)
                         : rounding == "round_prefer_ceil" ? std::floor(at + 0.5 + kTie)
                                                           : std::ceil(at - 0.5 - kTie);
    indices[i] = std::clamp<int64_t>(std::llround(index), 0, s.from - 1);
  }
  return indices;
}

// Interpolation along one axis is a product with this matrix, of `from` x `to`.
Value interpolation_matrix(Builder& b, const Call& c, const std::string& rule, const Stretch& s) {
  const bool cubic = c.text("mode", "") == "cubic", inside = c.integer("exclude_outside", 0) != 0;
  const double a = c.number("cubic_coeff_a", -0.75);
  const double squeeze = c.integer("antialias", 0) != 0 ? std::min(s.scale, 1.0) : 1;
  const auto weight = [&](double d) {
    if (!cubic) return std::max(1 - d, 0.0);
    return d <= 1  ? ((a + 2) * d - (a + 3)) * d * d + 1
           : d < 2 ? a * (((d - 5) * d + 8) * d - 4)
                   : 0;
  };
  Constant matrix = *b.filled({s.from, s.to}, 0).constant;
  const int64_t reach = std::llround(std::ceil(2 / squeeze)) + 1;
  for (int64_t i = 0; i < s.to; ++i) {
    const double at = s.source(rule, i);
    double total = 0;
    for (int64_t j = std::llround(at) - reach; j <= std::llround(at) + reach; ++j) {
      const int64_t read = std::clamp<int64_t>(j, 0, s.from - 1);
      const double share =
          inside && read != j ? 0 : weight(std::abs(static_cast<double>(j) - at) * squeeze);
      matrix.floats[read * s.to + i] += static_cast<float>(share);
      total += share;
    }
    for (int64_t j = 0; j < s.from; ++j) matrix.floats[j * s.to + i] /= static_cast<float>(total);
  }
  return b.constant(std::move(matrix));
}

// The Resize layer's settings, if it computes just this.
std::optional<std::string> resize_settings(const Call& c, const std::string& mode,
                                           const std::string& rule, const std::vector<Stretch>& s) {
  if (s.size() != 4 || s[0].scale != 1 || s[1].scale != 1 || !s[2].is_exact() || !s[3].is_exact() ||
      c.integer("antialias", 0) != 0)
    return std::nullopt;
  const bool by_factor = !c.has(3) && s[2].scale == s[3].scale;
  const std::string size = by_factor ? fmt::format("scale: {}", s[2].scale)
                                     : fmt::format("height: {} width: {}", s[2].to, s[3].to);
  if (mode == "nearest" && rule == "asymmetric" && c.text("nearest_mode", "") == "floor")
    return size + " mode: NEAREST";
  if (mode != "linear") return std::nullopt;
  if (rule == "align_corners") return size + " align_corners: true";
  if (rule == "half_pixel" || (rule == "pytorch_half_pixel" && s[2].to > 1 && s[3].to > 1))
    return size;
  return std::nullopt;
}

Values resize_op(Builder& b, const Call& c) {
  const std::string mode = c.text("mode", "nearest");
  const std::string rule = c.text("coordinate_transformation_mode", "half_pixel");
  require(mode == "nearest" || mode == "linear" || mode == "cubic", "its mode is \"{}\"", mode);
  require(rule != "tf_crop_and_resize", "its coordinates are \"{}\"", rule);
  const std::vector<Stretch> stretches = stretches_of(c);
  Value x = c.real(0);
  if (const auto settings = resize_settings(c, mode, rule, stretches))
    return {b.layer("Resize", {x}, *settings)};
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (stretches[axis].scale == 1) continue;
    if (mode == "nearest") {
      x = b.take(x, axis, nearest_indices(c, rule, stretches[axis]));
      continue;
    }
    require(x.rank() >= 2, "it interpolates a vector");
    std::vector<int> swap(x.rank());
    std::iota(swap.begin(), swap.end(), 0);
    std::swap(swap[axis], swap.back());
    const Value matrix = interpolation_matrix(b, c, rule, stretches[axis]);
    x = b.permute(b.layer("MatMul", {b.permute(x, swap), matrix}), swap);
  }
  return {x};
}

const OperatorType kWindowOperators[] = {
    {"Conv", "auto_pad,dilations,group,kernel_shape,pads,strides",
     [](Builder& b, const Call& c) { return convolution_op(b, c, /*transposed=*/false); }},
    {"ConvTranspose",
     "auto_pad,dilations,group,kernel_shape,output_padding,output_shape,pads,strides",
     [](Builder& b, const Call& c) { return convolution_op(b, c, /*transposed=*/true); }},
    {"MaxPool", "auto_pad,ceil_mode,dilations,kernel_shape,pads,storage_order,strides",
     [](Builder& b, const Call& c) { return pool_op(b, c, /*average=*/false); }},
    {"AveragePool", "auto_pad,ceil_mode,count_include_pad,dilations,kernel_shape,pads,strides",
     [](Builder& b, const Call& c) { return pool_op(b, c, /*average=*/true); }},
    {"GlobalAveragePool", "", global_pool("AVE")},
    {"GlobalMaxPool", "", global_pool("MAX")},
    {"Resize",
     "antialias,axes,coordinate_transformation_mode,cubic_coeff_a,exclude_outside,"
     "extrapolation_value,keep_aspect_ratio_policy,mode,nearest_mode",
     resize_op}};

}  // namespace
}  // namespace cortado::framework::onnx
