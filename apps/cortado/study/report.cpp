// cortado report: one HTML page for training runs, a model, or both.
#include "framework/study/report.hpp"

#include "apps/cortado/output.hpp"
#include "apps/cortado/study/commands.hpp"
#include "framework/log_output.hpp"
#include "framework/study/measure.hpp"

namespace cortado::app {

using namespace framework;

int report(const StudyFlags& flags) {
  require(!flags.model.empty() || !flags.logs.empty() || !flags.weights.empty(),
          "name a net with -model, a training log with -log, weights with -weights, or several");
  require_outputs({flags.out});
  std::map<std::string, Curves> runs;
  for (const std::string& path : flags.logs) runs[path] = read_curves(path);
  std::optional<StepRecord> step;
  if (!flags.model.empty())
    step = flags.run.target.empty() ? profile_step(flags) : plan_step(flags);
  std::optional<Results> results;
  if (!flags.weights.empty()) {
    results = score_set(
        net_source(flags.model, flags.weights, proto::TEST, flags.run), run_options(flags.run),
        {.data = flags.data, .part = flags.part, .whole_set = true, .mistakes = kMistakesInReport});
  }

  write_output(flags.out,
               report_page(step ? &*step : nullptr, runs, results ? &*results : nullptr));
  if (flags.out != "-") log_info("Wrote " + flags.out);
  return 0;
}

}  // namespace cortado::app
