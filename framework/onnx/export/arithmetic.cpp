// Products, normalizations, activations and other arithmetic.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "framework/onnx/export/writer.hpp"

namespace cortado::framework::onnx {
namespace {

using Layer = proto::LayerParameter;

Array uniform_array(const Dims& sizes, float value) {
  return {sizes, std::vector<float>(product(sizes), value)};
}

Array swapped(const Array& matrix) {
  const int64_t rows = matrix.sizes[0], columns = matrix.sizes[1];
  Array result = {{columns, rows}, matrix.values};
  for (int64_t i = 0; i < rows * columns; ++i)
    result.values[i % columns * rows + i / columns] = matrix.values[i];
  return result;
}

// With axes of size 1 behind it, so that its own start at `axis` of `rank`.
Array aligned(Array values, int axis, int rank) {
  if (!values.sizes.empty()) values.sizes.resize(rank - axis, 1);
  return values;
}

std::string with_bias(GraphWriter& g, const ExportedLayer& l, size_t number, const std::string& y) {
  return l.parameters.size() > number ? g.node("Add", {y, g.weights("bias", l.parameters[number])})
                                      : y;
}

Names export_inner_product(GraphWriter& g, const ExportedLayer& l) {
  const proto::InnerProductParameter& s = l.config.inner_product_param();
  const int axis = l.in[0].axis(s.axis());
  Dims flat(axis);
  flat.push_back(-1);
  const std::string x = axis == l.in[0].rank() - 1 ? l.x()
                        : axis == 1                ? g.node("Flatten", {l.x()})
                                                   : g.reshape(l.x(), flat);
  if (axis != 1) {
    const std::string w =
        g.weights("weight", s.transpose() ? l.parameters[0] : swapped(l.parameters[0]));
    return {with_bias(g, l, 1, g.node("MatMul", {x, w}))};
  }
  Names inputs = {x, g.weights("weight", l.parameters[0])};
  if (s.bias_term()) inputs.push_back(g.weights("bias", l.parameters[1]));
  return {g.node("Gemm", inputs, {{"transB", int64_t{!s.transpose()}}})};
}

Names export_embed(GraphWriter& g, const ExportedLayer& l) {
  const std::string indices = g.to_integers(l.x());
  return {with_bias(g, l, 1, g.node("Gather", {g.weights("weight", l.parameters[0]), indices}))};
}

Names export_matmul(GraphWriter& g, const ExportedLayer& l) {
  const proto::MatMulParameter& s = l.config.matmul_param();
  const auto factor = [&](int i, bool flipped) {
    Dims order = axes_from(0, l.in[i].rank());
    if (flipped) std::swap(order.back(), order[order.size() - 2]);
    return g.transpose(l.bottoms[i], order);
  };
  const std::string y = g.node("MatMul", {factor(0, s.transpose_a()), factor(1, s.transpose_b())});
  return {with_bias(g, l, 0, s.scale() == 1 ? y : g.node("Mul", {y, g.number(s.scale())}))};
}

Names export_attention(GraphWriter& g, const ExportedLayer& l) {
  const proto::AttentionParameter& s = l.config.attention_param();
  const int64_t heads = s.num_heads(),
                key_heads = s.has_num_key_heads() ? s.num_key_heads() : heads;
  const bool together = l.bottoms.size() - int{s.mask()} - int{s.lengths()} == 1;
  const int64_t size = l.in[0].sizes[2] / (together ? heads + 2 * key_heads : heads);
  const auto part = [&](int i, const Dims& order) {
    const int64_t own = i == 0 ? heads : key_heads,
                  first = i == 0 ? 0 : heads + (i - 1) * key_heads;
    std::string x = together ? g.slice(l.x(), 2, first * size, (first + own) * size) : l.bottoms[i];
    x = g.reshape(x, {0, 0, own, -1});
    Dims shared = axes_from(0, static_cast<int>(heads));
    for (int64_t& head : shared) head /= heads / own;
    if (own != heads) x = g.node("Gather", {x, g.integers(shared)}, {{"axis", int64_t{2}}});
    return g.transpose(x, order);
  };
  const float scale = s.scale() != 0 ? s.scale() : static_cast<float>(1 / std::sqrt(size));
  std::string scores = g.node("MatMul", {part(0, {0, 2, 1, 3}), part(1, {0, 2, 3, 1})});
  scores = g.node("Mul", {scores, g.number(scale)});
  if (s.mask()) scores = g.node("Add", {scores, l.bottoms.back()});
  // `x` where its position along the axis is within the sample's length, and else `padding`.
  const auto within_length = [&](const std::string& x, int axis, float padding) {
    Dims sizes(4, 1);
    sizes[axis] = l.in[together ? 0 : 1].sizes[1];
    Array positions = uniform_array(sizes, 0);
    std::iota(positions.values.begin(), positions.values.end(), 0.0F);
    const std::string lengths = g.reshape(l.bottoms[together ? 1 : 3], {-1, 1, 1, 1});
    return g.node("Where",
                  {g.node("Less", {g.constant(positions), lengths}), x, g.number(padding)});
  };
  if (s.lengths()) scores = within_length(scores, 3, -INFINITY);
  if (s.causal()) {
    const int64_t queries = l.in[0].sizes[1], keys = l.in[together ? 0 : 1].sizes[1];
    Array mask = uniform_array({queries, keys}, 0);
    for (int64_t i = 0; i < queries * keys; ++i)
      mask.values[i] = i % keys > i / keys ? -INFINITY : 0;
    scores = g.node("Add", {scores, g.constant(mask)});
  }
  std::string shares = g.node("Softmax", {scores}, {{"axis", int64_t{3}}});
  // A query whose keys are all masked gives 0.
  if (s.mask() || s.lengths()) shares = g.formula("select(x == x, x, 0)", {shares});
  if (s.lengths() && together) shares = within_length(shares, 2, 0);
  const std::string y = g.node("MatMul", {shares, part(2, {0, 2, 1, 3})});
  return {g.reshape(g.transpose(y, {0, 2, 1, 3}), {0, 0, -1})};
}

Names export_batch_norm(GraphWriter& g, const ExportedLayer& l) {
  const proto::BatchNormParameter& s = l.config.batch_norm_param();
  const int rank = l.in[0].rank();
  require(rank >= 2, "its bottom has no channels");
  const bool affine = l.parameters.size() == 5;
  Array mean = l.parameters[0], variance = l.parameters[1];
  const Array scale = affine ? l.parameters[3] : uniform_array(mean.sizes, 1);
  const Array shift = affine ? l.parameters[4] : uniform_array(mean.sizes, 0);
  if (s.has_use_global_stats() && !s.use_global_stats()) {
    Dims axes = axes_from(1, rank);
    axes[0] = 0;
    const std::string centred = g.node("Sub", {l.x(), g.mean(l.x(), axes)});
    return {g.formula(fmt::format("x0 / sqrt(x1 + {}) * x2 + x3", s.eps()),
                      {centred, g.mean(g.node("Mul", {centred, centred}), axes),
                       g.constant(aligned(scale, 1, rank)), g.constant(aligned(shift, 1, rank))})};
  }
  const float weight = affine ? 1 : l.parameters[2].values[0];
  for (Array* sums : {&mean, &variance}) {
    for (float& value : sums->values) value = weight == 0 ? 0 : value / weight;
  }
  return {g.node("BatchNormalization",
                 {l.x(), g.weights("weight", scale), g.weights("bias", shift),
                  g.weights("running_mean", mean), g.weights("running_var", variance)},
                 {{"epsilon", s.eps()}, {"momentum", s.moving_average_fraction()}})};
}

// Caffe's BatchNorm and the Scale behind it are one node.
bool joins_batch_norm(GraphWriter& g, const ExportedLayer& l) {
  if (!l.sole_reader || g.graph.node().empty() || l.bottoms.size() > 1) return false;
  const onnx_schema::NodeProto& last = *g.graph.node().rbegin();
  if (last.op_type() != "BatchNormalization" || last.output(0) != l.x() ||
      l.in[0].axis(l.config.scale_param().axis()) != 1 || l.parameters[0].sizes.size() != 1)
    return false;
  const auto bytes_of = [](const Array& array) {
    return std::string(reinterpret_cast<const char*>(array.values.data()),
                       array.values.size() * sizeof(float));
  };
  const auto stored = [&](int input) -> std::string& {
    return *std::ranges::find(*g.graph.mutable_initializer(), last.input(input),
                              &onnx_schema::TensorProto::name)
                ->mutable_raw_data();
  };
  const Dims& channels = l.parameters[0].sizes;
  if (stored(1) != bytes_of(uniform_array(channels, 1)) ||
      stored(2) != bytes_of(uniform_array(channels, 0)))
    return false;
  for (int i = 0; i < std::ssize(l.parameters); ++i) stored(1 + i) = bytes_of(l.parameters[i]);
  return true;
}

// What Scale multiplies by, or Bias adds.
std::string coefficient(GraphWriter& g, const ExportedLayer& l, int axis, const std::string& role) {
  const int rank = l.in[0].rank();
  if (l.bottoms.size() == 1) return g.weights(role, aligned(l.parameters[0], axis, rank));
  const Dims added = axes_from(l.in[1].rank(), l.in[1].rank() == 0 ? 0 : rank - axis);
  return added.empty() ? l.bottoms[1] : g.node("Unsqueeze", {l.bottoms[1], g.integers(added)});
}

Names export_scale(GraphWriter& g, const ExportedLayer& l) {
  if (joins_batch_norm(g, l)) return {l.x()};
  const int axis = l.in[0].axis(l.config.scale_param().axis());
  const std::string y = g.node("Mul", {l.x(), coefficient(g, l, axis, "weight")});
  if (!l.config.scale_param().bias_term()) return {y};
  return {
      g.node("Add", {y, g.weights("bias", aligned(l.parameters.back(), axis, l.in[0].rank()))})};
}

Names export_bias(GraphWriter& g, const ExportedLayer& l) {
  return {g.node("Add",
                 {l.x(), coefficient(g, l, l.in[0].axis(l.config.bias_param().axis()), "bias")})};
}

// Without a scale and a shift, and with the bottom's sizes.
std::string normalized_groups(GraphWriter& g, const ExportedLayer& l, int64_t groups) {
  const std::string y =
      g.node("InstanceNormalization",
             {g.reshape(l.x(), {0, groups, -1}), g.constant(uniform_array({groups}, 1)),
              g.constant(uniform_array({groups}, 0))},
             {{"epsilon", l.config.norm_param().eps()}});
  return l.shaped(g, y);
}

Names export_norm(GraphWriter& g, const ExportedLayer& l) {
  const proto::NormParameter& s = l.config.norm_param();
  const std::string& type = l.config.type();
  const int rank = l.in[0].rank();
  const bool by_axes = type == "LayerNorm" || type == "RMSNorm";
  const int first = by_axes ? l.in[0].axis(s.axis()) : 1;
  const int end = !by_axes ? 2 : s.num_axes() == -1 ? rank : first + s.num_axes();
  const bool shifts = l.parameters.size() > size_t{s.scale_term()};
  if (type == "LayerNorm") {
    Dims order = axes_from(0, rank), back(rank), sizes;
    std::rotate(order.begin() + first, order.begin() + end, order.end());
    for (int i = 0; i < rank; ++i) back[order[i]] = i;
    for (int axis = first; axis < end; ++axis) sizes.push_back(l.fixed_size(axis));
    Names inputs = {g.transpose(l.x(), order), s.scale_term()
                                                   ? g.weights("weight", l.parameters[0])
                                                   : g.constant(uniform_array(sizes, 1))};
    if (shifts) inputs.push_back(g.weights("bias", l.parameters.back()));
    return {g.transpose(g.node("LayerNormalization", inputs,
                               {{"axis", int64_t{first - end}}, {"epsilon", s.eps()}}),
                        back)};
  }
  std::string y =
      by_axes ? g.formula(fmt::format("x0 / sqrt(x1 + {})", s.eps()),
                          {l.x(), g.mean(g.node("Mul", {l.x(), l.x()}), axes_from(first, end))})
              : normalized_groups(g, l, type == "GroupNorm" ? s.group() : l.in[0].sizes[1]);
  if (s.scale_term())
    y = g.node("Mul", {y, g.weights("weight", aligned(l.parameters[0], first, rank))});
  if (shifts) y = g.node("Add", {y, g.weights("bias", aligned(l.parameters.back(), first, rank))});
  return {y};
}

Names export_mvn(GraphWriter& g, const ExportedLayer& l) {
  const proto::MVNParameter& s = l.config.mvn_param();
  const Dims axes = axes_from(s.across_channels() ? 1 : 2, l.in[0].rank());
  const std::string centred = g.node("Sub", {l.x(), g.mean(l.x(), axes)});
  if (!s.normalize_variance()) return {centred};
  return {g.formula(fmt::format("x0 / (sqrt(x1) + {})", s.eps()),
                    {centred, g.mean(g.node("Mul", {centred, centred}), axes)})};
}

Names export_eltwise(GraphWriter& g, const ExportedLayer& l) {
  using Settings = proto::EltwiseParameter;
  const Settings& s = l.config.eltwise_param();
  const char* type = s.operation() == Settings::SUM    ? "Add"
                     : s.operation() == Settings::PROD ? "Mul"
                                                       : "Max";
  std::string all;
  for (int i = 0; i < std::ssize(l.bottoms); ++i) {
    const std::string term = s.coeff().empty() || s.coeff(i) == 1
                                 ? l.bottoms[i]
                                 : g.node("Mul", {l.bottoms[i], g.number(s.coeff(i))});
    all = i == 0 ? term : g.node(type, {all, term});
  }
  return {all};
}

Names export_axpy(GraphWriter& g, const ExportedLayer& l) {
  Dims dims(l.in[1].rank(), 1);
  dims[0] = 0;
  dims[1] = l.in[1].sizes[1];
  const std::string gate = l.in[0].rank() == l.in[1].rank() ? l.x() : g.reshape(l.x(), dims);
  return {g.formula("x0 * x1 + x2", {gate, l.bottoms[1], l.bottoms[2]})};
}

std::string total(GraphWriter& g, const std::string& x, const Dims& axes, bool mean, bool keep) {
  if (mean || axes.empty()) return g.mean(x, axes, keep);
  return g.node("ReduceSum", {x, g.integers(axes)}, {{"keepdims", int64_t{keep}}});
}

Names export_reduction(GraphWriter& g, const ExportedLayer& l) {
  using Settings = proto::ReductionParameter;
  const Settings& s = l.config.reduction_param();
  const char* term = s.operation() == Settings::ASUM    ? "abs(x)"
                     : s.operation() == Settings::SUMSQ ? "x * x"
                                                        : "x";
  const std::string y =
      total(g, g.formula(term, {l.x()}), axes_from(l.in[0].axis(s.axis()), l.in[0].rank()),
            s.operation() == Settings::MEAN, /*keep=*/false);
  return {s.coeff() == 1 ? y : g.node("Mul", {y, g.number(s.coeff())})};
}

Names export_reduce(GraphWriter& g, const ExportedLayer& l) {
  using Settings = proto::ReduceParameter;
  const Settings& s = l.config.reduce_param();
  std::set<int64_t> distinct;
  for (const int axis : s.axis()) distinct.insert(l.in[0].axis(axis));
  const Dims axes(distinct.begin(), distinct.end());
  if (s.operation() == Settings::MAX) return {g.node("ReduceMax", {l.x()}, {{"axes", axes}})};
  return {total(g, l.x(), axes, s.operation() == Settings::MEAN, /*keep=*/true)};
}

Names export_formula(GraphWriter& g, const ExportedLayer& l) {
  using Settings = proto::FormulaParameter;
  const Settings& s = l.config.formula_param();
  const std::string y = g.formula(s.formula(), l.bottoms);
  if (s.total() == Settings::NONE) return {y};
  return {g.node(s.total() == Settings::MEAN ? "ReduceMean" : "ReduceSum", {y},
                 {{"keepdims", int64_t{0}}})};
}

Names export_softmax(GraphWriter& g, const ExportedLayer& l) {
  const proto::SoftmaxParameter& s = l.config.softmax_param();
  return {g.node(s.log() ? "LogSoftmax" : "Softmax", {l.x()}, {{"axis", int64_t{s.axis()}}})};
}

Names export_arg_max(GraphWriter& g, const ExportedLayer& l) {
  const proto::ArgMaxParameter& s = l.config.argmax_param();
  const std::string x = s.has_axis() ? l.x() : g.node("Flatten", {l.x()});
  const int64_t axis = s.has_axis() ? l.in[0].axis(s.axis()) : 1;
  if (s.top_k() == 1 && !s.out_max_val()) {
    const Attributes last = {{"axis", axis}, {"select_last_index", int64_t{1}}};
    return {l.shaped(g, g.to_float(g.node("ArgMax", {x}, last)))};
  }
  // Of equal values Caffe takes the later, and TopK the earlier.
  const std::string reversed = g.slice(x, axis, -1, INT64_MIN, -1);
  const std::string values = g.node("TopK", {reversed, g.integers({s.top_k()})}, {{"axis", axis}});
  const std::string from_end = g.next_output();
  const Dims& sizes = l.in[0].sizes;
  const int64_t count =
      s.has_axis() ? l.fixed_size(static_cast<int>(axis)) : product(sizes) / sizes[0];
  const std::string places = g.to_float(g.node("Sub", {g.integers({count - 1}), from_end}));
  if (!s.out_max_val()) return {l.shaped(g, places)};
  return {
      l.shaped(g, s.has_axis() ? values : g.node("Concat", {places, values}, {{"axis", axis}}))};
}

Names export_relu(GraphWriter& g, const ExportedLayer& l) {
  const float slope = l.config.relu_param().negative_slope();
  return {slope == 0 ? g.node("Relu", {l.x()}) : g.node("LeakyRelu", {l.x()}, {{"alpha", slope}})};
}

Export as_node(const std::string& type) {
  return [=](GraphWriter& g, const ExportedLayer& l) { return Names{g.node(type, {l.x()})}; };
}

Export as_formula(std::string (*text)(const Layer&)) {
  return [=](GraphWriter& g, const ExportedLayer& l) {
    return Names{g.formula(text(l.config), {l.x()})};
  };
}

template <class Settings>
std::string line_text(const Settings& s) {
  return fmt::format("({}x{})", s.scale() == 1 ? "" : fmt::format("{} * ", s.scale()),
                     s.shift() == 0 ? "" : fmt::format(" + {}", s.shift()));
}

double natural_log(float base) { return base == -1 ? 1 : std::log(base); }

std::string gelu_text(const Layer& layer) {
  if (!layer.gelu_param().approximate())
    return fmt::format("x * (erf(x / {}) + 1) * 0.5", std::numbers::sqrt2);
  return fmt::format("x * (tanh({} * (x + 0.044715 * x * x * x)) + 1) * 0.5",
                     std::sqrt(2 / std::numbers::pi));
}

}  // namespace

const std::map<std::string, Export>& arithmetic_exports() {
  using G = GraphWriter;
  using L = ExportedLayer;
  static const std::map<std::string, Export> kExports = {
      {"InnerProduct", export_inner_product},
      {"Embed", export_embed},
      {"MatMul", export_matmul},
      {"Attention", export_attention},
      {"BatchNorm", export_batch_norm},
      {"Scale", export_scale},
      {"Bias", export_bias},
      {"LayerNorm", export_norm},
      {"RMSNorm", export_norm},
      {"GroupNorm", export_norm},
      {"InstanceNorm", export_norm},
      {"MVN", export_mvn},
      {"Eltwise", export_eltwise},
      {"Axpy", export_axpy},
      {"Reduction", export_reduction},
      {"Reduce", export_reduce},
      {"Formula", export_formula},
      {"Softmax", export_softmax},
      {"ArgMax", export_arg_max},
      {"ReLU", export_relu},
      {"Sigmoid", as_node("Sigmoid")},
      {"TanH", as_node("Tanh")},
      {"HardSwish", as_node("HardSwish")},
      {"BNLL", as_node("Softplus")},
      {"AbsVal", as_node("Abs")},
      {"GELU", as_formula(gelu_text)},
      {"SiLU", as_formula([](const Layer&) -> std::string { return "x * sigmoid(x)"; })},
      {"Swish", as_formula([](const Layer& c) {
         return fmt::format("x * sigmoid({} * x)", c.swish_param().beta());
       })},
      {"Threshold", as_formula([](const Layer& c) {
         return fmt::format("x > {}", c.threshold_param().threshold());
       })},
      {"Power", as_formula([](const Layer& c) {
         const float power = c.power_param().power();
         return line_text(c.power_param()) + (power == 1 ? "" : fmt::format(" ^ {}", power));
       })},
      {"Exp", as_formula([](const Layer& c) {
         return fmt::format("exp({} * {})", natural_log(c.exp_param().base()),
                            line_text(c.exp_param()));
       })},
      {"Log", as_formula([](const Layer& c) {
         return fmt::format("log{} / {}", line_text(c.log_param()),
                            natural_log(c.log_param().base()));
       })},
      {"ELU",
       [](G& g, const L& l) {
         return Names{g.node("Elu", {l.x()}, {{"alpha", l.config.elu_param().alpha()}})};
       }},
      {"Clip",
       [](G& g, const L& l) {
         const proto::ClipParameter& s = l.config.clip_param();
         return Names{g.node("Clip", {l.x(), g.number(s.min()), g.number(s.max())})};
       }},
      {"PReLU", [](G& g, const L& l) {
         return Names{g.node(
             "PRelu", {l.x(), g.weights("weight", aligned(l.parameters[0], 1, l.in[0].rank()))})};
       }}};
  return kExports;
}

}  // namespace cortado::framework::onnx
