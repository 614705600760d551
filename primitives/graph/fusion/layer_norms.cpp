// A layer norm holds a whole row in registers, so it can add a residual on the way.
#include "graph/fusion/fusion.hpp"
#include "graph/views.hpp"
#include "ops/group_norm/adding.hpp"

namespace cortado {
namespace {

// The node as y = a + b, in the sizes of `rows`, which shows the memory that it sees as `own`.
std::optional<Assignment> sum_in_rows(const Node& node, const Tensor& own, const Tensor& rows) {
  const Assignment* old = single_assignment(&node);
  if (old == nullptr || old->formula.function() != Function::add) return std::nullopt;
  for (const Expression& term : old->formula.arguments()) {
    if (!same_type_and_sizes(leaf(term), old->y)) return std::nullopt;
  }
  const std::optional<Problem> moved = realigned(node.problem, own, rows);
  return moved ? std::optional(moved->as<Pointwise>()->outputs[0]) : std::nullopt;
}

}  // namespace

bool add_in_layer_norm(Program& program, Node& node) {
  if (const auto* forward = node.as<GroupNormForward>()) {
    const Source source = source_of(program, forward->x);
    const auto sum = source.node == nullptr ? std::nullopt
                                            : sum_in_rows(*source.node, source.written, forward->x);
    if (!sum || !program.can_meet(*source.node, node)) return false;
    AddingNormForward fused{*forward, leaf(sum->formula.arguments()[1]), forward->x};
    fused.norm.x = leaf(sum->formula.arguments()[0]);
    return program.replace({&node, source.node}, {fused}, "the addition before it");
  }
  const auto* backward = node.as<GroupNormBackward>();
  const Nodes readers = backward == nullptr ? Nodes() : program.readers(backward->dx);
  if (readers.size() != 1 || !program.is_private(backward->dx) ||
      !program.can_meet(node, *readers[0]))
    return false;
  for (const Operand& operand : readers[0]->operands) {
    if (operand.access != Access::read ||
        source_of(program, operand.tensor).written != backward->dx)
      continue;
    const auto sum = sum_in_rows(*readers[0], operand.tensor, backward->dx);
    if (!sum) return false;
    const Tensor &a = leaf(sum->formula.arguments()[0]), &b = leaf(sum->formula.arguments()[1]);
    AddingNormBackward fused{*backward, a == backward->dx ? b : a};
    fused.norm.dx = sum->y;
    return fused.addend.buffer != backward->dx.buffer &&
           program.replace({&node, readers[0]}, {fused}, "the addition after it");
  }
  return false;
}

}  // namespace cortado
