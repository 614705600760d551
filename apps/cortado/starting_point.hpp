// Where a training run starts, and what its snapshots would replace.
#pragma once

#include "apps/cortado/commands.hpp"
#include "framework/solver.hpp"

namespace cortado::app {

// Resumes or loads weights, as the flags and the solver's settings ask. Throws if the run would
// start past its end, or write a snapshot over those weights. Warns if it would replace others.
void set_starting_point(framework::Solver& solver, const NetFlags& flags);

}  // namespace cortado::app
