#include "framework/onnx/import/patterns.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace cortado::framework::onnx {
namespace {

// Equal, but for the rounding of FP32.
bool is_about(double value, double wanted) { return std::abs(value - wanted) < 2e-7 * wanted; }

// A blob times a number.
struct Scaled {
  Value x;
  double factor = 1;
};

// The other operand of an operator of this type that has a number for one, and that number.
std::optional<Scaled> beside_number(const Value& y, const std::string& type) {
  const Call* c = y.made_by(type);
  for (size_t i = type == "Div" || type == "Pow" ? 1 : 0; c != nullptr && i < 2; ++i) {
    const std::optional<double> number = (*c)[i].number();
    if (number && (*c)[1 - i].sizes == y.sizes) return Scaled{(*c)[1 - i], *number};
  }
  return std::nullopt;
}

Scaled unscaled(const Value& y) {
  constexpr int kMostFactors = 4;
  Scaled result{y};
  for (int i = 0; i < kMostFactors; ++i) {
    if (const auto product = beside_number(result.x, "Mul")) {
      result = {product->x, result.factor * product->factor};
    } else if (const auto quotient = beside_number(result.x, "Div")) {
      result = {quotient->x, result.factor / quotient->factor};
    }
  }
  return result;
}

// Whether y is 1 + erf(x / sqrt(2)).
bool is_twice_normal_share(const Value& y, const Value& x) {
  const std::optional<Scaled> sum = beside_number(y, "Add");
  const Call* erf = sum && sum->factor == 1 ? sum->x.made_by("Erf") : nullptr;
  if (erf == nullptr) return false;
  const Scaled inner = unscaled((*erf)[0]);
  return inner.x.is(x) && is_about(inner.factor, 1 / std::numbers::sqrt2);
}

// The x of which this product is the GELU. The half may stand with either factor, or come last.
std::optional<Value> gelu_input(const Call& product, double outer_factor) {
  for (const size_t i : {0, 1}) {
    const Scaled x = unscaled(product[i]), share = unscaled(product[1 - i]);
    if (outer_factor * x.factor * share.factor == 0.5 && is_twice_normal_share(share.x, x.x))
      return x.x;
  }
  return std::nullopt;
}

Value activated(Builder& b, const std::string& type, const Value& x) {
  const std::optional<Value> image = b.image_behind(x);
  return image ? b.channels_last(b.layer(type, {*image})) : b.layer(type, {x});
}

// What y is the mean of, over the last axis.
std::optional<Value> averaged(const Value& y) {
  const Call* c = y.made_by("ReduceMean");
  if (c == nullptr || y.rank() != (*c)[0].rank()) return std::nullopt;
  const Dims axes = c->list("axes", 1).value_or(Dims());
  return axes.size() == 1 && y.axis(axes[0]) == y.rank() - 1 ? std::optional((*c)[0])
                                                             : std::nullopt;
}

// A blob as a view of the one that it was reshaped, permuted and cut from.
struct View {
  Value root;
  Tensor tensor;
};

std::optional<View> view_of(const Builder& b, const Value& x, int depth = 0) {
  constexpr int kMostSteps = 16;
  if (x.constant || depth > kMostSteps) return std::nullopt;
  const BuiltLayer& layer = b.layers[x.layer];
  const std::string& type = layer.config.type();
  const proto::TakeParameter& take = layer.config.take_param();
  if (type != "Reshape" && type != "Permute" &&
      (type != "Take" || !take.has_first() || take.has_step()))
    return View{x, Tensor::packed(DataType::f32, x.sizes)};
  std::optional<View> view = view_of(b, layer.bottoms[0], depth + 1);
  if (!view) return std::nullopt;
  const auto& order = layer.config.permute_param().order();
  const std::optional<Tensor> tensor =
      type == "Reshape"   ? view->tensor.reshape(x.sizes)
      : type == "Permute" ? view->tensor.permute({order.begin(), order.end()})
                          : view->tensor.slice(take.axis(), take.first(), take.count());
  return tensor ? std::optional(View{view->root, *tensor}) : std::nullopt;
}

// The blob that holds all three side by side at each position, as the Attention layer can take it.
std::optional<Value> common_source(const Builder& b, const Values& parts) {
  const Dims& sizes = parts[0].sizes;
  const int64_t width = sizes[1] * sizes[3];
  const Dims strides = {sizes[2] * 3 * width, sizes[3], 3 * width, 1};
  std::optional<Value> root;
  for (int64_t i = 0; i < 3; ++i) {
    const std::optional<View> view = view_of(b, parts[i]);
    if (!view || parts[i].sizes != sizes || view->tensor.offset != i * width ||
        view->root.sizes != Dims{sizes[0], sizes[2], 3 * width} || (root && !root->is(view->root)))
      return std::nullopt;
    for (int axis = 0; axis < 4; ++axis) {
      if (sizes[axis] > 1 && view->tensor.strides[axis] != strides[axis]) return std::nullopt;
    }
    root = view->root;
  }
  return root;
}

}  // namespace

