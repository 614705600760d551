// A caller in C or Python may bind any two tensors to one address. Plans and graphs take tensors of
// different buffers to lie apart, so these check the addresses themselves. All throw Error.
#pragma once

#include <vector>

#include "capi/named.hpp"

namespace cortado::capi {

// The caller's tensors under the caller's names, each with what is done to it.
std::vector<Operand> operands_of(const Problem& problem, const NamedTensors& tensors);
std::vector<Operand> operands_of(const Graph& graph, const NamedTensors& externals);

// No output may overlap another operand, except as one view where the problem works in place.
void require_no_aliases(const Problem& problem, const std::vector<Operand>& operands,
                        const Bindings& bindings);
// For a graph's externals. Those of one buffer may overlap, since the graph knows of that.
void require_no_aliases(const std::vector<Operand>& externals, const Bindings& bindings);

}  // namespace cortado::capi
