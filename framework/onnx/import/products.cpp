// Matrix products and attention.
#include <cmath>
#include <numeric>

#include "framework/onnx/import/patterns.hpp"

namespace cortado::framework::onnx {
namespace {

// Over the last axis. `weights` are outputs x inputs, and `bias` may be absent.
Value fully_connected(Builder& b, const Value& x, const Value& weights, const Value& bias) {
  const int64_t outputs = weights.sizes[0], inputs = weights.sizes[1];
  require(x.sizes.back() == inputs, "{} does not fit weights for {} inputs", list_text(x.sizes),
          inputs);
  const std::string settings =
      fmt::format("num_output: {}{}", outputs, bias ? "" : " bias_term: false");
  Values parameters = {weights};
  if (bias) parameters.push_back(bias);
  if (const std::optional<Value> image = b.image_behind(x)) {
    parameters[0] = b.reshape(weights, {outputs, inputs, 1, 1});
    return b.channels_last(
        b.layer("Convolution", {*image}, settings + " kernel_size: 1", parameters));
  }
  // The layer flattens its bottom itself.
  const BuiltLayer* flat = x.rank() == 2 ? b.layer_of(x, "Reshape") : nullptr;
  if (flat != nullptr && flat->config.reshape_param().shape().dim(0) == 0 &&
      flat->bottoms[0].rank() >= 2)
    return b.layer("InnerProduct", flat->bottoms, settings, parameters);
  return b.layer("InnerProduct", {x},
                 x.rank() == 2 ? settings : fmt::format("{} axis: {}", settings, x.rank() - 1),
                 parameters);
}

Values gemm_op(Builder& b, const Call& c) {
  const Value &left = c.real(0), &right = c.real(1);
  require(left.rank() >= 1 && right.rank() == 2, "its second factor must be a matrix");
  const bool flip_left = c.integer("transA", 0) != 0, flip_right = c.integer("transB", 0) != 0;
  const float alpha = c.number("alpha", 1), beta = c.number("beta", 1);
  const int64_t outputs = right.sizes[flip_right ? 0 : 1];
  const bool biased = c.has(2) && c[2].constant && alpha == 1 && beta == 1 &&
                      (c[2].sizes == Dims{outputs} || c[2].sizes == Dims{1, outputs});
  std::vector<int> order(std::max(left.rank(), 2));
  std::iota(order.begin(), order.end(), 0);
  if (flip_left && left.rank() > 1) std::swap(order.back(), order[order.size() - 2]);
  const Value x = b.permute(b.with_rank(left, std::max(left.rank(), 2)), order);
  Value product = right.constant
                      ? fully_connected(b, x, flip_right ? right : b.permute(right, {1, 0}),
                                        biased ? b.reshape(c[2], {outputs}) : Value())
                      : b.layer("MatMul", {x, right}, fmt::format("transpose_b: {}", flip_right));
  if (left.rank() == 1) product = b.reshape(product, {outputs});
  const std::string scaled = alpha == 1 ? "x0" : number_text(alpha) + " * x0";
  if (c.has(2) && beta != 0 && !(biased && right.constant))
    return {b.formula(fmt::format("{} + {} * x1", scaled, number_text(beta)), {product, c[2]})};
  return {alpha == 1 ? product : b.formula(scaled, {product})};
}

Values matmul_op(Builder& b, const Call& c) {
  const Value &left = c.real(0), &right = c.real(1);
  require(left.rank() > 0 && right.rank() > 0, "its factors need axes");
  if (right.constant && right.rank() == 2)
    return {fully_connected(b, left, b.permute(right, {1, 0}), {})};
  if (const auto top = match_attention(b, c)) return {*top};
  // A vector is a row on the left and a column on the right, and that axis goes again.
  const Value top =
      b.layer("MatMul", {b.with_rank(left, std::max(left.rank(), 2)),
                         right.rank() == 1 ? b.reshape(right, {right.sizes[0], 1}) : right});
  Dims sizes = top.sizes;
  if (left.rank() == 1) sizes.erase(sizes.end() - 2);
  if (right.rank() == 1) sizes.pop_back();
  return {b.reshape(top, sizes)};
}

Values attention_op(Builder& b, const Call& c) {
  require(!c.has(4) && !c.has(5) && !c.has(6), "it has a cache of keys and values");
  require(c.number("softcap", 0) == 0, "it has a softcap");
  const auto by_heads = [&](const Value& x, const std::string& attribute) {
    if (x.rank() == 4) return x;
    const int64_t heads = c.integer(attribute, 0);
    require(x.rank() == 3 && heads > 0, "it needs 4 axes, or 3 and {}", attribute);
    return b.permute(b.reshape(x, {x.sizes[0], x.sizes[1], heads, x.sizes[2] / heads}),
                     {0, 2, 1, 3});
  };
  const Value q = by_heads(c.real(0), "q_num_heads"), k = by_heads(c.real(1), "kv_num_heads");
  Value mask = c.has(3) ? c[3] : Value();
  if (mask.whole) mask = b.formula("select(x, 0, -1/0)", {mask});
  const double scale = c.scalar("scale", SIZE_MAX).value_or(1 / std::sqrt(q.sizes[3]));
  require(scale != 0, "its scale is 0");
  const Value y = attention(b, q, k, by_heads(c.real(2), "kv_num_heads"), scale,
                            c.integer("is_causal", 0) != 0, mask);
  if (c[0].rank() == 4) return {y};
  return {b.reshape(b.permute(y, {0, 2, 1, 3}), {y.sizes[0], y.sizes[2], y.sizes[1] * y.sizes[3]})};
}

const OperatorType kProductOperators[] = {
    {"Gemm", "alpha,beta,transA,transB", gemm_op},
    {"MatMul", "", matmul_op},
    {"Attention",
     "is_causal,kv_num_heads,q_num_heads,qk_matmul_output_mode,scale,softcap,softmax_precision",
     attention_op}};

}  // namespace
}  // namespace cortado::framework::onnx
