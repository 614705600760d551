// From the names and text that C callers give to options and bindings. All throw Error.
#pragma once

#include <span>

#include "cortado.h"
#include "cortado/graph.hpp"
#include "plan/draft.hpp"

namespace cortado::capi {

// `text` may be null.
PlanOptions parse_plan_options(const char* text);
GraphOptions parse_graph_options(const char* text);

// Requires one binding for each tensor, with enough bytes.
Bindings bind_all(const NamedTensors& tensors, std::span<const cortado_binding> given);

}  // namespace cortado::capi
