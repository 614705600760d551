// ReLU's gradient is a gate: g = dy where the forward output was positive, else 0. On its own it
// costs three passes over memory. These rules shrink it or move it into a neighbour.
#include "ops/conv/fused.hpp"
#include "cortado/pool.hpp"
#include "graph/fusion/fusion.hpp"
#include "ops/norm/mask.hpp"

namespace cortado {
namespace {

// The problem that made the gate's y, changed to write a mask as well.
std::optional<Problem> with_mask(const Node& producer, const Gate& gate, const Tensor& mask) {
  if (const auto* norm = producer.as<BatchNormForward>()) {
    if (norm->y != gate.y || norm->activation != gate.activation || norm->mask) return std::nullopt;
    BatchNormForward masking = *norm;
    masking.mask = mask;
    return masking;
  }
  const auto* conv = producer.as<ConvForward>();
  if (conv == nullptr || conv->activation != gate.activation) return std::nullopt;
  return FusedConvForward{.conv = *conv, .mask = mask};
}

bool gate_in_data_gradient(Program& program, Node& node, const Gate& gate, const Tensor& mask) {
  if (program.only_reader(gate.dy) != &node || program.is_external(gate.g)) return false;
  Node* producer = program.writer(gate.dy);
  const auto* conv = producer->as<ConvBackwardData>();
  if (conv == nullptr) return false;
  FusedConvBackwardData fused{.conv = *conv, .mask = mask};
  fused.conv.dx = gate.g;
  return program.replace({producer, &node}, {fused}, "the activation's gradient");
}

bool gate_in_batch_norm(Program& program, Node& node, const Gate& gate, const Tensor& mask) {
  if (program.writer(gate.g) != &node) return false;
  for (Node* sums_node : program.readers(gate.g)) {
    const auto* old_sums = sums_node->as<BatchNormSums>();
    if (old_sums == nullptr || old_sums->dy != gate.g || old_sums->x == gate.g || old_sums->mask ||
        old_sums->g) {
      continue;
    }
    BatchNormSums sums = *old_sums;
    sums.dy = gate.dy;
    sums.mask = mask;
    // If batch norm is g's only user, both of its kernels apply the mask and g is never stored.
    for (Node* backward_node : program.readers(gate.g)) {
      const auto* old = backward_node->as<BatchNormBackward>();
      if (old == nullptr || old->dy != gate.g || old->x == gate.g || old->mask ||
          !program.read_only_by(gate.g, {sums_node, backward_node})) {
        continue;
      }
      BatchNormBackward backward = *old;
      backward.dy = gate.dy;
      backward.mask = mask;
      return program.replace({backward_node, sums_node, &node}, {sums, backward},
                             "the activation's gradient");
    }
    sums.g = gate.g;
    return program.replace({sums_node, &node}, {sums}, "the activation's gradient");
  }
  return false;
}

}  // namespace

std::optional<Gate> as_gate(const Node& node) {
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
      return Gate{activation, inputs[0], inputs[1], assignment->y};
    }
  }
  return std::nullopt;
}

// Max pooling sends a gradient only to the winner, whose value is the pooled output. So the gate
// can act on the pooled tensors, which are smaller, and the full-size y need not be kept. A bias's
// gradient moves with it.
bool gate_before_pooling(Program& program, Node& node) {
  const std::optional<Gate> gate = as_gate(node);
  if (!gate || program.only_reader(gate->dy) != &node || program.writer(gate->y) == nullptr) {
    return false;
  }
  Node* backward_node = program.writer(gate->dy);
  const auto* old = backward_node->as<PoolBackward>();
  const Node* forward_node = old == nullptr ? nullptr : program.writer(old->indices);
  const auto* forward = forward_node == nullptr ? nullptr : forward_node->as<PoolForward>();
  if (forward == nullptr || forward->x != gate->y || old->geometry.mode != PoolMode::max ||
      program.writer(forward->y) == nullptr) {
    return false;
  }
  PoolBackward backward = *old;
  backward.dy = Tensor::like(old->dy);
  backward.dx = gate->g;
  Nodes nodes = {backward_node, &node};
  std::vector<Problem> problems = {
      assign(backward.dy, formula::activation_gradient(gate->activation, forward->y, old->dy)),
      backward};
  // An empty window's output is 0, so the gate has already dropped its gradient.
  if (Node* bias_sum = find_channel_sum(program, gate->g, gate->g);
      bias_sum != nullptr && program.writer(gate->g) == &node) {
    Reduce sum = *bias_sum->as<Reduce>();
    sum.formula = backward.dy;
    nodes.push_back(bias_sum);
    problems.emplace_back(sum);
  }
  return program.replace(nodes, problems, "the activation's gradient, before pooling");
}

// The kernel that applied the activation saves one bit an element, and a kernel that passes over
// the gradient anyway applies it.
bool gate_by_mask(Program& program, Node& node) {
  const std::optional<Gate> gate = as_gate(node);
  Node* producer = gate ? program.writer(gate->y) : nullptr;
  if (producer == nullptr || gate->y.rank() < 2 || gate->y.sizes[1] % 8 != 0) return false;
  const Tensor mask = mask_for(gate->y);
  const std::optional<Problem> masking = with_mask(*producer, *gate, mask);
  if (!masking) return false;
  // Writing the mask must not push the producer off its engine.
  const Choice choice = program.estimate(*masking);
  if (!choice.declined.empty() || choice.engine != program.estimate(*producer).engine) return false;

  const Problem unchanged = producer->problem;
  program.edit(*producer, *masking);
  if (gate_in_data_gradient(program, node, *gate, mask) ||
      gate_in_batch_norm(program, node, *gate, mask)) {
    return true;
  }
  program.edit(*producer, unchanged);
  return false;
}

}  // namespace cortado
