// Batch norm is bound by memory traffic, so each of these rules saves it a pass over a tensor.
#include <utility>

#include "graph/fusion/fusion.hpp"
#include "graph/views.hpp"
#include "ops/conv/fused.hpp"
#include "ops/matmul/as_convolution.hpp"
#include "ops/pool/normalized_pool.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

// The x^ that a forward node made from the same input and statistics, with nothing applied to it.
Tensor normalized_input(const Program& program, const BatchNormBackward& backward) {
  for (const Node* reader : program.readers(backward.x)) {
    const auto* f = reader->as<BatchNormForward>();
    if (f != nullptr && f->x == backward.x && f->mean == backward.mean &&
        f->variance == backward.variance && f->epsilon == backward.epsilon && !f->scale &&
        !f->shift && !f->addend && f->activation == Activation::none &&
        program.writer(f->y) == reader) {
      return f->y;
    }
  }
  return {};
}

}  // namespace

// Recorded apart, a scale's gradient takes sum(g) and sum(g * x^) and passes g * scale on to batch
// norm, which takes the same two sums of that. The scale factors out, so one pair serves both.
bool absorb_scale_gradient(Program& program, Node& node) {
  const auto* old_backward = node.as<BatchNormBackward>();
  if (old_backward == nullptr || old_backward->scale || old_backward->mask) return false;
  BatchNormBackward backward = *old_backward;
  Node* sums_node = program.writer(backward.dshift);
  Node* product_node = program.writer(backward.dy);
  const auto* old_sums = sums_node == nullptr ? nullptr : sums_node->as<BatchNormSums>();
  const Assignment* product = single_assignment(product_node);
  if (old_sums == nullptr || old_sums->dy != backward.dy || old_sums->x != backward.x ||
      old_sums->dscale != backward.dscale || old_sums->mean != backward.mean ||
      old_sums->variance != backward.variance || old_sums->epsilon != backward.epsilon ||
      old_sums->mask || old_sums->g || product == nullptr ||
      product->formula.function() != Function::multiply ||
      !program.read_only_by(backward.dy, {&node, sums_node}) ||
      !program.read_only_by(backward.dscale, {&node}) ||
      !program.read_only_by(backward.dshift, {&node})) {
    return false;
  }
  const Tensor g = leaf(product->formula.arguments()[0]);
  backward.scale = per_channel(leaf(product->formula.arguments()[1]), backward.x);
  if (!backward.scale || !same_type_and_sizes(g, backward.x)) return false;

  const Tensor normalized = normalized_input(program, backward);
  Node* scale_sum = normalized ? find_channel_sum(program, g, g * normalized) : nullptr;
  Node* shift_sum = find_channel_sum(program, g, g);
  std::vector<Problem> then;
  BatchNormSums sums = *old_sums;
  sums.dy = backward.dy = g;
  sums.dscale = backward.dscale = channel_sum_target(scale_sum, g.sizes[1], then);
  sums.dshift = backward.dshift = channel_sum_target(shift_sum, g.sizes[1], then);
  then.insert(then.begin(), {sums, backward});
  Nodes old = {&node, sums_node, product_node, scale_sum, shift_sum};
  std::erase(old, nullptr);
  return program.replace(old, then, "the scale's gradient");
}

// With fixed statistics batch norm is linear, so it can scale the filter instead of the output.
bool fold_norm_into_filter(Program& program, Node& node) {
  const auto* old = node.as<ConvForward>();
  if (old == nullptr || old->addend || old->activation != Activation::none) return false;
  Node* norm_node = program.only_reader(old->y);
  const auto* norm = norm_node == nullptr ? nullptr : norm_node->as<BatchNormForward>();
  if (norm == nullptr || norm->x != old->y || norm->addend == old->y || norm->mask) return false;

  const Expression centred = old->bias ? old->bias - norm->mean : -Expression(norm->mean);
  const Expression bias = centred * gain(*norm);
  ConvForward conv = *old;
  conv.w = Tensor::like(old->w);
  conv.bias = Tensor::like(norm->mean);
  conv.y = norm->y;
  conv.addend = norm->addend;
  conv.activation = norm->activation;
  return program.replace({&node, norm_node},
                         {assign(conv.w, old->w * along(gain(*norm), 0, old->w.rank())),
                          assign(conv.bias, norm->shift ? bias + norm->shift : bias), conv},
                         "batch norm into the filter");
}

