// Where and how a net runs, as people write it: on a command line, in a suite, or from Python.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/config/solver_config.hpp"
#include "framework/model.hpp"

namespace cortado::framework {

struct RunSettings {
  std::string gpu;
  bool cpu = false;
  std::string target;  // a card to plan for, which need not be present
  std::string precision;
  std::vector<std::string> assignments;  // name=value
  std::string stages;
  std::optional<int> level;
  int64_t batch = 0;

  std::string engine;  // such as "sm90,conv1=general"
  bool tune = false;
  bool deterministic = false;
  bool no_fusion = false;
  bool no_reuse = false;
  bool no_overlap = false;
  bool no_recompute = false;
  std::optional<uint64_t> workspace_limit;
  uint64_t memory_limit = 0;
};

// Throws, naming `what`, unless the text is a whole number from 0 up.
int parse_count(const std::string& text, const std::string& what);

Overrides overrides_of(const RunSettings& settings);
// `weights` is a list with commas.
NetSource net_source(const std::string& prototxt, const std::string& weights, proto::Phase phase,
                     const RunSettings& settings);
// From the file, or from `text` if that is not empty.
SolverConfig solver_config(const std::string& file, const RunSettings& settings,
                           const std::string& text = "");

// What the settings do not say stays unset.
RunOptions run_options(const RunSettings& settings);

}  // namespace cortado::framework
