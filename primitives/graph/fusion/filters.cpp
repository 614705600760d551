// On the CPU, a convolution's filter is put into the form that its product reads fastest.
#include "graph/fusion/fusion.hpp"
#include "ops/conv/cpu/packed.hpp"
#include "ops/matmul/as_convolution.hpp"

namespace cortado {
namespace {

// The quickest of the ways to run the node, if it takes less than `most_seconds`.
bool take_quickest(Program& program, Node& node, const std::vector<std::vector<Problem>>& ways,
                   double most_seconds) {
  const std::vector<Problem>* best = nullptr;
  for (const std::vector<Problem>& way : ways) {
    double seconds = 0;
    for (const Problem& step : way) {
      const auto* packing = step.as<PackFilter>();
      if (packing == nullptr || !program.is_frozen(packing->product.conv.w))
        seconds += program.seconds(step, node.labels).value_or(HUGE_VAL);
    }
    if (seconds >= most_seconds) continue;
    best = &way;
    most_seconds = seconds;
  }
  if (best == nullptr) return false;
  const auto* packed = best->back().as<PackedConvForward>();
  return program.replace(
      {&node}, *best,
      packed != nullptr && packed->tile == 1 ? "a packed filter" : "a filter in Winograd's form");
}

}  // namespace

bool pack_frozen_filter(Program& program, Node& node) {
  const Problem problem = as_convolution(node.problem).value_or(node.problem);
  const auto* conv = problem.as<ConvForward>();
  if (conv == nullptr || node.frozen || !program.is_frozen(conv->w)) return false;
  std::vector<std::vector<Problem>> ways;
  for (const PackedConvForward& form : packed_forms(*conv))
    ways.push_back({PackFilter{form}, form});
  return take_quickest(program, node, ways, HUGE_VAL);
}

bool use_winograd(Program& program, Node& node) {
  constexpr double kWorthItsRounding = 0.8;  // of the direct method's time
  std::vector<std::vector<Problem>> ways;
  if (const std::optional<ConvForward> conv = as_forward(node.problem)) {
    for (const PackedConvForward& form : packed_forms(*conv)) {
      if (form.tile > 1) ways.push_back({PackFilter{form}, form});
    }
  } else if (const auto* gradient = node.as<ConvBackwardFilter>()) {
    for (const WinogradBackwardFilter& form : winograd_forms(*gradient)) ways.push_back({form});
  }
  return !ways.empty() &&
         take_quickest(program, node, ways, kWorthItsRounding * program.estimate(node).seconds);
}

}  // namespace cortado
