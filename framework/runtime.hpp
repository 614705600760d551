// Where and how nets run.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "cortado/error.hpp"
#include "cortado/graph.hpp"
#include "cortado/pointwise.hpp"
#include "framework/parameters.hpp"
#include "framework/proto/solver.pb.h"
#include "framework/ranks.hpp"

namespace cortado::framework {

// `automatic` is written "auto". settled() and Runtime replace it by automatic_precision().
enum class Precision { fp32, tf32, bf16, fp16, automatic, unset };

Precision parse_precision(const std::string& name);
std::string precision_name(Precision precision);
// bf16 from Ampere on, fp16 on Turing, and fp32 on the CPU.
Precision automatic_precision(const Device& device);

constexpr uint64_t kUnsetSeed = UINT64_MAX;

// The device, precision and seed may be left unset, for the configs to choose.
struct RunOptions {
  Device device;
  Precision precision = Precision::unset;
  GraphOptions graph;
  size_t memory_limit = 0;  // all device bytes together; 0: what the device has free
  uint64_t seed = kUnsetSeed;
  // Several ranks need the same seed.
  std::shared_ptr<Ranks> ranks = std::make_shared<Ranks>();
  // Halves what the ranks send. The weights and the update stay FP32.
  bool reduce_in_bf16 = false;
  // Gives even one rank the step of several, so that Solver::timeline() has its buckets.
  bool traced = false;
  // Whether Net::gradient() works after a solver's step. If not, a GPU applies each part of the
  // gradients as soon as it can and reuses its memory, as any device does under a memory limit.
  bool keep_gradients = true;
  // settled() sets it if nothing names a precision.
  bool precision_by_default = false;
};

// Fills in what is unset, and logs the result. The solver's settings come before the net's. If
// neither says, it takes a GPU where there is one, that device's usual precision, and a new seed.
// Solver and open_net() call it themselves.
RunOptions settled(RunOptions options, const proto::NetParameter& net,
                   const proto::SolverParameter& solver = {});

class RunContext;

// What several nets can share: a device, the parameters and the memory for activations. What
// `options` leaves unset is the CPU, the seed 0, and the precision that the first net names.
class Runtime {
 public:
  explicit Runtime(const RunOptions& options = {}) : options_(options) {}

  // For the framework's own parts. The first call makes it.
  const std::shared_ptr<RunContext>& context(const proto::NetParameter& net);

 private:
  RunOptions options_;
  std::shared_ptr<RunContext> context_;
};

}  // namespace cortado::framework
