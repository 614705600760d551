// From flags and configs to what a run needs.
#pragma once

#include <functional>

#include "apps/cortado/commands.hpp"
#include "framework/config/solver_config.hpp"
#include "framework/runtime.hpp"

namespace cortado::app {

std::vector<std::string> split_commas(const std::string& list);
// Throws, naming `what`, unless the text is a whole number from 0 up.
int parse_count(const std::string& text, const std::string& what);

framework::Overrides overrides_of(const RunFlags& flags);
proto::NetState state_of(const RunFlags& flags);
// The net's layers for this phase, with the flags' variables, stages and batch size.
proto::NetParameter read_model(const std::string& file, proto::Phase phase, const RunFlags& flags);

// Chooses the device and the precision, and logs them. Flags come before the solver's settings,
// and those before the net's.
framework::RunOptions run_options(const RunFlags& flags, const proto::NetParameter& net,
                                  const proto::SolverParameter& solver = {});

// Compiles, logs the memory needed and allocates it. If it does not fit, throws with the largest
// batch that would, which it finds by calling `need_at` with smaller ones.
using MemoryProbe =
    std::function<framework::MemoryNeed(int64_t batch, const framework::RunOptions& options)>;
void prepare_within_memory(framework::Runtime& runtime, int64_t batch, const MemoryProbe& need_at);

}  // namespace cortado::app
