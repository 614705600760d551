#include "graph/passes/canonical.hpp"

#include <algorithm>

#include "cortado/matmul.hpp"
#include "cortado/norm.hpp"
#include "formula/canonical.hpp"
#include "graph/fusion/fusion.hpp"
#include "graph/views.hpp"
#include "plan/operation.hpp"

namespace cortado {
namespace {

// Whether the operation can scale, shift, add to or activate its result.
bool has_epilogue(const Node& node) {
  return node.as<ConvForward>() || node.as<ConvBackwardData>() || node.as<Matmul>() ||
         node.as<BatchNormForward>();
}

// The input whose writer the formula should line up with: one with an epilogue if there is any,
// else another formula. Absent if it lines up with such a one already.
std::pair<Tensor, Source> anchor_of(const Program& program, const Assignment& assignment) {
  std::pair<Tensor, Source> best;
  std::tuple<bool, bool, int64_t> best_rank;
  for (const Tensor& input : assignment.formula.tensors()) {
    const Source source = input.sizes == assignment.y.sizes ? source_of(program, input) : Source();
    if (source.node == nullptr || !(has_epilogue(*source.node) || source.node->as<Pointwise>()))
      continue;
    const std::tuple rank(has_epilogue(*source.node), source.written == input,
                          source.node->position);
    if (best.first && rank <= best_rank) continue;
    best = {input, source};
    best_rank = rank;
  }
  return best.first == best.second.written ? std::pair<Tensor, Source>() : best;
}

// A formula takes the sizes of its input's writer, which moves a reshape or a permutation past it.
void move_views(Program& program, Node& node) {
  const Assignment* old = single_assignment(&node);
  if (old == nullptr || old->y.count() <= 1 || depends_on_position(old->formula)) return;
  const auto anchor = anchor_of(program, *old);
  // Batch norm's backward pass takes in the formula before it, in its own sizes.
  const auto takes_it_in = [&](const Node* reader) {
    return reader->as<BatchNormSums>() && reader->as<BatchNormSums>()->dy == old->y;
  };
  if (!anchor.first || std::ranges::any_of(program.readers(old->y), takes_it_in)) return;
  if (const auto moved = realigned(node.problem, anchor.first, anchor.second.written))
    program.edit(node, *moved);
}

// Whether the tensor holds one value for every reader: it is written once, or not at all.
bool is_settled(const Program& program, const Tensor& tensor, const Node& reader) {
  const Nodes writers = program.writers(tensor);
  return writers.empty() || (writers.size() == 1 && writers[0]->position < reader.position);
}

// A formula reads the source of a plain copy that nothing else needs, such as a change of layout.
void skip_copy(Program& program, Node& node) {
  const Assignment* old = single_assignment(&node);
  for (const Tensor& input : old == nullptr ? std::vector<Tensor>() : old->formula.tensors()) {
    Node* writer = program.only_reader(input) == &node ? program.writer(input) : nullptr;
    const Assignment* copy = single_assignment(writer);
    if (copy == nullptr || writer->part != node.part) continue;
    const Tensor from = leaf(copy->formula);
    if (!same_type_and_sizes(from, input) || !is_settled(program, from, *writer)) continue;
    const Expression formula =
        old->formula.substitute([&](const Tensor& read) { return read == input ? from : read; });
    program.edit(node, assign(old->y, formula));
    program.erase(*writer);
    move_views(program, node);
    return skip_copy(program, node);
  }
}

// A formula whose result is copied into another layout writes that layout itself.
void adopt_layout(Program& program, Node& node) {
  const Assignment* copy = single_assignment(&node);
  if (copy != nullptr && leaf(copy->formula) && program.writer(copy->y) == &node &&
      single_assignment(program.writer(leaf(copy->formula))) != nullptr)
    write_copy_in_place(program, node);
}

void spell_formulas(Program& program, Node& node) {
  Problem problem = node.problem;
  if (auto* pointwise = problem.as<Pointwise>()) {
    for (Assignment& output : pointwise->outputs) output.formula = canonical(output.formula);
  } else if (auto* reduce = problem.as<Reduce>()) {
    const Expression formula = canonical(reduce->formula);
    if (formula.tensors().size() < reduce->formula.tensors().size())
      return;  // they gave it its sizes
    reduce->formula = formula;
  } else {
    return;
  }
  program.edit(node, problem);
}

// The part of a formula that comes before its last stage of an epilogue: an activation, or the
// addition of a tensor.
std::optional<Expression> before_last_stage(const Expression& e) {
  if (e.arguments().size() != 2) return std::nullopt;
  const Expression& first = e.arguments()[0];
  if (e.function() == Function::add && leaf(e.arguments()[1])) return first;
  if (e.same_as(formula::activate(Activation::relu, first))) return first;
  if (first.arguments().size() == 2 &&
      e.same_as(formula::activate(Activation::relu6, first.arguments()[0])))
    return first.arguments()[0];
  return std::nullopt;
}

// Whether the formula is nothing but such stages, on a result that only this node reads.
bool is_epilogue(const Program& program, const Node& node, const Expression& e) {
  const auto is_result = [&](const Expression& part) {
    return leaf(part) && program.only_reader(leaf(part)) == &node &&
           has_epilogue(*program.writer(leaf(part))) &&
           same_type_and_sizes(leaf(part), single_assignment(&node)->y);
  };
  const bool on_tensors = (e.function() == Function::add || e.function() == Function::multiply) &&
                          leaf(e.arguments()[0]) && leaf(e.arguments()[1]);
  if (on_tensors) return std::ranges::any_of(e.arguments(), is_result);
  const std::optional<Expression> inner = before_last_stage(e);
  return inner ? is_epilogue(program, node, *inner) : is_result(e);
}

// Names the work that a node does, whatever its outputs are called. Empty if it cannot be shared.
std::string work_of(const Program& program, const Node& node) {
  std::string text;
  bool reads = false;
  for (const auto& [name, tensor, access] : node.operands) {
    const auto is_call = [](const Node* reader) { return reader->as<Call>() != nullptr; };
    const bool fixed = access == Access::read
                           ? is_settled(program, tensor, node)
                           : program.is_private(tensor) && program.writer(tensor) == &node &&
                                 std::ranges::none_of(program.readers(tensor), is_call);
    if (!fixed) return "";
    reads |= access == Access::read;
    text += std::to_string(access == Access::read ? tensor.buffer : 0) + "+" +
            std::to_string(tensor.offset) + " ";
  }
  if (!reads || node.as<Call>()) return "";
  return text + node.problem.name() + " in part " + std::to_string(node.part);
}

bool same_work(const Node& a, const Node& b) {
  const auto *first = a.as<Pointwise>(), *second = b.as<Pointwise>();
  const auto same_output = [](const Assignment& x, const Assignment& y) {
    return same_type_and_sizes(x.y, y.y) && x.y.strides == y.y.strides &&
           x.formula.same_as(y.formula);
  };
  if (first != nullptr) return std::ranges::equal(first->outputs, second->outputs, same_output);
  return a.problem.to_string() == b.problem.to_string();
}

using EarlierWork = std::unordered_map<std::string, Nodes>;

// The readers of a node that repeats an earlier one read that one's results instead.
void share_work(Program& program, Node& node, EarlierWork& earlier) {
  const std::string work = work_of(program, node);
  if (work.empty()) return;
  Nodes& candidates = earlier[work];
  const auto twin =
      std::ranges::find_if(candidates, [&](const Node* other) { return same_work(*other, node); });
  if (twin == candidates.end()) return candidates.push_back(&node);
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (node.operands[i].access == Access::read) continue;
    const Tensor own = node.operands[i].tensor;
    for (Node* reader : program.readers(own)) {
      program.edit(*reader, map_operands(reader->problem, [&](Tensor tensor, Access /*access*/) {
        if (tensor.buffer == own.buffer) tensor.buffer = (*twin)->operands[i].tensor.buffer;
        return tensor;
      }));
    }
  }
  for (const std::string& label : node.labels) {
    if (std::ranges::count((*twin)->labels, label) == 0) (*twin)->labels.push_back(label);
  }
  program.erase(node);
}

}  // namespace

bool split_stages(Program& program, Node& node) {
  const Assignment* old = single_assignment(&node);
  const std::optional<Expression> inner =
      old == nullptr ? std::nullopt : before_last_stage(old->formula);
  if (!inner || leaf(*inner) || !is_epilogue(program, node, *inner)) return false;
  const Tensor between = Tensor::like(old->y);
  Node first = node_for(node, assign(between, *inner));
  const Expression last =
      old->formula.function() == Function::add
          ? between + old->formula.arguments()[1]
          : formula::activate(
                old->formula.function() == Function::max ? Activation::relu : Activation::relu6,
                between);
  program.edit(node, assign(old->y, canonical(last)));
  split_stages(program, program.insert(&node, std::move(first)));
  return true;
}

void make_canonical(Program& program) {
  for (Node* node : program.nodes()) {
    spell_formulas(program, *node);
    move_views(program, *node);
    skip_copy(program, *node);
  }
  EarlierWork earlier;
  for (Node* node : program.nodes()) {
    spell_formulas(program, *node);  // its tensors may have changed, and so their order
    share_work(program, *node, earlier);
  }
  for (Node* node : program.nodes()) adopt_layout(program, *node);
}

}  // namespace cortado