// A stem's batch norm and activation move behind its max pooling. It starts from what
// activation_gradient_before_pooling() leaves: ReLU's gradient, pooling's gradient, the sums, batch
// norm's gradient.
bool normalize_after_pooling(Program& program, Node& node) {
  const std::string what = "batch norm and pooling";
  const auto* pool = node.as<PoolForward>();
  if (pool == nullptr || program.only_reader(pool->x) != &node) return false;
  Node* norm_node = program.writer(pool->x);
  const auto* norm = norm_node->as<BatchNormForward>();
  if (norm == nullptr || norm->addend || norm->mask || pool->geometry.mode != PoolMode::max)
    return false;
  BatchNormForward pooled_norm = *norm;
  pooled_norm.x = Tensor::like(pool->y);
  pooled_norm.y = pool->y;
  const std::vector<Problem> forward = {
      PoolWinners{norm->x, norm->scale, pooled_norm.x, pool->indices, pool->geometry}, pooled_norm};
  const Nodes spreaders = pool->indices ? program.readers(pool->indices) : Nodes{};
  if (spreaders.empty()) return program.replace({norm_node, &node}, forward, what);

  const auto* spread = spreaders[0]->as<PoolBackward>();
  if (spreaders.size() != 1 || spread == nullptr || program.writer(spread->dx) != spreaders[0] ||
      spread->indices != pool->indices) {
    return false;
  }
  const Nodes users = program.readers(spread->dx);
  if (users.size() != 2 || !program.read_only_by(spread->dx, users)) return false;
  const auto* old_sums = users[0]->as<BatchNormSums>();
  const auto* old = users[1]->as<BatchNormBackward>();
  if (old_sums == nullptr || old == nullptr || old_sums->x != norm->x || old->x != norm->x ||
      old_sums->mask || old_sums->g || old->mask) {
    return false;
  }
  BatchNormSums sums = *old_sums;
  sums.x = pooled_norm.x;
  sums.dy = spread->dy;
  const NormalizedPoolBackward backward{old->x,        spread->dy,  pool->indices, old->mean,
                                        old->variance, old->dscale, old->dshift,   old->dx,
                                        old->epsilon,  old->scale,  pool->geometry};
  return program.can_replace({norm_node, &node}, forward, what) &&
         program.replace({users[1], users[0], spreaders[0]}, {sums, backward}, what) &&
         program.replace({norm_node, &node}, forward, what);
}

// Batch norm that adds a convolution's result: the convolution can add batch norm's instead.
// Folding the mean into the bias costs less than the rounding of a 16-bit x, or of TF32.
bool normalize_addend_in_convolution(Program& program, Node& node) {
  const auto* norm = node.as<BatchNormForward>();
  if (norm == nullptr || !norm->addend || norm->addend == norm->x ||
      program.only_reader(norm->addend) != &node || may_overlap(norm->y, norm->x)) {
    return false;
  }
  Node* producer = program.writer(norm->addend);
  const auto* conv = producer->as<ConvForward>();
  if (conv == nullptr || conv->addend || conv->activation != Activation::none ||
      (norm->x.type == DataType::f32 && conv->math == Math::exact) || may_overlap(norm->y, conv->x))
    return false;

  FusedConvForward fused{
      .conv = *conv, .mask = norm->mask, .addend_scale = Tensor::like(norm->mean)};
  fused.conv.y = norm->y;
  fused.conv.bias = Tensor::like(norm->mean);
  fused.conv.addend = norm->x;
  fused.conv.activation = norm->activation;
  const Expression factor = gain(*norm);
  Expression bias = -(factor * norm->mean);
  for (const Tensor& term : {norm->shift, conv->bias}) {
    if (term) bias = bias + term;
  }
  return program.replace(
      {producer, &node},
      {Pointwise{{{fused.addend_scale, factor}, {fused.conv.bias, bias}}}, fused},
      "the batch norm that it is added to");
}

bool take_moments_in_convolution(Program& program, Node& node) {
  const auto* moments = node.as<Moments>();
  Node* producer = moments == nullptr ? nullptr : program.writer(moments->x);
  if (producer == nullptr) return false;
  FusedConvForward fused;
  if (const auto* plain = producer->as<ConvForward>()) {
    fused.conv = *plain;
  } else if (const auto* other = producer->as<FusedConvForward>();
             other && other->formulas.any() && !other->mean) {
    fused = *other;
  }
  if (fused.conv.y != moments->x) return false;
  fused.mean = moments->mean;
  fused.variance = moments->variance;
  return program.replace({producer, &node}, {fused}, "the batch statistics");
}

