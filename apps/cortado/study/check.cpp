// cortado check: prints where two back ends or precisions part.
#include <algorithm>
#include <cmath>

#include "apps/cortado/engines.hpp"
#include "apps/cortado/output.hpp"
#include "apps/cortado/study/commands.hpp"
#include "framework/log.hpp"
#include "framework/quoting.hpp"
#include "framework/study/comparison.hpp"

namespace cortado::app {

using namespace framework;

namespace {

Row row_of(const Distance& found) {
  const auto number = [](double value) {
    return std::isinf(value) ? "-" : fmt::format("{:.1e}", value);
  };
  return {found.layer, found.result, number(found.distance), number(found.limit),
          std::isinf(found.distance) ? "NOT FINITE"
          : found.parts()            ? "APART"
          : found.judged()           ? "ok"
                                     : "unjudged"};
}

std::string conclusion(const std::vector<Distance>& all) {
  if (const auto first = std::ranges::find_if(all, &Distance::parts); first != all.end()) {
    return fmt::format("They first part at {} ({}): {}.", printable(first->layer), first->result,
                       std::isinf(first->distance)
                           ? "only one side is finite"
                           : fmt::format("a distance of {:.2g}, against a limit of {:.2g}",
                                         first->distance, first->limit));
  }
  const size_t unjudged = all.size() - std::ranges::count_if(all, &Distance::judged);
  if (unjudged == 0) return "They agree in every layer.";
  return fmt::format(
      "They agree as far as can be told: rounding has grown too large to judge {} of the {} "
      "results.",
      unjudged, all.size());
}

}  // namespace

int check(const StudyFlags& flags) {
  const RunSettings reference = reference_settings(flags.run, flags.against);
  require_engines(reference.engine);
  const StepComparison found = compare_step(flags, reference, flags.tolerance);
  std::vector<Row> rows = {{"Layer", "Result", "Distance", "Limit", "Verdict"}};
  std::ranges::transform(found.distances, std::back_inserter(rows), row_of);
  print(fmt::format("{},\nagainst {} on {}\n\n{}\n{}\n", title_of(found.name, found.config),
                    found.against.precision, found.against.device, table(rows),
                    conclusion(found.distances)));
  return std::ranges::any_of(found.distances, &Distance::parts) ? 1 : 0;
}

}  // namespace cortado::app
