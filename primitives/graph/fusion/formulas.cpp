// Rules for the formulas that no other operation took in.
#include <algorithm>

#include "formula/canonical.hpp"
#include "graph/fusion/fusion.hpp"
#include "plan/operation.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

// Past this many nodes a merged formula is bound by arithmetic, and slow to compile.
constexpr int kMaxFormulaSize = 400;
constexpr size_t kMaxMergedOperands = 12;

// Counts the formula as a tree, and stops once the budget is spent.
bool fits(const Expression& formula, int& budget) {
  if (--budget < 0) return false;
  return std::ranges::all_of(formula.arguments(),
                             [&](const Expression& argument) { return fits(argument, budget); });
}

bool is_small(const Problem& problem, const std::vector<Assignment>& assignments) {
  int budget = kMaxFormulaSize;
  return problem.operands().size() <= kMaxMergedOperands &&
         std::ranges::all_of(assignments,
                             [&](const Assignment& a) { return fits(a.formula, budget); });
}

// In one pass, an element may be read and written only by the same thread: through the same view.
bool aliases_safely(const Problem& problem) {
  const std::vector<Operand> operands = problem.operands();
  for (const Operand& output : operands) {
    for (const Operand& other : operands) {
      if (output.access == Access::read || &other == &output) continue;
      const bool in_place = other.access == Access::read && other.tensor == output.tensor &&
                            problem.as<Pointwise>() != nullptr;
      if (!in_place && may_overlap(output.tensor, other.tensor)) return false;
    }
  }
  return true;
}

// True if the consumer reads the producer's results only through the views that they were written
// through. Conversion to an integer is part of a formula's meaning, so those stay stored.
bool can_inline(const Pointwise& producer, const Node& consumer) {
  for (const Operand& operand : consumer.operands) {
    for (const Assignment& output : producer.outputs) {
      if (!may_overlap(operand.tensor, output.y)) continue;
      if (operand.access != Access::read || operand.tensor != output.y ||
          !is_floating(output.y.type)) {
        return false;
      }
    }
  }
  return true;
}

Expression inlined(const Expression& formula, const Pointwise& producer) {
  return formula.substitute([&](const Tensor& input) {
    const auto found = std::ranges::find(producer.outputs, input, &Assignment::y);
    return found == producer.outputs.end() ? Expression(input) : found->formula;
  });
}

// The sizes over which a Reduce runs its formula.
Dims domain(const Reduce& reduce) {
  Dims sizes;
  for (const Operand& operand : Problem(reduce).operands()) {
    if (operand.tensor.count() == 1) continue;
    sizes.resize(std::max(sizes.size(), operand.tensor.sizes.size()), 1);
    for (int axis = 0; axis < operand.tensor.rank(); ++axis) {
      if (sizes[axis] == 1) sizes[axis] = operand.tensor.sizes[axis];
    }
  }
  return sizes;
}

bool merge_into(Program& program, Node& producer_node, Node& node) {
  const Pointwise& producer = *producer_node.as<Pointwise>();
  int budget = kMaxFormulaSize;
  const bool modest = std::ranges::all_of(
      producer.outputs, [&](const Assignment& output) { return fits(output.formula, budget); });
  if (!modest || !can_inline(producer, node)) return false;
  std::vector<Assignment> still_needed = producer.outputs;
  std::erase_if(still_needed,
                [&](const Assignment& a) { return program.read_only_by(a.y, {&node}); });
  const bool positional = std::ranges::any_of(producer.outputs, [](const Assignment& output) {
    return depends_on_position(output.formula);
  });

  if (const auto* old = node.as<Reduce>()) {
    Reduce reduce = *old;
    reduce.formula = inlined(old->formula, producer);
    return still_needed.empty() && is_small(reduce, {{reduce.y, reduce.formula}}) &&
           domain(reduce) == domain(*old) && aliases_safely(reduce) &&
           (!positional || domain(reduce) == producer.outputs[0].y.sizes) &&
           program.replace({&node, &producer_node}, {reduce}, "formulas");
  }
  const Pointwise& consumer = *node.as<Pointwise>();
  // A smaller producer would be evaluated again for each element that it is broadcast to.
  if (consumer.outputs[0].y.sizes != producer.outputs[0].y.sizes) return false;
  Pointwise merged{still_needed};
  for (const auto& [y, formula] : consumer.outputs) {
    merged.outputs.push_back({y, inlined(formula, producer)});
  }
  return is_small(merged, merged.outputs) && aliases_safely(merged) &&
         program.replace({&producer_node, &node}, {merged}, "formulas");
}

