// A solver's file, checked, with the nets that it names.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/config/net_config.hpp"
#include "framework/proto/solver.pb.h"

namespace cortado::framework {

struct SolverConfig {
  proto::SolverParameter settings;
  // With their layers selected.
  proto::NetParameter train_net;
  std::vector<proto::NetParameter> test_nets;

  // What the error of a run whose loss is no longer finite tells the user to do.
  std::string divergence_cure =
      "check the data, lower base_lr, or set warmup_iter or clip_gradients";

  // Where it was read from, for messages.
  std::string file;
  std::map<std::string, std::string> origins;  // by field

  // The file and line of a field, or the file alone if it was left out.
  std::string origin(const std::string& field) const;
};

// An override that is not a variable may be one of the solver's fields. `state` gives further
// stages, and the level, of the training net.
SolverConfig read_solver(const std::string& file, Overrides& overrides,
                         const proto::NetState& state = {});
SolverConfig parse_solver(const std::string& text);
SolverConfig parse_solver(const std::string& text, Overrides& overrides,
                          const proto::NetState& state = {});

}  // namespace cortado::framework
