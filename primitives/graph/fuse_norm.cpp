// Batch norm is bound by memory traffic, so each of these rules saves it a pass over a tensor.
#include "conv/fused.hpp"
#include "graph/fusion.hpp"
#include "norm/mask.hpp"
#include "pool/normalized_pool.hpp"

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

  const auto factor = [&](int rank) {
    const Expression inverse = formula::rsqrt(norm->variance.along(0, rank) + norm->epsilon);
    return norm->scale ? inverse * norm->scale.along(0, rank) : inverse;
  };
  const Expression centred = old->bias ? old->bias - norm->mean : -Expression(norm->mean);
  ConvForward conv = *old;
  conv.w = Tensor::like(old->w);
  conv.bias = Tensor::like(norm->mean);
  conv.y = norm->y;
  conv.addend = norm->addend;
  conv.activation = norm->activation;
  return program.replace(
      {&node, norm_node},
      {assign(conv.w, old->w * factor(old->w.rank())),
       assign(conv.bias, norm->shift ? centred * factor(1) + norm->shift : centred * factor(1)),
       conv},
      "batch norm into the filter");
}

// A stem's batch norm, activation and max pooling become one kernel each way. It starts from what
// gate_before_pooling() leaves: gate, pooling's gradient, the sums, batch norm's gradient.
bool normalize_while_pooling(Program& program, Node& node) {
  const std::string what = "batch norm and pooling";
  const auto* pool = node.as<PoolForward>();
  if (pool == nullptr || program.only_reader(pool->x) != &node) return false;
  Node* norm_node = program.writer(pool->x);
  const auto* norm = norm_node->as<BatchNormForward>();
  if (norm == nullptr || norm->addend || norm->mask || pool->geometry.mode != PoolMode::max)
    return false;
  NormalizedPoolForward forward{norm->x,     norm->mean,       norm->variance,
                                pool->y,     norm->epsilon,    norm->scale,
                                norm->shift, norm->activation, pool->geometry};
  if (!pool->indices || program.read_only_by(pool->indices, {})) {
    return program.replace({norm_node, &node}, {forward}, what);
  }

  Node* spread_node = program.only_reader(pool->indices);
  const auto* spread = spread_node == nullptr ? nullptr : spread_node->as<PoolBackward>();
  if (spread == nullptr || program.only_reader(spread->dy) != spread_node ||
      program.writer(spread->dx) != spread_node || pool->y.sizes[1] % 8 != 0) {
    return false;
  }
  Node* gate_node = program.writer(spread->dy);
  const std::optional<Gate> gate = as_gate(*gate_node);
  const Nodes users = program.readers(spread->dx);
  if (!gate || gate->y != pool->y || gate->activation != norm->activation || users.size() != 2 ||
      !program.read_only_by(spread->dx, users)) {
    return false;
  }
  const auto* old_sums = users[0]->as<BatchNormSums>();
  const auto* old = users[1]->as<BatchNormBackward>();
  if (old_sums == nullptr || old == nullptr || old_sums->x != norm->x || old->x != norm->x ||
      old_sums->mask || old_sums->g || old->mask) {
    return false;
  }
  forward.indices = pool->indices;
  forward.winners = Tensor::like(pool->y);
  forward.mask = mask_for(pool->y);
  BatchNormSums sums = *old_sums;
  sums.x = forward.winners;
  sums.dy = gate->dy;
  sums.mask = forward.mask;
  const NormalizedPoolBackward backward{old->x,        gate->dy,    pool->indices, old->mean,
                                        old->variance, old->dscale, old->dshift,   old->dx,
                                        old->epsilon,  old->scale,  pool->geometry};
  return program.can_replace({norm_node, &node}, {forward}, what) &&
         program.replace({users[1], users[0], spread_node, gate_node}, {sums, backward}, what) &&
         program.replace({norm_node, &node}, {forward}, what);
}

bool take_moments_in_convolution(Program& program, Node& node) {
  const auto* moments = node.as<Moments>();
  Node* producer = moments == nullptr ? nullptr : program.writer(moments->x);
  const auto* conv = producer == nullptr ? nullptr : producer->as<ConvForward>();
  if (conv == nullptr) return false;
  return program.replace(
      {producer, &node},
      {FusedConvForward{.conv = *conv, .mean = moments->mean, .variance = moments->variance}},
      "the batch statistics");
}

// Batch norm's two backward sums, or a bias's one.
bool take_sums_in_data_gradient(Program& program, Node& node) {
  FusedConvBackwardData fused;
  if (const auto* plain = node.as<ConvBackwardData>()) {
    fused.conv = *plain;
  } else if (const auto* gated = node.as<FusedConvBackwardData>(); gated && !gated->dshift) {
    fused = *gated;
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
  Node* bias_sum = find_channel_sum(program, dx, dx);
  if (bias_sum == nullptr) return false;
  std::vector<Problem> then;
  fused.dshift = channel_sum_target(bias_sum, dx.sizes[1], then);
  then.insert(then.begin(), fused);
  return program.replace({&node, bias_sum}, then, "the bias's gradient");
}

}  // namespace cortado
