// From the engines' offers to the one candidate that a plan runs.
#pragma once

#include <optional>
#include <vector>

#include "cortado/plan.hpp"
#include "plan/engine.hpp"

namespace cortado {

// Why a baseline engine is declined when the options do not name it.
constexpr const char* kOnlyByName = "it is chosen only by name";

struct Option {
  Choice choice;
  std::function<Kernel()> build;     // empty if the engine offered nothing
  std::function<KernelText()> text;  // empty if it compiles nothing
};

// Validates the problem. In the order of list_choices().
std::vector<Option> list_options(const Problem& problem, const Device& device,
                                 const PlanOptions& options);

// By cost model, or by timing if the options ask for that and the device is present. Throws if
// nothing is usable.
Option choose(const Problem& problem, const Device& device, const PlanOptions& options);

// The index of the fastest of these usable options, from the cache or by timing them.
size_t fastest_option(const Problem& problem, const Device& device,
                      const std::vector<Option>& usable);
// The same from the cache alone.
std::optional<size_t> remembered_fastest(const Problem& problem, const Device& device,
                                         const std::vector<Option>& usable);

}  // namespace cortado