// Batch norm's two backward sums, or a bias's one.
bool take_sums_in_data_gradient(Program& program, Node& node) {
  FusedConvBackwardData fused;
  if (const auto* plain = node.as<ConvBackwardData>()) {
    fused.conv = *plain;
  } else if (const auto* masked = node.as<FusedConvBackwardData>(); masked && !masked->dshift) {
    fused = *masked;
  } else {
    return false;
  }
  const Tensor dx = fused.conv.dx;
  if (program.writer(dx) != &node) return false;

  for (Node* reader : program.readers(dx)) {
    const auto* sums = reader->as<BatchNormSums>();
    if (sums == nullptr || sums->dy != dx || sums->x == dx || sums->mask || sums->g) continue;
    fused.x = sums->x;
    fused.mean = sums->mean;
    fused.variance = sums->variance;
    fused.epsilon = sums->epsilon;
    fused.dscale = sums->dscale;
    fused.dshift = sums->dshift;
    return program.replace({&node, reader}, {fused}, "batch norm's backward sums");
  }
  // The bias may be that of one part of a concatenation.
  for (const Node* reader : program.readers(dx)) {
    if (reader->as<Reduce>() == nullptr) continue;
    const Tensor part = leaf(reader->as<Reduce>()->formula);
    const std::optional<int64_t> first = first_channel(part, dx);
    Node* bias_sum = first ? find_channel_sum(program, part, part) : nullptr;
    if (bias_sum == nullptr) continue;
    std::vector<Problem> then;
    fused.dshift = channel_sum_target(bias_sum, dx.sizes[1], then, *first);
    then.insert(then.begin(), fused);
    return program.replace({&node, bias_sum}, then, "the bias's gradient");
  }
  return false;
}

// A 1x1 weight gradient waits for memory, so its tensor cores have time to sum dy as well. A
// depthwise one has each element of dy in a register anyway.
bool take_sums_in_weight_gradient(Program& program, Node& node) {
  const Problem problem = as_convolution(node.problem).value_or(node.problem);
  const auto* conv = problem.as<ConvBackwardFilter>();
  if (conv == nullptr) return false;
  if (const ConvShape shape = conv_shape(*conv); shape.taps() != 1 && shape.groups != shape.k)
    return false;
  const auto* matmul = node.as<Matmul>();
  const Tensor dy = matmul != nullptr ? matmul->a.transpose(0, 1) : conv->dy;
  Node* sum_node = find_channel_sum(program, dy, dy);
  if (sum_node == nullptr || program.writers(dy).size() > 1 || (matmul && dy.rank() != 2))
    return false;
  const Reduce& sum = *sum_node->as<Reduce>();
  if (sum.alpha != conv->alpha || sum.beta != 0) return false;
  return program.replace({&node, sum_node},
                         {FusedConvBackwardFilter{*conv, per_channel(sum.y, dy)}},
                         "the sums of its channels");
}

std::optional<NormalizingConvBackwardFilter> normalizing(const BatchNormForward& norm,
                                                         const Node& reader) {
  const auto* gradient = reader.as<FusedConvBackwardFilter>();
  if (gradient == nullptr || gradient->conv.x != norm.y || gradient->conv.beta != 0 ||
      !gradient->dshift || gradient->formulas.any() || norm.addend || may_overlap(norm.x, norm.y)) {
    return std::nullopt;
  }
  ConvBackwardFilter conv = gradient->conv;
  const float alpha = std::exchange(conv.alpha, 1);
  if (!is_matrix_product(ConvTask(conv))) return std::nullopt;
  return NormalizingConvBackwardFilter{
      norm, conv.dy == norm.y ? Tensor{} : conv.dy, conv.dw, gradient->dshift, alpha, conv.math};
}

// skip_expanded_output() multiplies batch norm's result by itself as soon as it is made.
bool normalize_in_self_product(Program& program, Node& node) {
  const auto* norm = node.as<BatchNormForward>();
  if (norm == nullptr || program.writer(norm->y) != &node) return false;
  for (Node* reader : program.readers(norm->y)) {
    if (const auto fused = normalizing(*norm, *reader); fused && !fused->dy)
      return program.replace({&node, reader}, {*fused}, "the covariance of its result");
  }
  return false;
}

}  // namespace cortado
