#include "plan/in_place.hpp"

#include "cortado/graph.hpp"
#include "cortado/require.hpp"
#include "plan/operation.hpp"

namespace cortado {
namespace {

bool are_laid_out_alike(const Tensor& a, const Tensor& b) {
  if (a.type != b.type) return false;
  if (a.count() == 1 && b.count() == 1) return true;
  if (a.sizes != b.sizes) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.sizes[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

// Asks an operation whether it lists one pair.
struct InPlaceQuestion : Fields {
  std::string_view written;
  std::string_view read;
  bool allowed = false;

  void tensor(const std::string& /*name*/, Tensor& /*value*/, Access /*access*/) override {}
  void formula(const std::string& /*name*/, Expression& /*value*/) override {}
  void in_place(std::string_view output, std::string_view input) override {
    allowed |= output == kAny || (output == written && input == read);
  }
};

}  // namespace

bool works_in_place(const Problem& problem, const Operand& output, const Operand& input) {
  if (input.access != Access::read || !are_laid_out_alike(output.tensor, input.tensor))
    return false;
  InPlaceQuestion question;
  question.written = output.name;
  question.read = input.name;
  Problem visited = problem;
  problem.operation().fields(visited, question);
  return question.allowed;
}

void require_outputs_apart(const Problem& problem, const std::vector<Operand>& operands,
                           const Bindings* bindings) {
  if (problem.as<Call>() != nullptr) return;  // what its function allows is the caller's to know
  const auto start_of = [&](const Tensor& tensor) -> uintptr_t {
    return bindings != nullptr ? reinterpret_cast<uintptr_t>((*bindings)[tensor])
                               : tensor.offset * size_of(tensor.type);
  };
  for (const Operand& output : operands) {
    if (output.access == Access::read || output.tensor.count() == 0) continue;
    const uintptr_t start = start_of(output.tensor);
    const uintptr_t end = start + output.tensor.bytes();
    for (const Operand& other : operands) {
      const Tensor& tensor = other.tensor;
      if (&other == &output || (bindings == nullptr && tensor.buffer != output.tensor.buffer))
        continue;
      const uintptr_t first = start_of(tensor);
      if (first >= end || first + tensor.bytes() <= start || tensor.count() == 0) continue;
      require(first == start ? works_in_place(problem, output, other)
                             : !(output.tensor.is_dense() && tensor.is_dense()),
              "{} is written, but overlaps {} in memory; give it memory of its own", output.name,
              other.name);
    }
  }
}

}  // namespace cortado
