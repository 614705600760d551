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
  std::optional<uint32_t> weights_checksum;
};

SolverState read_solver_state(const std::string& path);
// Notes the checksum of the weights, which must be in their file already.
void write_solver_state(const SolverState& state, const std::string& path, WeightFormat format);

// The file of weights that belongs to the state read from `path`. Throws if it is missing, or is
// not the one that was written with the state.
std::string weights_of(const SolverState& state, const std::string& path);

// The state of the latest iteration that is whole, as are its weights, among the snapshots with
// this prefix. Warns of those that it passes over, and removes what killed runs left half written.
std::optional<std::string> newest_whole_snapshot(const std::string& prefix);

}  // namespace cortado::framework
