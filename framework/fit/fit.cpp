#include "framework/fit.hpp"

#include "data/files.hpp"
#include "framework/fit/configs.hpp"
#include "framework/fit/folder.hpp"
#include "framework/log_output.hpp"
#include "framework/net/classes.hpp"
#include "framework/study/report.hpp"
#include "framework/train/metrics.hpp"

namespace cortado::framework {
namespace {

// Returns whether it ran to its end.
bool train_in(const RunFolder& folder, const Recipe& recipe, const RunSettings& run,
              const FitHooks& hooks) {
  RunOptions options = run_options(run);
  options.keep_gradients = run.no_recompute;
  SolverConfig config = solver_config(folder / kFitSolver, run);
  // The usual one names fields of a file that the user did not write.
  config.divergence_cure =
      fmt::format("check the data, or give a lower rate, such as -rate {:.2g}", recipe.rate / 10);
  Solver solver(std::move(config), options, {.resume = true});
  solver.prepare();
  const MetricsWriter metrics(folder / kFitMetrics, "");
  solver.set_metrics_sink(metrics);
  bool stopped = false;
  solver.set_action_source([&] {
    const Solver::Action action = hooks.action ? hooks.action() : Solver::Action::none;
    stopped |= action == Solver::Action::stop || action == Solver::Action::snapshot_and_stop;
    return action;
  });
  const int64_t first = solver.iteration();
  solver.solve();
  if (!stopped && solver.iteration() == first)
    log_warning(fmt::format("{} was finished already, so nothing was trained", folder.path()));
  metrics.require_whole();
  return !stopped;
}

}  // namespace

FitResult fit(const FitSettings& settings, const FitHooks& hooks) {
  // The configs say these, so that they alone give the same run.
  RunSettings run = settings.run;
  run.batch = 0;
  run.assignments.clear();
  run.precision.clear();
  const Recipe recipe = choose_recipe(settings, !run.cpu && cuda_device_count() > 0);
  std::vector<std::string> sources = {recipe.set.training.source};
  if (recipe.set.validation) sources.push_back(recipe.set.validation->source);
  const RunFolder folder(settings.out, settings.data, sources, config_files(recipe));
  std::vector<FitChoice> choices = recipe.choices;
  choices.push_back({"out", folder.path(), settings.out.empty() ? "named after the data" : ""});
  if (hooks.begin) hooks.begin(recipe.found(), choices);

  FitResult result{.folder = folder.path(), .finished = train_in(folder, recipe, run, hooks)};
  if (!result.finished) return result;
  result.task = task_name(recipe.set.task);
  result.weights = folder / kBestWeights;
  result.report = folder / kFitReport;
  const QuietLog quiet;
  const Results results = score_set({.weights = {result.weights}}, run_options(run),
                                    {.whole_set = true, .mistakes = kMistakesInReport});
  result.measures = results.measures.overall;
  data::write_file(
      result.report,
      report_page(nullptr, {{folder.path(), read_curves(folder / kFitMetrics)}}, &results));
  return result;
}

}  // namespace cortado::framework
