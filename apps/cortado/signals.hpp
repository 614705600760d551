// Lets signals steer a solver.
#pragma once

#include "framework/solver.hpp"

namespace cortado::app {

// Catches SIGINT, SIGHUP and SIGTERM from now on, and returns a source of actions. An effect is
// "stop", "snapshot" or "none"; SIGTERM has both.
std::function<framework::Solver::Action()> watch_signals(const std::string& sigint_effect,
                                                         const std::string& sighup_effect);

}  // namespace cortado::app
