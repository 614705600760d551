#include "formula/loop_nest.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "formula/walks.hpp"
#include "plan/checks.hpp"

namespace cortado::pointwise {
namespace {

// The tensors that a formula reads element by element, which leaves out the keys of uniform().
void collect_inputs(const Expression& e, std::set<const void*>& seen, std::vector<Tensor>& inputs) {
  if (e.function() == Function::tensor) inputs.push_back(e.tensor());
  if (e.function() == Function::uniform || e.arguments().empty()) return;
  if (!seen.insert(identity(e)).second) return;
  for (const Expression& argument : e.arguments()) collect_inputs(argument, seen, inputs);
}

Dims broadcast_strides(const Tensor& tensor, const Dims& sizes) {
  require(static_cast<bool>(tensor), "a formula reads a tensor that is absent");
  Dims strides(sizes.size());
  if (tensor.count() == 1) return strides;
  require(tensor.sizes.size() == sizes.size(),
          "a tensor of {} does not have the rank of {}; add axes of size 1 with Tensor::along",
          to_string(tensor.sizes), to_string(sizes));
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (tensor.sizes[axis] == 1) continue;
    require(tensor.sizes[axis] == sizes[axis],
            "a tensor of {} does not broadcast to {}: axis {} must be {} or 1",
            to_string(tensor.sizes), to_string(sizes), axis, sizes[axis]);
    strides[axis] = tensor.strides[axis];
  }
  return strides;
}

// Appends formulas to a nest whose loops are still the logical axes.
class Flattener {
 public:
  explicit Flattener(LoopNest& nest) : nest_(nest), outputs_(nest.cursors.size()) {}

  int add(const Expression& e) {
    if (e.arguments().empty()) return intern(translate(e));
    const auto known = done_.find(identity(e));
    if (known != done_.end()) return known->second;
    const int result = intern(translate(e));
    return done_[identity(e)] = result;
  }

 private:
  Instruction translate(const Expression& e) {
    const Dims& sizes = nest_.sizes;
    Instruction instruction{.function = e.function()};
    if (e.function() == Function::constant) {
      instruction.constant = e.constant();
    } else if (e.function() == Function::tensor) {
      instruction.cursor = cursor({e.tensor(), broadcast_strides(e.tensor(), sizes)});
    } else if (e.function() == Function::index) {
      require(e.number() >= 0 && e.number() < std::ssize(sizes), "index({}) names no axis of {}",
              e.number(), to_string(sizes));
      Dims strides(sizes.size());
      strides[e.number()] = 1;
      instruction.cursor = cursor({{}, strides});
    } else if (e.function() == Function::uniform) {
      const Expression& key = e.arguments()[0];
      require(key.function() == Function::tensor, "the key of uniform() must be a tensor");
      require_tensor("the key of uniform()", key.tensor(), DataType::i32, {4});
      instruction.key = key.tensor();
      instruction.salt = e.number();
      instruction.cursor = cursor({{}, Tensor::packed(DataType::u8, sizes).strides});
    } else {
      for (const Expression& argument : e.arguments())
        instruction.arguments.push_back(add(argument));
    }
    return instruction;
  }

  int cursor(const Cursor& wanted) {
    std::vector<Cursor>& cursors = nest_.cursors;
    for (size_t i = outputs_; i < cursors.size(); ++i) {
      if (cursors[i].tensor == wanted.tensor && cursors[i].strides == wanted.strides) return i;
    }
    cursors.push_back(wanted);
    return cursors.size() - 1;
  }

  int intern(const Instruction& a) {
    std::vector<Instruction>& code = nest_.code;
    const auto same = std::ranges::find_if(code, [&](const Instruction& b) {
      return a.function == b.function && a.arguments == b.arguments && a.cursor == b.cursor &&
             std::bit_cast<uint32_t>(a.constant) == std::bit_cast<uint32_t>(b.constant) &&
             a.salt == b.salt && a.key == b.key;
    });
    if (same != code.end()) return same - code.begin();
    code.push_back(a);
    return code.size() - 1;
  }

