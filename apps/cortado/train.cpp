// cortado train: sets up a solver on each rank, and runs it.
#include <atomic>
#include <csignal>
#include <sstream>

#include "apps/cortado/launch.hpp"
#include "apps/cortado/setup.hpp"
#include "apps/cortado/starting_point.hpp"
#include "apps/cortado/study/json.hpp"
#include "apps/cortado/study/metrics.hpp"
#include "apps/cortado/study/output.hpp"
#include "data/outputs.hpp"
#include "framework/distributed/exchange.hpp"
#include "framework/log.hpp"
#include "framework/solver.hpp"

namespace cortado::app {

using namespace framework;

namespace {

std::atomic<bool> got_sigint = false, got_sighup = false, got_sigterm = false;

Solver::Action action_of(const std::string& effect) {
  if (effect == "stop") return Solver::Action::stop;
  return effect == "snapshot" ? Solver::Action::snapshot : Solver::Action::none;
}

void watch_signals(Solver& solver, const NetFlags& flags) {
  struct sigaction action = {};
  action.sa_handler = [](int signal) {
    (signal == SIGINT ? got_sigint : signal == SIGHUP ? got_sighup : got_sigterm) = true;
  };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGHUP, SIGTERM}) sigaction(signal, &action, nullptr);
  solver.set_action_source([&flags] {
    if (got_sigterm) return Solver::Action::snapshot_and_stop;
    if (got_sighup.exchange(false)) return action_of(flags.sighup_effect);
    return got_sigint.exchange(false) ? action_of(flags.sigint_effect) : Solver::Action::none;
  });
}

// What ranks must agree on, a line for each item. Where an item was read from does not matter.
std::string shared_settings(const SolverConfig& config, const RunOptions& options) {
  std::string all = config.settings.DebugString() + config.train_net.DebugString();
  for (const proto::NetParameter& net : config.test_nets) all += net.DebugString();
  std::string text = fmt::format("device {}\nprecision {}\nreduce_bf16 {}\n",
                                 options.device.is_cuda() ? "GPU" : "CPU",
                                 precision_name(options.precision), options.reduce_in_bf16);
  std::istringstream lines(all);
  for (std::string line; std::getline(lines >> std::ws, line);) {
    if (!line.starts_with("origin: ")) text += line + "\n";
  }
  return text;
}

SolverConfig read_training(const NetFlags& flags) {
  require(!flags.solver.empty(), "name the solver's prototxt with -solver");
  require(flags.snapshot.empty() || flags.weights.empty(),
          "give -snapshot to resume or -weights to fine-tune, not both");
  require(flags.snapshot.empty() || !flags.resume,
          "give -snapshot to name a snapshot or -resume to find the newest, not both");
  Overrides overrides = overrides_of(flags.run);
  SolverConfig config = read_solver(flags.solver, overrides, state_of(flags.run));
  overrides.require_all_used();
  if (flags.run.batch > 0) set_batch_size(config.train_net, flags.run.batch);
  return config;
}

// In Chrome's trace format, with a row for the step's own stream and one for the collectives.
std::string timeline_json(const std::vector<StepSpan>& spans) {
  std::string events;
  for (const StepSpan& span : spans) {
    events += fmt::format(
        R"({}{{"ph": "X", "name": {}, "pid": 0, "tid": {}, "ts": {:.1f}, "dur": {:.1f}, )"
        R"("args": {{"bytes": {}}}}})",
        events.empty() ? "\n" : ",\n", json_string(span.name), span.bytes > 0 ? 2 : 1,
        span.start * 1e6, (span.end - span.start) * 1e6, span.bytes);
  }
  return R"({"version": 1, "traceEvents": [)" + events + "\n]}\n";
}

void train_among(const std::shared_ptr<LaunchedRanks>& ranks, const NetFlags& flags) {
  const bool alone = ranks->count() == 1, writes = ranks->rank() == 0;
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
    config = read_training(flags);
    RunFlags own = flags.run;
    const bool cpu_asked = own.cpu || config.settings.solver_mode() == proto::SolverParameter::CPU;
    if (!own.gpu.empty() || !cpu_asked) own.gpu = ranks->own_gpu(own.gpu);
    options = run_options(own, config.train_net, config.settings);
  });
  options.ranks = ranks;
  options.reduce_in_bf16 = flags.reduce_bf16 && !alone;
  options.traced = !flags.trace.empty();
  if (!alone) {
    ranks->require_same(shared_settings(config, options), "give all the same configs and flags");
    options.seed = std::stoull(ranks->gather(std::to_string(options.seed))[0]);
    if (options.device.is_cuda()) ranks->connect(options.device, flags.run.gpu);
    log_info(fmt::format("Training on {} ranks, each with a batch of its own", ranks->count()));
  }

  std::optional<Solver> solver;
  ranks->together([&] {
    solver.emplace(config, options);
    prepare_within_memory(solver->runtime(), batch_size(config.train_net),
                          [&](int64_t batch, const RunOptions& limited) {
                            set_batch_size(config.train_net, batch);
                            return Solver(config, limited).runtime().compile();
                          });
  });
  set_starting_point(*solver, flags);
  // The writer touches its files at once, so it comes after the inputs have been checked.
  ranks->together([&] {
    if (writes) solver->set_metrics_sink(MetricsWriter(flags.metrics, flags.tensorboard));
  });
  watch_signals(*solver, flags);
  solver->solve();
  if (writes && options.traced) write_output(flags.trace, timeline_json(solver->timeline()));
}

}  // namespace

void train(const NetFlags& flags) {
  run_as_rank(flags, [&](const auto& ranks) { train_among(ranks, flags); });
}

}  // namespace cortado::app
