// Normalizations, reductions and softmax.
#include <algorithm>
#include <numeric>

#include "framework/onnx/import/patterns.hpp"

namespace cortado::framework::onnx {
namespace {

constexpr float kUsualEpsilon = 1e-5F;

Value per_channel(Builder& b, const Call& c, size_t input) {
  return b.reshape(c.known(input), {c[0].sizes[c[0].axis(1)]});
}

Values batch_norm_op(Builder& b, const Call& c) {
  require(c.integer("training_mode", 0) == 0,
          "it is in training mode; export the model after eval()");
  // The statistics are sums with this weight, which stays as it is from step to step.
  const float decay = std::clamp(c.number("momentum", 0.9F), 0.0F, 0.999F),
              weight = 1 / (1 - decay);
  const auto summed = [&](size_t input) {
    Constant sums = *per_channel(b, c, input).constant;
    for (float& value : sums.floats) value *= weight;
    return b.constant(sums);
  };
  const Value normal = b.layer(
      "BatchNorm", {c.real(0)},
      fmt::format("eps: {} moving_average_fraction: {}", c.number("epsilon", kUsualEpsilon), decay),
      {summed(3), summed(4), b.filled({1}, weight)});
  const Value top =
      b.layer("Scale", {normal}, "bias_term: true", {per_channel(b, c, 1), per_channel(b, c, 2)});
  b.layers[normal.layer].name = b.layers[top.layer].name;
  b.layers[top.layer].name += ".scale";
  return {top};
}

Values group_norm_op(Builder& b, const Call& c, bool each_alone) {
  require(each_alone || c.opset >= 21, "before opset 21 it has another meaning");
  std::string settings = fmt::format("eps: {}", c.number("epsilon", kUsualEpsilon));
  if (!each_alone) settings += fmt::format(" group: {}", c.integer("num_groups", 0));
  return {b.layer(each_alone ? "InstanceNorm" : "GroupNorm", {c.real(0)}, settings,
                  {per_channel(b, c, 1), per_channel(b, c, 2)})};
}

Values lrn_op(Builder& b, const Call& c) {
  return {
      b.layer("LRN", {c.real(0)},
              fmt::format("local_size: {} alpha: {} beta: {} k: {}", c.integer("size", 0),
                          c.number("alpha", 1e-4F), c.number("beta", 0.75), c.number("bias", 1)))};
}

// Before opset 13, it takes all axes from `axis` on as one.
Values softmax_op(Builder& b, const Call& c, bool log) {
  const Value& x = c.real(0);
  const int axis = x.axis(c.integer("axis", c.opset < 13 ? 1 : -1));
  Dims sizes = x.sizes;
  if (c.opset < 13) {
    sizes.resize(axis);
    sizes.push_back(product_of(x.sizes, axis, x.rank()));
  }
  const std::string settings = fmt::format("axis: {}{}", axis, log ? " log: true" : "");
  return {b.reshape(b.layer("Softmax", {b.reshape(x, sizes)}, settings), x.sizes)};
}

Value without_axes(Builder& b, const Value& x, const std::set<int>& axes) {
  Dims sizes;
  int batch_axis = -1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axes.contains(axis)) continue;
    if (axis == x.batch.axis) batch_axis = static_cast<int>(sizes.size());
    sizes.push_back(x.sizes[axis]);
  }
  return b.reshape(x, sizes, batch_axis);
}

// Each axis keeps a size of 1. `operation` is the Reduce layer's.
Value reduced(Builder& b, const Value& x, const std::set<int>& axes, const std::string& operation) {
  if (axes.empty()) return x;
  if (operation == "MEAN" && axes == std::set{1, 2} && x.rank() == 4)
    return b.channels_last(reduced(b, b.permute(x, {0, 3, 1, 2}), {2, 3}, operation));
  if (operation == "MEAN" && axes == std::set{1} && x.rank() == 3)
    return b.permute(reduced(b, b.permute(x, {0, 2, 1}), {2}, operation), {0, 2, 1});
  if (operation != "SUM" && x.rank() <= 5 && *axes.begin() == 2 &&
      std::ssize(axes) == x.rank() - 2) {
    return b.layer("Pooling", {x},
                   operation == "MEAN" ? "pool: AVE global_pooling: true" : "global_pooling: true");
  }
  return b.layer(
      "Reduce", {x},
      fmt::format("operation: {} axis: {}", operation, list_text({axes.begin(), axes.end()})));
}

