// ReLU's gradient is g = dy where the forward output was positive, else 0. On its own it
// costs three passes over memory. These rules shrink it or move it into a neighbour.
#include "cortado/pool.hpp"
#include "graph/fusion/fusion.hpp"
#include "ops/conv/fused.hpp"
#include "ops/norm/mask.hpp"

namespace cortado {
namespace {

// The problem that made the activation gradient's y, changed to write a mask as well.
std::optional<Problem> with_mask(const Node& producer, const ActivationGradient& gradient,
                                 const Tensor& mask) {
  if (const auto* norm = producer.as<BatchNormForward>()) {
    if (norm->y != gradient.y || norm->activation != gradient.activation || norm->mask)
      return std::nullopt;
    BatchNormForward masking = *norm;
    masking.mask = mask;
    return masking;
  }
  const auto* conv = producer.as<ConvForward>();
  if (conv == nullptr || conv->activation != gradient.activation) return std::nullopt;
  return FusedConvForward{.conv = *conv, .mask = mask};
}

bool mask_in_data_gradient(Program& program, Node& node, const ActivationGradient& gradient,
                           const Tensor& mask) {
  if (program.only_reader(gradient.dy) != &node || program.is_external(gradient.g)) return false;
  Node* producer = program.writer(gradient.dy);
  const auto* conv = producer->as<ConvBackwardData>();
  if (conv == nullptr) return false;
  FusedConvBackwardData fused{.conv = *conv, .mask = mask};
  fused.conv.dx = gradient.g;
  return program.replace({producer, &node}, {fused}, "the activation's gradient");
}

bool mask_in_batch_norm(Program& program, Node& node, const ActivationGradient& gradient,
                        const Tensor& mask) {
  if (program.writer(gradient.g) != &node) return false;
  for (Node* sums_node : program.readers(gradient.g)) {
    const auto* old_sums = sums_node->as<BatchNormSums>();
    if (old_sums == nullptr || old_sums->dy != gradient.g || old_sums->x == gradient.g ||
        old_sums->mask || old_sums->g) {
      continue;
    }
    BatchNormSums sums = *old_sums;
    sums.dy = gradient.dy;
    sums.mask = mask;
    // If batch norm is g's only user, both of its kernels apply the mask and g is never stored.
    for (Node* backward_node : program.readers(gradient.g)) {
      const auto* old = backward_node->as<BatchNormBackward>();
      if (old == nullptr || old->dy != gradient.g || old->x == gradient.g || old->mask ||
          !program.read_only_by(gradient.g, {sums_node, backward_node})) {
        continue;
      }
      BatchNormBackward backward = *old;
      backward.dy = gradient.dy;
      backward.mask = mask;
      return program.replace({backward_node, sums_node, &node}, {sums, backward},
                             "the activation's gradient");
    }
    sums.g = gradient.g;
    return program.replace({sums_node, &node}, {sums}, "the activation's gradient");
  }
  return false;
}

}  // namespace

std::optional<ActivationGradient> as_activation_gradient(const Node& node) {
  const Assignment* assignment = single_assignment(&node);
  if (assignment == nullptr) return std::nullopt;
  const std::vector<Tensor> inputs = assignment->formula.tensors();
  if (inputs.size() != 2 || !same_type_and_sizes(inputs[0], assignment->y) ||
      !same_type_and_sizes(inputs[1], assignment->y)) {
    return std::nullopt;
  }
  for (const Activation activation : {Activation::relu, Activation::relu6}) {
    if (assignment->formula.same_as(
            formula::activation_gradient(activation, inputs[0], inputs[1]))) {
      return ActivationGradient{activation, inputs[0], inputs[1], assignment->y};
    }
  }
  return std::nullopt;
}

// Max pooling sends a gradient only to the winner, whose value is the pooled output. So the
// activation gradient can act on the pooled tensors, which are smaller, and the full-size y need
// not be kept. A bias's gradient moves with it.
bool activation_gradient_before_pooling(Program& program, Node& node) {
  const std::optional<ActivationGradient> gradient = as_activation_gradient(node);
  if (!gradient || program.only_reader(gradient->dy) != &node ||
      program.writer(gradient->y) == nullptr) {
    return false;
  }
  Node* backward_node = program.writer(gradient->dy);
  const auto* old = backward_node->as<PoolBackward>();
  const Node* forward_node = old == nullptr ? nullptr : program.writer(old->indices);
  const auto* forward = forward_node == nullptr ? nullptr : forward_node->as<PoolForward>();
  if (forward == nullptr || forward->x != gradient->y || old->geometry.mode != PoolMode::max ||
      program.writer(forward->y) == nullptr) {
    return false;
  }
  PoolBackward backward = *old;
  backward.dy = Tensor::like(old->dy);
  backward.dx = gradient->g;
  Nodes nodes = {backward_node, &node};
  std::vector<Problem> problems = {
      assign(backward.dy, formula::activation_gradient(gradient->activation, forward->y, old->dy)),
      backward};
  // An empty window's output is 0, so the activation gradient has already dropped its gradient.
  if (Node* bias_sum = find_channel_sum(program, gradient->g, gradient->g);
      bias_sum != nullptr && program.writer(gradient->g) == &node) {
    Reduce sum = *bias_sum->as<Reduce>();
    sum.formula = backward.dy;
    nodes.push_back(bias_sum);
    problems.emplace_back(sum);
  }
  return program.replace(nodes, problems, "the activation's gradient, before pooling");
}

// The kernel that applied the activation saves one bit an element, and a kernel that passes over
// the gradient anyway applies it.
bool activation_gradient_from_mask(Program& program, Node& node) {
  const std::optional<ActivationGradient> gradient = as_activation_gradient(node);
  Node* producer = gradient ? program.writer(gradient->y) : nullptr;
  if (producer == nullptr || gradient->y.rank() < 2 || gradient->y.sizes[1] % 8 != 0) return false;
  const Tensor mask = mask_for(gradient->y);
  const std::optional<Problem> masking = with_mask(*producer, *gradient, mask);
  if (!masking) return false;
  // Writing the mask must not push the producer off its engine.
  const Choice choice = program.estimate(*masking);
  if (!choice.declined.empty() || choice.engine != program.estimate(*producer).engine) return false;

  const Problem unchanged = producer->problem;
  program.edit(*producer, *masking);
  if (mask_in_data_gradient(program, node, *gradient, mask) ||
      mask_in_batch_norm(program, node, *gradient, mask)) {
    return true;
  }
  program.edit(*producer, unchanged);
  return false;
}

}  // namespace cortado
