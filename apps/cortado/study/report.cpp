// cortado report: one HTML page for training runs, a model, or both.
#include "framework/study/report.hpp"

#include "apps/cortado/output.hpp"
#include "apps/cortado/study/commands.hpp"
#include "framework/log_output.hpp"
#include "framework/study/measure.hpp"

namespace cortado::app {

using namespace framework;

int report(const StudyFlags& flags) {
  require(!flags.model.empty() || !flags.logs.empty(),
          "name a net with -model, a training log with -log, or both");
  require_outputs({flags.out});
  std::map<std::string, Curves> runs;
  for (const std::string& path : flags.logs) runs[path] = read_curves(path);
  std::optional<StepRecord> step;
  if (!flags.model.empty())
    step = flags.run.target.empty() ? profile_step(flags) : plan_step(flags);

  write_output(flags.out, report_page(step ? &*step : nullptr, runs));
  if (flags.out != "-") log_info("Wrote " + flags.out);
  return 0;
}

}  // namespace cortado::app
