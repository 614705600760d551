// .solverstate files, binary and HDF5.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/weights.hpp"

namespace cortado::framework {

struct SolverState {
  int64_t iteration = 0;
  std::string weights_path;
  int rate_drops = 0;
  std::vector<Array> history;
  // Caffe's own states lack these.
  std::optional<uint64_t> seed;
  std::vector<float> loss_scaling;
};

SolverState read_solver_state(const std::string& path);
void write_solver_state(const SolverState& state, const std::string& path, WeightFormat format);

}  // namespace cortado::framework
