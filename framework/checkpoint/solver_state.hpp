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
  std::string type;
  std::vector<float> loss_scaling;
  std::optional<uint32_t> weights_checksum;
};

// Thrown for a state of a later Cortado. It is not damaged, so resuming must not pass over it.
struct LaterVersion : Error {
  using Error::Error;
};

SolverState read_solver_state(const std::string& path);
// Notes the checksum of the weights, which must be in their file already.
void write_solver_state(const SolverState& state, const std::string& path, WeightFormat format);

// The file of weights that belongs to the state read from `path`. Throws if it is missing, or is
// not the one that was written with the state.
std::string weights_of(const SolverState& state, const std::string& path);

}  // namespace cortado::framework
