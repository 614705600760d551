// Operators that work value by value. Those that no layer is named after become Formula layers.
#include <algorithm>
#include <cmath>

#include "framework/onnx/import/patterns.hpp"

namespace cortado::framework::onnx {
namespace {

// Holds every int64 exactly.
using Number = long double;
using Numbers = const Number*;
using Fold = std::function<Number(Numbers)>;

enum class Result {
  real,    // needs floats
  same,    // floats or, in constants, integers
  chosen,  // one of the last operand's kind
  boolean,
};

bool all_constant(const Values& values) {
  return std::ranges::all_of(values,
                             [](const Value& x) { return x.constant && !x.constant->lent; });
}

Value folded(Builder& b, const Values& operands, bool whole, const Fold& fold) {
  Constant result{.sizes = broadcast_sizes(operands), .whole = whole};
  b.reserve(result.sizes, operands[0].constant->count());
  for (const Value& x : operands) {
    if (!whole && x.constant->count() > 1 && result.source.empty())
      result.source = x.constant->source;
  }
  std::vector<Number> numbers(operands.size());
  for_each_place(result.sizes, [&](const Dims& place) {
    for (size_t i = 0; i < operands.size(); ++i) {
      const Constant& x = *operands[i].constant;
      const int64_t at = position_in(x.sizes, place);
      numbers[i] = x.whole ? static_cast<Number>(x.integers[at]) : x.floats[at];
    }
    const Number value = fold(numbers.data());
    if (!whole) return result.floats.push_back(static_cast<float>(value));
    require(value >= INT64_MIN && value <= INT64_MAX, "a result is no integer of 64 bits");
    result.integers.push_back(static_cast<int64_t>(value));
  });
  return b.constant(std::move(result));
}

// Runs `make` on the images behind the operands, if all have one.
Value on_images(Builder& b, Values operands, const std::function<Value(const Values&)>& make) {
  const auto fits = [&](const Value& x) {
    return x.constant ? x.rank() <= 4 : b.image_behind(x).has_value();
  };
  if (all_constant(operands) || !std::ranges::all_of(operands, fits)) return make(operands);
  for (Value& x : operands) x = b.permute(b.with_rank(x, 4), {0, 3, 1, 2});
  return b.channels_last(make(operands));
}

// `text` names the operands $0, $1 and so on. Those that are numbers are written into it.
Value formula_of(Builder& b, const std::string& text, const Values& operands) {
  Values bottoms;
  std::vector<std::string> names;
  for (const Value& x : operands) {
    const std::optional<double> number = all_constant(operands) ? std::nullopt : x.number();
    names.push_back(number ? number_text(*number) : fmt::format("x{}", bottoms.size()));
    if (!number) bottoms.push_back(x);
  }
  std::string formula;
  for (size_t i = 0; i < text.size(); ++i)
    formula += text[i] == '$' ? names.at(text[++i] - '0') : text.substr(i, 1);
  return b.with_rank(b.formula(formula, bottoms),
                     static_cast<int>(broadcast_sizes(operands).size()));
}

// x times or plus stored values that span some adjacent axes: a layer with those as its parameter.
// If the layer before has room for them, they go there.
std::optional<Value> with_parameter(Builder& b, const Value& x, const Value& stored, bool adds) {
  if (x.constant || !stored.constant || stored.constant->source.empty() || stored.number() ||
      broadcast_sizes({x, stored}) != x.sizes)
    return std::nullopt;
  Value values = b.with_rank(stored, x.rank());
  if (x.batch.axis >= 0) values = b.once_along(values, x.batch.axis);
  int first = 0, end = x.rank();
  while (first < end && values.sizes[first] == 1) ++first;
  while (first < end && values.sizes[end - 1] == 1) --end;
  const Dims sizes(x.sizes.begin() + first, x.sizes.begin() + end);
  if (sizes.empty() || product(sizes) != product(values.sizes)) return std::nullopt;
  values = b.reshape(values, sizes);

  const BuiltLayer& before = b.layers[x.layer];
  const proto::LayerParameter& config = before.config;
  const std::string& type = config.type();
  const int axis = type == "InnerProduct"  ? x.rank() - 1
                   : type == "Convolution" ? 1
                   : type == "LayerNorm"   ? config.norm_param().axis()
                   : type == "Scale"       ? config.scale_param().axis()
                                           : -1;
  const int axes = type == "Scale" ? config.scale_param().num_axes()
                   : type == "LayerNorm" && !config.norm_param().has_num_axes() ? x.rank() - axis
                                                                                : 1;
  if (axis == first && axes == end - first && before.parameters.size() == (adds ? 1U : 0U))
    return b.extended(x, adds ? "bias_term: true" : "scale_term: true", values);
  return b.layer(adds ? "Bias" : "Scale", {x},
                 fmt::format("axis: {} num_axes: {}", first, end - first), {values});
}

Value applied(Builder& b, const std::string& text, const Values& x) {
  const bool adds = text == "$0 + $1";
  if (adds && !x[0].constant && !x[1].constant && x[0].sizes == x[1].sizes)
    return b.layer("Eltwise", x);
  for (size_t i = 0; i < 2 && (adds || text == "$0 * $1"); ++i) {
    if (const auto top = with_parameter(b, x[i], x[1 - i], adds)) return *top;
  }
  return formula_of(b, text, x);
}

Value computed(Builder& b, const Values& operands, const std::string& text, Result result,
               const Fold& fold = {}) {
  const bool whole = result == Result::boolean ||
                     (result == Result::chosen ? operands.back().whole : operands[0].whole);
  if (fold && all_constant(operands)) return folded(b, operands, whole, fold);
  require(!whole || result == Result::boolean || result == Result::chosen,
          "it computes with integers, which it takes only as constants");
  Value top = on_images(b, operands, [&](const Values& x) { return applied(b, text, x); });
  top.whole = whole;
  return top;
}

Values first_inputs(const Call& c, size_t count) {
  Values inputs;
  for (size_t i = 0; i < count; ++i) inputs.push_back(c[i]);
  return inputs;
}

Translate by_formula(size_t inputs, const std::string& text, Result result = Result::real,
                     const Fold& fold = {}) {
  return [=](Builder& b, const Call& c) {
    return Values{computed(b, first_inputs(c, inputs), text, result, fold)};
  };
}

Translate variadic(const std::string& text, Result result, const Fold& fold) {
  return [=](Builder& b, const Call& c) {
    Value all = c[0];
    for (size_t i = 1; i < c.inputs.size(); ++i) all = computed(b, {all, c[i]}, text, result, fold);
    return Values{all};
  };
}

// `text` has a {} for each attribute, which comes with its default.
Translate with_attributes(const std::string& text,
                          const std::vector<std::pair<std::string, float>>& attributes) {
  return [=](Builder& b, const Call& c) {
    const auto value = [&](const auto& given) {
      return number_text(c.number(given.first, given.second));
    };
    const std::string formula =
        fmt::format(fmt::runtime(text), value(attributes.front()), value(attributes.back()));
    return Values{computed(b, {c[0]}, formula, Result::real)};
  };
}

Values activation(Builder& b, const Call& c, const std::string& type,
                  const std::string& settings = "") {
  return {on_images(b, {c.real(0)}, [&](const Values& x) { return b.layer(type, x, settings); })};
}

Translate by_layer(const std::string& type) {
  return [=](Builder& b, const Call& c) { return activation(b, c, type); };
}

Translate by_layer(const std::string& type, const std::string& field, float alpha) {
  return [=](Builder& b, const Call& c) {
    return activation(b, c, type, fmt::format("{}: {}", field, c.number("alpha", alpha)));
  };
}

Values multiply_op(Builder& b, const Call& c) {
  if (const auto top = match_activation(b, c)) return {*top};
  return {
      computed(b, {c[0], c[1]}, "$0 * $1", Result::same, [](Numbers x) { return x[0] * x[1]; })};
}

Values divide_op(Builder& b, const Call& c) {
  if (const auto top = match_layer_norm(b, c)) return {*top};
  return {
      computed(b, {c[0], c[1]}, "$0 / $1", Result::same, [](Numbers x) { return x[0] / x[1]; })};
}

Values modulo_op(Builder& b, const Call& c) {
  const bool sign_of_divisor = c.integer("fmod", 0) == 0;
  return {folded(b, {c.known(0), c.known(1)}, c[0].whole, [=](Numbers x) {
    const Number rest = std::fmod(x[0], x[1]);
    if (!sign_of_divisor) return rest;
    return rest == 0 ? std::copysign(rest, x[1]) : (rest < 0) != (x[1] < 0) ? rest + x[1] : rest;
  })};
}

Values clip_op(Builder& b, const Call& c) {
  const auto bound = [&](const std::string& name, size_t input, float otherwise) {
    return c.has(input) ? c[input] : b.filled({}, c.number(name, otherwise));
  };
  const Value low = bound("min", 1, -INFINITY), high = bound("max", 2, INFINITY);
  const double least = low.number().value_or(NAN), most = high.number().value_or(NAN);
  if (!c[0].constant && least <= most) {
    return activation(
        b, c, "Clip",
        fmt::format("min: {} max: {}", static_cast<float>(least), static_cast<float>(most)));
  }
  return {computed(b, {c[0], low, high}, "min(max($0, $1), $2)", Result::same,
                   [](Numbers x) { return std::min(std::max(x[0], x[1]), x[2]); })};
}

Values prelu_op(Builder& b, const Call& c) {
  const Value& x = c.real(0);
  if (c[1].constant && x.rank() >= 2 && broadcast_sizes({x, c[1]}) == x.sizes) {
    const int64_t count = product(c[1].sizes);
    if (count == 1) return {b.layer("PReLU", {x}, "channel_shared: true", {b.reshape(c[1], {})})};
    if (b.with_rank(c[1], x.rank()).sizes[1] == count)
      return {b.layer("PReLU", {x}, "", {b.reshape(c[1], {count})})};
  }
  return {computed(b, {x, c[1]}, "select($0 > 0, $0, $1 * $0)", Result::real)};
}

// ONNX's numbers for the types.
constexpr int64_t kFloat = 1, kInt32 = 6, kInt64 = 7, kBool = 9, kDouble = 11;

// Floats stay FP32; `-precision` decides what a net computes in.
Value cast_to(Builder& b, const Value& x, int64_t type) {
  const bool real = type == kFloat || (type == kDouble && x.constant);
  require(real || type == kInt32 || type == kInt64 || type == kBool,
          "it casts to type number {}; only float32, int32, int64 and bool are supported", type);
  if (type == kBool)
    return computed(b, {x}, "$0 != 0", Result::boolean, [](Numbers v) { return v[0] != 0; });
  if (x.whole != real) return x;
  if (x.constant) return folded(b, {x}, !real, [](Numbers v) { return v[0]; });
  Value top = real ? x : b.formula("select(x < 0, -floor(-x), floor(x))", {x});
  top.whole = !real;
  return top;
}

// Values do not tell integers from booleans, which would differ for all but 0 and 1.
Values cast_like_op(Builder& b, const Call& c) {
  if (!c[1].whole) return {cast_to(b, c[0], kFloat)};
  const auto is_bit = [](int64_t value) { return value == 0 || value == 1; };
  const auto has_bits = [&](const Value& x) {
    return x.constant && std::ranges::all_of(x.constant->integers, is_bit);
  };
  const bool to_integers = c[1].constant && !has_bits(c[1]);
  require(to_integers || (c[0].whole && has_bits(c[0])), "it casts to integers or booleans");
  return {cast_to(b, c[0], kInt64)};
}

Values dropout_op(Builder& b, const Call& c) {
  const double ratio = c.scalar("ratio", 1).value_or(0.5);
  require(ratio == 0 || c.scalar("training_mode", 2).value_or(0) == 0,
          "it is in training mode; export the model after eval()");
  if (c[0].constant || ratio == 0) return {c[0]};
  return activation(b, c, "Dropout", fmt::format("dropout_ratio: {}", static_cast<float>(ratio)));
}

Values gelu_op(Builder& b, const Call& c) {
  return activation(b, c, "GELU",
                    c.text("approximate", "none") == "tanh" ? "approximate: true" : "");
}

const Fold kAddition = [](Numbers x) { return x[0] + x[1]; };
constexpr Result kReal = Result::real, kSame = Result::same, kBoolean = Result::boolean;

// clang-format off
const OperatorType kPointwiseOperators[] = {
    {"Add", "", by_formula(2, "$0 + $1", kSame, kAddition)},
    {"Sum", "", variadic("$0 + $1", kSame, kAddition)},
    {"Sub", "", by_formula(2, "$0 - $1", kSame, [](Numbers x) { return x[0] - x[1]; })},
    {"Mul", "", multiply_op},
    {"Div", "", divide_op},
    {"Mod", "fmod", modulo_op},
    {"Pow", "", by_formula(2, "$0 ^ $1", kSame, [](Numbers x) { return std::pow(x[0], x[1]); })},
    {"Max", "", variadic("max($0, $1)", kSame, [](Numbers x) { return std::max(x[0], x[1]); })},
    {"Min", "", variadic("min($0, $1)", kSame, [](Numbers x) { return std::min(x[0], x[1]); })},
    {"Neg", "", by_formula(1, "-$0", kSame, [](Numbers x) { return -x[0]; })},
    {"Abs", "", by_formula(1, "abs($0)", kSame, [](Numbers x) { return std::abs(x[0]); })},
    {"Sqrt", "", by_formula(1, "sqrt($0)", kReal, [](Numbers x) { return std::sqrt(x[0]); })},
    {"Reciprocal", "", by_formula(1, "1 / $0", kReal, [](Numbers x) { return 1 / x[0]; })},
    {"Floor", "", by_formula(1, "floor($0)", kReal, [](Numbers x) { return std::floor(x[0]); })},
    {"Ceil", "", by_formula(1, "-floor(-$0)", kReal, [](Numbers x) { return std::ceil(x[0]); })},
    {"Exp", "", by_formula(1, "exp($0)", kReal, [](Numbers x) { return std::exp(x[0]); })},
    {"Log", "", by_formula(1, "log($0)", kReal, [](Numbers x) { return std::log(x[0]); })},
    {"Erf", "", by_formula(1, "erf($0)")},
    {"Sin", "", by_formula(1, "sin($0)")},
    {"Cos", "", by_formula(1, "cos($0)")},
    {"Sign", "", by_formula(1, "($0 > 0) - ($0 < 0)")},
    {"Equal", "", by_formula(2, "$0 == $1", kBoolean, [](Numbers x) { return x[0] == x[1]; })},
    {"Less", "", by_formula(2, "$0 < $1", kBoolean, [](Numbers x) { return x[0] < x[1]; })},
    {"Greater", "", by_formula(2, "$0 > $1", kBoolean, [](Numbers x) { return x[0] > x[1]; })},
    {"LessOrEqual", "", by_formula(2, "$0 <= $1", kBoolean, [](Numbers x) { return x[0] <= x[1]; })},
    {"GreaterOrEqual", "", by_formula(2, "$0 >= $1", kBoolean, [](Numbers x) { return x[0] >= x[1]; })},
    {"IsNaN", "", by_formula(1, "1 - ($0 == $0)", kBoolean, [](Numbers x) { return std::isnan(x[0]); })},
    {"Not", "", by_formula(1, "1 - $0", kBoolean, [](Numbers x) { return x[0] == 0; })},
    {"And", "", by_formula(2, "min($0, $1)", kBoolean, [](Numbers x) { return x[0] * x[1] != 0; })},
    {"Or", "", by_formula(2, "max($0, $1)", kBoolean, [](Numbers x) { return x[0] + x[1] != 0; })},
    {"Where", "", by_formula(3, "select($0, $1, $2)", Result::chosen,
                             [](Numbers x) { return x[0] != 0 ? x[1] : x[2]; })},
    {"Cast", "to,saturate,round_mode",
     [](Builder& b, const Call& c) { return Values{cast_to(b, c[0], c.integer("to", 0))}; }},
    {"CastLike", "saturate,round_mode", cast_like_op},
    {"Relu", "", by_layer("ReLU")},
    {"LeakyRelu", "alpha", by_layer("ReLU", "negative_slope", 0.01F)},
    {"Elu", "alpha", by_layer("ELU", "alpha", 1)},
    {"Swish", "alpha", by_layer("Swish", "beta", 1)},
    {"Sigmoid", "", by_layer("Sigmoid")},
    {"Tanh", "", by_layer("TanH")},
    {"HardSwish", "", by_layer("HardSwish")},
    {"Softplus", "", by_layer("BNLL")},
    {"Gelu", "approximate", gelu_op},
    {"Clip", "min,max", clip_op},
    {"PRelu", "", prelu_op},
    {"Dropout", "ratio,seed", dropout_op},
    {"Mish", "", by_formula(1, "$0 * tanh(softplus($0))")},
    {"Softsign", "", by_formula(1, "$0 / (1 + abs($0))")},
    {"HardSigmoid", "alpha,beta",
     with_attributes("min(max($0 * {} + {}, 0), 1)", {{"alpha", 0.2F}, {"beta", 0.5F}})},
    {"Selu", "alpha,gamma",
     with_attributes("{} * select($0 > 0, $0, {} * expm1($0))", {{"gamma", 1.050701F}, {"alpha", 1.6732632F}})},
    {"Celu", "alpha", with_attributes("select($0 > 0, $0, {} * expm1($0 / {}))", {{"alpha", 1}})}};
// clang-format on

}  // namespace
}  // namespace cortado::framework::onnx
