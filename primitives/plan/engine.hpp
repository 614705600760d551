// What an engine is given and what it returns. An engine is one function,
//
//   Offer name(const SomeProblem& problem, const Device& device);
//
// listed in its operation's definition (operation.hpp). It sees only valid, non-empty problems.
// The planner calls it many times, so it must be quick. It may call CUDA only if the device is
// present (index >= 0), not merely described; Candidate::build always may.
#pragma once

#include <cmath>
#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "cortado/device.hpp"
#include "cortado/error.hpp"
#include "cortado/problem.hpp"
#include "runtime/kernel_text.hpp"

namespace cortado {

// What a running plan is handed.
struct Arguments {
  const Bindings& bindings;
  void* workspace;
  Stream& stream;

  // The address of the tensor's first element; null if it is absent.
  template <class T = void>
  T* data(const Tensor& tensor) const {
    return static_cast<T*>(bindings[tensor]);
  }
};

// Queues the work of one plan. It keeps no state between calls.
using Kernel = std::function<void(const Arguments&)>;

struct Candidate {
  std::string config;  // tells an engine's candidates apart; no spaces
  double seconds = 0;  // estimated; comparable across the engines of one operation
  size_t workspace_bytes = 0;
  bool deterministic = true;
  // Called for the chosen candidate alone, with the device current. It may compile and allocate.
  std::function<Kernel()> build;
  // What `build` compiles, if anything. It needs no GPU.
  std::function<KernelText()> text;
};

struct Offer {
  std::vector<Candidate> candidates;
  std::string declined;  // the reason, when there are none
  bool failed = false;   // a library let the engine down, so users are told what runs instead
};

inline Offer decline(std::string reason) { return {.declined = std::move(reason)}; }

// For a kernel that needs no preparation.
inline std::function<Kernel()> ready(Kernel kernel) {
  return [kernel = std::move(kernel)] { return kernel; };
}

// An offer of one deterministic candidate.
inline Offer offer(double seconds, Kernel kernel, size_t workspace_bytes = 0) {
  return {.candidates = {{.seconds = seconds,
                          .workspace_bytes = workspace_bytes,
                          .build = ready(std::move(kernel))}}};
}

// What a kernel in a replayed CUDA graph costs before it does any work.
constexpr double kLaunchSeconds = 2e-6;

// The estimate for one memory-bound launch that reaches this share of the device's bandwidth.
inline double streaming_seconds(const Problem& problem, const Device& device,
                                double efficiency = 1) {
  return kLaunchSeconds + problem.bytes() / (device.bytes_per_second * efficiency);
}

// The time of two activities that overlap, but never perfectly.
inline double overlapped(double a, double b) {
  return std::pow(std::pow(a, 5) + std::pow(b, 5), 0.2);
}

// The time in which a GPU's threads issue so many plain instructions. Busy kernels fill about
// three slots in four.
inline double issue_seconds(double instructions, const Device& device) {
  return instructions / (0.75 * device.fp32_flops / 2);
}

}  // namespace cortado
