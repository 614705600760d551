#include "capi/aliases.hpp"

#include <algorithm>
#include <cstdint>

#include "cortado/require.hpp"
#include "plan/in_place.hpp"
#include "runtime/overlap.hpp"

namespace cortado::capi {
namespace {

bool share_memory(Tensor a, Tensor b, const Bindings& bindings) {
  const auto a_start = reinterpret_cast<uintptr_t>(bindings[a]);
  const auto b_start = reinterpret_cast<uintptr_t>(bindings[b]);
  const uintptr_t origin = std::min(a_start, b_start) & ~uintptr_t{15};
  a.offset = static_cast<int64_t>((a_start - origin) / size_of(a.type));
  b.offset = static_cast<int64_t>((b_start - origin) / size_of(b.type));
  b.buffer = a.buffer;
  return may_overlap(a, b);
}

template <class Allowed>
void require_apart(const std::vector<Operand>& operands, const Bindings& bindings,
                   Allowed allowed) {
  for (const Operand& output : operands) {
    if (output.access == Access::read || output.tensor.count() == 0) continue;
    for (const Operand& other : operands) {
      if (&other == &output || other.tensor.count() == 0) continue;
      require(!share_memory(output.tensor, other.tensor, bindings) || allowed(output, other),
              "{} is written, but overlaps {} in memory; give it memory of its own", output.name,
              other.name);
    }
  }
}

}  // namespace

std::vector<Operand> operands_of(const Problem& problem, const NamedTensors& tensors) {
  const std::vector<Operand> own = problem.operands();
  std::vector<Operand> operands;
  for (const auto& [name, tensor] : tensors) {
    // Only a formula's inputs can have another name in the problem, or none.
    const auto found = std::ranges::find(own, name, &Operand::name);
    operands.push_back({name, tensor, found != own.end() ? found->access : Access::read});
  }
  return operands;
}

std::vector<Operand> operands_of(const Graph& graph, const NamedTensors& externals) {
  std::vector<Operand> operands;
  for (const auto& [name, tensor] : externals) operands.push_back({name, tensor, Access::read});
  for (const Graph::Entry& node : graph.nodes()) {
    for (const Operand& used : node.problem.operands()) {
      for (Operand& external : operands) {
        if (used.access != Access::read && may_overlap(used.tensor, external.tensor))
          external.access = Access::update;
      }
    }
  }
  return operands;
}

void require_no_aliases(const Problem& problem, const std::vector<Operand>& operands,
                        const Bindings& bindings) {
  require_apart(operands, bindings, [&](const Operand& output, const Operand& other) {
    return works_in_place(problem, output, other) &&
           bindings[output.tensor] == bindings[other.tensor];
  });
}

void require_no_aliases(const std::vector<Operand>& externals, const Bindings& bindings) {
  require_apart(externals, bindings, [](const Operand& output, const Operand& other) {
    return output.tensor.buffer == other.tensor.buffer;
  });
}

}  // namespace cortado::capi
