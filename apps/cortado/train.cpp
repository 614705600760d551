// cortado train: sets up a solver on each rank, and runs it.
#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "apps/cortado/signals.hpp"
#include "data/outputs.hpp"
#include "framework/distributed/launch.hpp"
#include "framework/log_output.hpp"
#include "framework/spelling.hpp"
#include "framework/study/json.hpp"
#include "framework/train/metrics.hpp"

namespace cortado::app {

using namespace framework;

namespace {

void train_among(const std::shared_ptr<Ranks>& ranks, const NetFlags& flags) {
  const bool writes = ranks->rank() == 0;
  SolverConfig config;
  RunOptions options;
  ranks->together([&] {
    if (writes && !flags.log_dir.empty()) copy_log_to(flags.log_dir);
    for (const std::string& warning : flags.warnings) log_warning(warning);
    if (writes) {
      require_outputs({flags.trace});
      data::declare_output(flags.metrics);
      data::declare_output(flags.tensorboard);
    }
    require(!flags.solver.empty(), "name the solver's prototxt with -solver");
    config = solver_config(flags.solver, flags.run);
    RunFlags own = flags.run;
    if (ranks->count() > 1 && !own.gpu.empty()) own.gpu = std::to_string(ranks->own_gpu(0));
    options = run_options(own);
  });
  options.ranks = ranks;
  options.reduce_in_bf16 = flags.reduce_bf16;
  options.traced = !flags.trace.empty();
  options.keep_gradients = flags.run.no_recompute;
  Solver solver(std::move(config), options,
                {split_commas(flags.weights), flags.snapshot, flags.resume});
  solver.prepare();

  // The writer touches its files at once, so it comes after the inputs have been checked.
  std::optional<MetricsWriter> metrics;
  ranks->together([&] {
    if (writes) solver.set_metrics_sink(metrics.emplace(flags.metrics, flags.tensorboard));
  });
  solver.set_action_source(watch_signals(flags.sigint_effect, flags.sighup_effect));
  solver.solve();
  if (writes && options.traced) write_output(flags.trace, timeline_json(solver.timeline()));
  ranks->together([&] {
    if (metrics) metrics->require_whole();
  });
}

}  // namespace

void train(const NetFlags& flags) {
  run_as_rank({flags.run.gpu, flags.cpu_ranks, flags.rank_timeout},
              [&](const auto& ranks) { train_among(ranks, flags); });
}

}  // namespace cortado::app
