// cortado time: the log has each layer's share of a step, and -steps lists the launches.
#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "framework/log.hpp"
#include "framework/quoting.hpp"
#include "framework/study/layer_times.hpp"

namespace cortado::app {

using namespace framework;

void time_net(const NetFlags& flags) {
  constexpr int kUsualIterations = 50;
  const TimedLaunches timed =
      log_layer_times({flags.run, flags.model, flags.weights, flags.phase},
                      flags.iterations > 0 ? flags.iterations : kUsualIterations);
  if (!flags.steps) return;
  print("step\tus\tfloor_us\tlayer\tengine\tproblem\n");
  for (size_t i = 0; i < timed.steps.size(); ++i) {
    const Step& step = timed.steps[i];
    print(fmt::format("{}\t{:.1f}\t{:.1f}\t{}{}{}\t{}\t{}\n", i, timed.seconds[i] * 1e6,
                      floor_seconds(step.problem, timed.device) * 1e6,
                      step.labels.empty() ? "" : printable(step.labels[0]),
                      step.beside ? " (beside)" : "", step.recomputed ? " (recomputed)" : "",
                      step.choice.name(), step.problem.to_string()));
  }
}

}  // namespace cortado::app
