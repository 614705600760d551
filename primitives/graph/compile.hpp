// The passes that turn a graph into steps, in their order.
#pragma once

#include "graph/passes/frozen.hpp"

namespace cortado {

// Unless it `prepares`, the work on frozen tensors stays among the steps of each run.
Schedules compile(const Graph& graph, const Device& device, const GraphOptions& options,
                  bool prepares = true);

}  // namespace cortado
