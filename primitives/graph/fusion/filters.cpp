#include "graph/fusion/fusion.hpp"
#include "graph/fusion/pass.hpp"
#include "ops/conv/cpu/packed.hpp"

namespace cortado {

bool pack_frozen_filter(Program& program, Node& node) {
  const Problem problem = as_convolution(node.problem).value_or(node.problem);
  const auto* conv = problem.as<ConvForward>();
  if (conv == nullptr || node.frozen || !program.is_frozen(conv->w)) return false;
  std::optional<PackedConvForward> best;
  double least = 0;
  for (const PackedConvForward& form : packed_forms(*conv)) {
    const std::optional<double> seconds = program.seconds(form, node.labels);
    if (!seconds || (best && *seconds >= least)) continue;
    best = form;
    least = *seconds;
  }
  return best &&
         program.replace({&node}, {PackFilter{*best}, *best},
                         best->tile > 1 ? "a filter in Winograd's form" : "a packed filter");
}

}  // namespace cortado