  LoopNest& nest_;
  size_t outputs_;
  std::map<const void*, int> done_;
};

void flatten(LoopNest& nest, const Dims& sizes, const std::vector<Assignment>& outputs) {
  nest.sizes = sizes;
  if (!sizes.empty()) nest.sample_size = product({sizes.begin() + 1, sizes.end()});
  nest.results.resize(outputs.size());
  for (const Assignment& output : outputs) {
    nest.cursors.push_back({output.y, broadcast_strides(output.y, sizes)});
  }
  Flattener flattener(nest);
  for (size_t i = 0; i < outputs.size(); ++i) nest.results[i] = flattener.add(outputs[i].formula);
  require(std::ranges::count(nest.code, Function::given, &Instruction::function) == 0,
          "only the formulas of a fused convolution are given a value");
}

// A float holds only 24 bits of an i32's value, but can carry all 32 through a plain copy.
std::vector<Assignment> with_exact_copies(std::vector<Assignment> outputs) {
  for (auto& [y, formula] : outputs) {
    Tensor x = formula.tensor();
    if (x.type != DataType::i32 || y.type != DataType::i32) continue;
    x.type = y.type = DataType::f32;
    formula = x;
  }
  return outputs;
}

// The axes that are longer than 1, from the largest of these strides to the smallest.
std::vector<int> memory_order(const Dims& sizes, const Dims& strides) {
  std::vector<int> axes(sizes.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::erase_if(axes, [&](int axis) { return sizes[axis] == 1; });
  std::ranges::stable_sort(axes, std::greater<>(), [&](int axis) {
    return strides[axis] == 0 ? INT64_MAX : strides[axis];
  });
  return axes;
}

// Replaces the logical axes by one group of loops for each list of axes.
void make_loops(LoopNest& nest, const std::vector<std::vector<int>>& groups) {
  const Dims logical_sizes = std::exchange(nest.sizes, {});
  const std::vector<Cursor> logical = nest.cursors;
  for (Cursor& cursor : nest.cursors) cursor.strides.clear();
  for (const std::vector<int>& axes : groups) {
    const int first = nest.loops();
    for (const int axis : axes) {
      bool merges = nest.loops() > first;
      for (size_t i = 0; merges && i < logical.size(); ++i) {
        merges = nest.cursors[i].strides.back() == logical[i].strides[axis] * logical_sizes[axis];
      }
      if (!merges) nest.sizes.push_back(1);
      nest.sizes.back() *= logical_sizes[axis];
      for (size_t i = 0; i < logical.size(); ++i) {
        nest.cursors[i].strides.resize(nest.loops());
        nest.cursors[i].strides.back() = logical[i].strides[axis];
      }
    }
    while (nest.loops() < first + 2) {
      nest.sizes.insert(nest.sizes.begin() + first, 1);
      for (Cursor& cursor : nest.cursors) cursor.strides.insert(cursor.strides.begin() + first, 0);
    }
    if (first == 0) nest.kept = nest.loops();
  }
}

// Not 0 along the axes that the small operands move on: those that follow the innermost axis, as a
// value for each channel of a channels-last image does. If the other axes are too short to pay for
// holding such values, or there is no such operand, that goes for every axis.
Dims small_operand_strides(const LoopNest& nest, const std::vector<int>& order) {
  constexpr int64_t kFewestUses = 16;
  const int64_t count = product(nest.sizes);
  Dims strides(nest.sizes.size());
  for (const Cursor& cursor : nest.cursors) {
    if (!cursor.tensor || order.empty() || cursor.strides[order.back()] == 0 ||
        cursor.tensor.count() * kFewestUses > count) {
      continue;
    }
    for (const int axis : order) strides[axis] |= cursor.strides[axis];
  }
  int64_t uses = 1;
  for (const int axis : order) uses *= strides[axis] == 0 ? nest.sizes[axis] : 1;
  return uses < kFewestUses || uses == count ? Dims(strides.size(), 1) : strides;
}

}  // namespace

Dims formula_sizes(const Region& problem) {
  return problem.outputs.empty() ? formula_sizes(problem.reductions[0])
                                 : problem.outputs[0].y.sizes;
}

Dims formula_sizes(const Reduce& problem) {
  std::set<const void*> seen;
  std::vector<Tensor> tensors = {problem.y};
  collect_inputs(problem.formula, seen, tensors);
  const Tensor& largest = std::ranges::max(
      tensors, {}, [](const Tensor& t) { return std::pair(t && t.count() != 1, t.rank()); });
  Dims sizes = largest.sizes;
  for (const Tensor& tensor : tensors) {
    for (int axis = 0; tensor.rank() == largest.rank() && axis < tensor.rank(); ++axis) {
      if (sizes[axis] == 1) sizes[axis] = tensor.sizes[axis];
    }
  }
  return sizes;
}

LoopNest::LoopNest(const Pointwise& problem) {
  flatten(*this, problem.outputs[0].y.sizes, with_exact_copies(problem.outputs));
  make_loops(*this, {memory_order(sizes, cursors[0].strides)});
  vector_loop = kept - 1;
}

LoopNest::LoopNest(const Region& problem) {
  std::vector<Assignment> outputs = with_exact_copies(problem.outputs);
  for (const Reduce& reduce : problem.reductions) outputs.push_back({reduce.y, reduce.formula});
  flatten(*this, formula_sizes(problem), outputs);
  const Cursor largest = std::ranges::max(
      cursors, {}, [](const Cursor& cursor) { return cursor.tensor ? cursor.tensor.count() : 0; });
  const std::vector<int> order = memory_order(sizes, largest.strides);
  const Dims y_strides = problem.reductions.empty() ? small_operand_strides(*this, order)
                                                    : cursors[problem.outputs.size()].strides;
  std::vector<std::vector<int>> groups(2);
  for (const int axis : order) groups[y_strides[axis] == 0 ? 1 : 0].push_back(axis);
  make_loops(*this, groups);
  if (problem.reductions.empty()) {
    vector_loop = kept - 1;
    return;
  }
  // Vectors follow memory, unless that leaves them too short to pay.
  constexpr int64_t kShortSum = 16;
  const bool sums_innermost = !order.empty() && y_strides[order.back()] == 0;
  const bool along_sum = kept_count() == 1 || (sums_innermost && reduced_count() >= kShortSum);
  vector_loop = along_sum ? loops() - 1 : kept - 1;
}

LoopNest::LoopNest(const Dims& domain, const std::vector<Expression>& formulas) : sizes(domain) {
  Flattener flattener(*this);
  for (const Expression& formula : formulas) results.push_back(flattener.add(formula));
}

}  // namespace cortado::pointwise
