// A plan is a problem with its engine chosen, ready to run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "cortado/device.hpp"
#include "cortado/problem.hpp"

namespace cortado {

struct PlanOptions {
  size_t workspace_limit = SIZE_MAX;  // every valid problem runs with 0
  // The same bits on every run: no float atomics, and `tune` is ignored.
  bool deterministic = false;
  // Time the candidates on scratch buffers instead of trusting the cost model, and keep the
  // winner on disk.
  bool tune = false;
  // Only this engine ("sm80"), or this configuration of it ("sm90:128x256").
  std::string engine;
};

// One configuration that an engine offers, or the reason that it offers none.
struct Choice {
  std::string engine;
  std::string config;
  double seconds = 0;  // the cost model's estimate
  size_t workspace_bytes = 0;
  std::string declined;  // empty if the choice can be taken
  std::string warning;   // set if it may be far slower than an engine whose library failed

  // What PlanOptions::engine takes to select it.
  std::string name() const { return config.empty() ? engine : engine + ":" + config; }
};

// Everything that the engines say of a valid problem: usable choices first, cheapest at the front.
// Needs no GPU, so `device` may be a described one.
std::vector<Choice> list_choices(const Problem& problem, const Device& device,
                                 const PlanOptions& options = {});

// The time under which no engine can finish: arithmetic or memory traffic, whichever is longer.
double floor_seconds(const Problem& problem, const Device& device);

class Plan {
 public:
  // Throws if the problem is invalid, or if `options.engine` declines it.
  Plan(const Problem& problem, const Device& device, const PlanOptions& options = {});

  const Problem& problem() const;
  const Choice& choice() const;
  size_t workspace_bytes() const { return choice().workspace_bytes; }

  // Queues the work. On a GPU it waits for no other work, so it can be captured in a CUDA graph,
  // and it allocates nothing but 16 KiB for each such graph, or each thread's cudaStreamPerThread.
  // `workspace` is scratch memory aligned to 256 bytes. Several threads may run one plan at once,
  // each with its own stream and workspace.
  void run(const Bindings& bindings, void* workspace, Stream& stream) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace cortado
