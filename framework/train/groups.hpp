// What a solver says of parameters by their layers' names: `freeze`, `param_group` and Muon's
// layers.
#pragma once

#include "framework/config/solver_config.hpp"
#include "framework/net/core.hpp"

namespace cortado::framework {

// Writes it into the net's layers and parameters, before its step is recorded. Throws for a pattern
// that matches nothing. The groups' epochs must have been turned into iterations.
void apply_groups(const SolverConfig& config, NetCore& net);

}  // namespace cortado::framework