std::optional<Value> match_activation(Builder& b, const Call& c) {
  for (const size_t i : {0, 1}) {
    const Value &x = c[i], &other = c[1 - i];
    if (const Call* gate = other.made_by("Sigmoid"); gate != nullptr && (*gate)[0].is(x))
      return activated(b, "SiLU", x);
    if (const Call* gate = other.made_by("HardSigmoid");
        gate != nullptr && (*gate)[0].is(x) && is_about(gate->number("alpha", 0), 1.0 / 6) &&
        gate->number("beta", 0.5) == 0.5)
      return activated(b, "HardSwish", x);
    const Call* product = x.made_by("Mul");
    if (product == nullptr || other.number() != 0.5 || other.rank() > x.rank()) continue;
    if (const auto input = gelu_input(*product, 0.5)) return activated(b, "GELU", *input);
  }
  const std::optional<Value> input = gelu_input(c, 1);
  return input ? std::optional(activated(b, "GELU", *input)) : std::nullopt;
}

std::optional<Value> match_layer_norm(Builder& b, const Call& c) {
  const Call *centring = c[0].made_by("Sub"), *root = c[1].made_by("Sqrt");
  if (centring == nullptr || root == nullptr) return std::nullopt;
  const std::optional<Value> x = averaged((*centring)[1]);
  const std::optional<Scaled> sum = beside_number((*root)[0], "Add");
  const std::optional<Value> squares = sum ? averaged(sum->x) : std::nullopt;
  const std::optional<Scaled> power = squares ? beside_number(*squares, "Pow") : std::nullopt;
  if (!x || !x->is((*centring)[0]) || !sum || !power || power->factor != 2 || !power->x.is(c[0]))
    return std::nullopt;
  return normalized(b, "LayerNorm", *x, x->rank() - 1, static_cast<float>(sum->factor), {});
}

std::optional<Value> match_attention(Builder& b, const Call& c) {
  const Call* softmax = c[0].made_by("Softmax");
  if (softmax == nullptr || c[0].rank() != 4 ||
      c[0].axis(softmax->integer("axis", c.opset < 13 ? 1 : -1)) != 3)
    return std::nullopt;
  const Scaled scores = unscaled((*softmax)[0]);
  const Call* product = scores.x.made_by("MatMul");
  if (product == nullptr) return std::nullopt;
  const Scaled q = unscaled((*product)[0]), k = unscaled((*product)[1]);
  const double scale = scores.factor * q.factor * k.factor;
  const auto has_heads = [&](const Value& x) {
    return x.rank() == 4 && !x.constant && x.batch.axis <= 0 && x.sizes[0] == c[0].sizes[0] &&
           x.sizes[1] == c[0].sizes[1];
  };
  if (!has_heads(q.x) || !has_heads(k.x) || !has_heads(c[1]) || !std::isnormal(scale))
    return std::nullopt;
  return attention(b, q.x, b.permute(k.x, {0, 1, 3, 2}), c[1], scale);
}

Value normalized(Builder& b, const std::string& type, const Value& x, int axis, float epsilon,
                 const Values& parameters) {
  const std::optional<Value> image = axis == 3 ? b.image_behind(x) : std::nullopt;
  const std::string settings =
      fmt::format("eps: {} {} scale_term: {} bias_term: {}", epsilon,
                  image ? "axis: 1 num_axes: 1" : fmt::format("axis: {}", axis),
                  !parameters.empty(), parameters.size() == 2);
  const Value top = b.layer(type, {image.value_or(x)}, settings, parameters);
  return image ? b.channels_last(top) : top;
}

Value attention(Builder& b, const Value& q, const Value& k, const Value& v, double scale,
                bool causal, const Value& mask) {
  Values bottoms = {q, k, v};
  if (const std::optional<Value> all = common_source(b, bottoms)) {
    bottoms = {*all};
  } else {
    for (Value& x : bottoms)
      x = b.reshape(b.permute(x, {0, 2, 1, 3}), {x.sizes[0], x.sizes[2], x.sizes[1] * x.sizes[3]});
  }
  std::string settings = fmt::format("num_heads: {}", q.sizes[1]);
  if (k.sizes[1] != q.sizes[1]) settings += fmt::format(" num_key_heads: {}", k.sizes[1]);
  if (!is_about(scale, 1 / std::sqrt(q.sizes[3])))
    settings += fmt::format(" scale: {}", static_cast<float>(scale));
  if (causal) settings += " causal: true";
  if (mask) {
    bottoms.push_back(b.blob(mask, /*may_learn=*/false));
    settings += " mask: true";
  }
  const Value top = b.layer("Attention", bottoms, settings);
  for (size_t i = 0; mask && i < bottoms.size(); ++i)
    b.layers[top.layer].config.add_propagate_down(i + 1 < bottoms.size());
  return b.permute(b.reshape(top, {q.sizes[0], q.sizes[2], q.sizes[1], v.sizes[3]}), {0, 2, 1, 3});
}

}  // namespace cortado::framework::onnx