Values layer_norm_op(Builder& b, const Call& c, const std::string& type) {
  const Value& x = c.real(0);
  const int axis = x.axis(c.integer("axis", -1));
  const Dims sizes(x.sizes.begin() + axis, x.sizes.end());
  Values parameters;
  for (size_t i = 1; i == 1 || (i == 2 && c.has(i)); ++i)
    parameters.push_back(b.reshape(b.expand(c.known(i), sizes), sizes));
  const float epsilon = c.number("epsilon", kUsualEpsilon);
  const Value y = normalized(b, type, x, axis, epsilon, parameters);
  if (!c.wants(1) && !c.wants(2)) return {y};
  std::set<int> axes;
  for (int i = axis; i < x.rank(); ++i) axes.insert(i);
  const Value mean = reduced(b, x, axes, "MEAN");
  const Value variance = reduced(b, b.formula("(x0 - x1)^2", {x, mean}), axes, "MEAN");
  return {y, mean, b.formula(fmt::format("rsqrt(x + {})", number_text(epsilon)), {variance})};
}

// after(the reduction of before(x)), where those are formulas or empty.
Translate reduction(const std::string& operation, const std::string& before = "",
                    const std::string& after = "") {
  return [=](Builder& b, const Call& c) {
    Value x = c.real(0);
    std::set<int> axes;
    for (const int64_t axis : c.list("axes", 1).value_or(Dims())) axes.insert(x.axis(axis));
    if (axes.empty() && c.integer("noop_with_empty_axes", 0) == 0) {
      for (int axis = 0; axis < x.rank(); ++axis) axes.insert(axis);
    }
    if (!before.empty()) x = b.formula(before, {x});
    x = reduced(b, x, axes, operation);
    if (!after.empty()) x = b.formula(after, {x});
    return Values{c.integer("keepdims", 1) != 0 ? x : without_axes(b, x, axes)};
  };
}

// Of equal values the layer takes the last, so for the first it looks at the axis backwards.
Values arg_max_op(Builder& b, const Call& c) {
  const Value& x = c.real(0);
  const int axis = x.axis(c.integer("axis", 0));
  const bool last = c.integer("select_last_index", 0) != 0;
  const int64_t size = x.sizes[axis];
  Value top = b.layer("ArgMax", {last ? x : b.take(x, axis, size - 1, size, -1)},
                      fmt::format("axis: {}", axis));
  if (!last) top = b.formula(fmt::format("{} - x", size - 1), {top});
  top.whole = true;
  return {c.integer("keepdims", 1) != 0 ? top : without_axes(b, top, {axis})};
}

constexpr const char* kReduceAttributes = "axes,keepdims,noop_with_empty_axes";

const OperatorType kReductionOperators[] = {
    {"BatchNormalization", "epsilon,momentum,training_mode", batch_norm_op},
    {"LayerNormalization", "axis,epsilon,stash_type",
     [](Builder& b, const Call& c) { return layer_norm_op(b, c, "LayerNorm"); }},
    {"RMSNormalization", "axis,epsilon,stash_type",
     [](Builder& b, const Call& c) { return layer_norm_op(b, c, "RMSNorm"); }},
    {"GroupNormalization", "epsilon,num_groups,stash_type",
     [](Builder& b, const Call& c) { return group_norm_op(b, c, /*each_alone=*/false); }},
    {"InstanceNormalization", "epsilon",
     [](Builder& b, const Call& c) { return group_norm_op(b, c, /*each_alone=*/true); }},
    {"LRN", "alpha,beta,bias,size", lrn_op},
    {"Softmax", "axis", [](Builder& b, const Call& c) { return softmax_op(b, c, /*log=*/false); }},
    {"LogSoftmax", "axis",
     [](Builder& b, const Call& c) { return softmax_op(b, c, /*log=*/true); }},
    {"ArgMax", "axis,keepdims,select_last_index", arg_max_op},
    {"ReduceSum", kReduceAttributes, reduction("SUM")},
    {"ReduceMean", kReduceAttributes, reduction("MEAN")},
    {"ReduceMax", kReduceAttributes, reduction("MAX")},
    {"ReduceMin", kReduceAttributes, reduction("MAX", "-x", "-x")},
    {"ReduceL1", kReduceAttributes, reduction("SUM", "abs(x)")},
    {"ReduceL2", kReduceAttributes, reduction("SUM", "x * x", "sqrt(x)")},
    {"ReduceSumSquare", kReduceAttributes, reduction("SUM", "x * x")}};

}  // namespace
}  // namespace cortado::framework::onnx