// The same elements as `view`, which shows a part of `from`'s buffer, once `from` lives at `to`.
std::optional<Tensor> moved_view(const Tensor& view, const Tensor& from, const Tensor& to) {
  if (view == from) return to;
  if (view.type != from.type || view.strides != from.strides || view.offset < from.offset) {
    return std::nullopt;
  }
  // A slice: find where it starts along each axis, from the outermost in.
  std::vector<int> axes(from.rank());
  for (int axis = 0; axis < from.rank(); ++axis) axes[axis] = axis;
  std::ranges::sort(axes, std::greater(), [&](int axis) { return from.strides[axis]; });
  Tensor moved = to;
  int64_t rest = view.offset - from.offset;
  for (const int axis : axes) {
    const int64_t first = from.sizes[axis] > 1 ? rest / from.strides[axis] : 0;
    rest -= first * from.strides[axis];
    if (first + view.sizes[axis] > from.sizes[axis]) return std::nullopt;
    moved = moved.slice(axis, first, view.sizes[axis]);
  }
  return rest == 0 ? std::optional(moved) : std::nullopt;
}

}  // namespace

// A plain copy, as into one slice of a concatenation, goes away if its source is written straight
// to where the copy would put it.
bool write_copy_in_place(Program& program, Node& node) {
  const Assignment* copy = single_assignment(&node);
  if (copy == nullptr) return false;
  const Tensor from = leaf(copy->formula);
  const Tensor to = copy->y;
  if (!same_type_and_sizes(from, to) || from.buffer == to.buffer || !program.is_private(from) ||
      program.is_external(to) || overlaps_itself(from)) {
    return false;
  }
  // The destination must hold this one value all along, and the source must be final by now.
  for (const Node* other : program.writers(to)) {
    for (const Operand& operand : other->operands) {
      if (other != &node && operand.access != Access::read && may_overlap(operand.tensor, to))
        return false;
    }
  }
  Nodes users = program.writers(from);
  if (users.empty() || users.back()->position > node.position) return false;
  for (Node* reader : program.readers(from)) {
    if (reader != &node && std::ranges::find(users, reader) == users.end()) users.push_back(reader);
  }

  std::vector<Problem> moved;
  double gain = program.estimate(node).seconds;
  for (Node* user : users) {
    bool possible = user->as<Call>() == nullptr;  // its function has the old tensor's name
    moved.push_back(map_operands(user->problem, [&](const Tensor& tensor, Access /*access*/) {
      if (tensor.buffer != from.buffer) return tensor;
      const std::optional<Tensor> view = moved_view(tensor, from, to);
      possible = possible && view;
      return view.value_or(tensor);
    }));
    if (!possible) return false;
    try {
      const Choice choice = program.estimate(moved.back());
      if (!choice.declined.empty()) return false;
      gain += program.estimate(*user).seconds - choice.seconds;
    } catch (const Error&) {
      return false;  // the operation does not take the new strides
    }
  }
  if (gain < 0) return false;
  for (size_t i = 0; i < users.size(); ++i) program.edit(*users[i], moved[i]);
  users[0]->fusions.push_back("the copy that " + node.labels[0] + " would make");
  program.erase(node);
  return true;
}

// Puts a Pointwise's formulas into the Pointwise or Reduce that reads its results.
bool merge_formulas(Program& program, Node& node) {
  if (node.as<Pointwise>() == nullptr && node.as<Reduce>() == nullptr) return false;
  for (const Operand& input : node.operands) {
    Node* producer = input.access == Access::read ? program.writer(input.tensor) : nullptr;
    if (producer == nullptr || producer == &node || producer->as<Pointwise>() == nullptr) continue;
    if (merge_into(program, *producer, node)) return true;
  }
  return false;
}

}  // namespace cortado
