// cortado train, test and device_query.
#include <atomic>
#include <csignal>
#include <cstdio>
#include <sstream>

#include "apps/cortado/classes.hpp"
#include "apps/cortado/launch.hpp"
#include "apps/cortado/setup.hpp"
#include "apps/cortado/study/json.hpp"
#include "apps/cortado/study/metrics.hpp"
#include "apps/cortado/study/output.hpp"
#include "data/files.hpp"
#include "framework/exchange.hpp"
#include "framework/log.hpp"
#include "framework/solver.hpp"
#include "framework/solver_state.hpp"
#include "framework/whole_set.hpp"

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

// The blobs of scores and labels that a confusion matrix is made from.
std::vector<std::string> confusion_blobs(const proto::NetParameter& net) {
  const proto::LayerParameter& layer = net.layer(scoring_layer(net, /*labelled=*/true));
  return {layer.bottom(0), layer.bottom(1)};
}

void test_whole_set(Net& net, WholeSet& all, const std::vector<std::string>& blobs,
                    const NetFlags& flags) {
  if (!blobs.empty()) {
    const Dims &scores = all.pass().sizes.at(blobs[0]), &labels = all.pass().sizes.at(blobs[1]);
    require(scores[0] == product(labels),
            "-per_class and -confusion need one label for each sample, but the scores are {}",
            to_string(scores));
  }
  log_info(fmt::format("Running for {} samples.", all.size()));
  Confusion confusion(net.class_names());
  const auto means = all.score([&](const Pass& pass, int64_t /*first*/, int64_t /*samples*/) {
    const auto read = [&](int i) {
      return pass.results->read(net.runtime().stream(), pass.blobs.at(blobs[i])).values;
    };
    if (!blobs.empty()) confusion.add(read(0), read(1));
    return true;
  });
  log_info(fmt::format("Loss: {:g}", means->loss));
  auto mean = means->outputs.begin();
  for (const Output& output : all.pass().outputs) {
    for (int64_t i = 0; i < all.pass().blobs.at(output.name).count(); ++i, ++mean) {
      log_info(fmt::format("{} = {:g}{}", output.name, *mean, weighted_suffix(output, *mean)));
    }
  }
  if (flags.per_class) std::fputs(confusion.per_class().c_str(), stdout);
  if (flags.confusion == "-") {
    std::fputs(confusion.csv().c_str(), stdout);
  } else if (!flags.confusion.empty()) {
    data::write_file(flags.confusion, confusion.csv());
  }
}

void describe(const Device& device) {
  const auto line = [](const char* name, const auto& value) {
    log_info(fmt::format("{:<31}{}", name, value));
  };
  if (device.is_cuda()) {
    line("Device id:", device.index);
    line("Major revision number:", device.architecture / 10);
    line("Minor revision number:", device.architecture % 10);
  }
  line("Name:", device.name);
  line("Total global memory:", device.memory_bytes);
  line("Free global memory:", device.free_bytes());
  if (device.is_cuda()) line("Total shared memory per block:", device.shared_bytes);
  line(device.is_cuda() ? "Number of multiprocessors:" : "Number of threads:", device.processors);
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

// Resumes or loads weights, as the flags and the solver's settings ask.
void set_starting_point(Solver& solver, const NetFlags& flags,
                        const proto::SolverParameter& settings) {
  Ranks& ranks = solver.runtime().ranks();
  std::string weights = flags.weights;
  if (weights.empty()) {
    for (const std::string& listed : settings.weights()) weights += listed + ",";
  }
  std::string snapshot = flags.snapshot;
  ranks.together([&] {
    if (!flags.resume || ranks.rank() > 0) return;
    snapshot = newest_whole_snapshot(settings.snapshot_prefix()).value_or("");
    if (snapshot.empty()) log_info("There is no snapshot to resume from, so the run starts afresh");
  });
  const std::string first_ranks = ranks.gather(snapshot)[0];
  if (flags.resume) snapshot = first_ranks;
  ranks.together([&] {
    if (!snapshot.empty()) {
      solver.restore(snapshot);
    } else if (!weights.empty()) {
      solver.load_weights(split_commas(weights));
    }
  });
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
    if (writes) require_outputs({flags.trace});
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
    if (writes) solver->set_metrics_sink(MetricsWriter(flags.metrics, flags.tensorboard));
    prepare_within_memory(solver->runtime(), batch_size(config.train_net),
                          [&](int64_t batch, const RunOptions& limited) {
                            set_batch_size(config.train_net, batch);
                            return Solver(config, limited).runtime().compile();
                          });
  });
  set_starting_point(*solver, flags, config.settings);
  watch_signals(*solver, flags);
  solver->solve();
  if (writes && options.traced) write_output(flags.trace, timeline_json(solver->timeline()));
}

}  // namespace

void train(const NetFlags& flags) {
  run_as_rank(flags, [&](const auto& ranks) { train_among(ranks, flags); });
}

void test(const NetFlags& flags) {
  proto::NetParameter config = read_model(flags.model, proto::TEST, flags.run);
  require(!flags.weights.empty(), "name the weights to score with -weights");
  adopt_class_names(config, split_commas(flags.weights));
  if (!flags.confusion.empty() && flags.confusion != "-") data::require_writable(flags.confusion);
  const bool by_class = flags.per_class || !flags.confusion.empty();
  const auto blobs = by_class ? confusion_blobs(config) : std::vector<std::string>();
  Net net(config, std::make_shared<Runtime>(run_options(flags.run, config)));
  std::optional<WholeSet> all;
  if (flags.whole_set || by_class) {
    all.emplace(net, std::set(blobs.begin(), blobs.end()));
  } else {
    net.forward_pass();
  }
  prepare_within_memory(net.runtime(), batch_size(config),
                        [&](int64_t batch, const RunOptions& options) {
                          set_batch_size(config, batch);
                          Net smaller(config, std::make_shared<Runtime>(options));
                          smaller.forward_pass();
                          return smaller.runtime().compile();
                        });
  log_report(load_weights({&net}, split_commas(flags.weights)));
  if (all) return test_whole_set(net, *all, blobs, flags);

  log_info(fmt::format("Running for {} iterations.", flags.iterations));
  double loss = 0;
  std::map<std::string, std::vector<double>> sums;
  for (int i = 0; i < flags.iterations; ++i) {
    loss += net.forward();
    for (const Output& output : net.outputs()) {
      const std::vector<float> values = net.blob(output.name).values;
      std::vector<double>& sum = sums[output.name];
      sum.resize(values.size());
      for (size_t j = 0; j < values.size(); ++j) {
        sum[j] += values[j];
        log_info(fmt::format("Batch {}, {} = {:g}", i, output.name, values[j]));
      }
    }
  }
  log_info(fmt::format("Loss: {:g}", loss / flags.iterations));
  for (const Output& output : net.outputs()) {
    for (const double sum : sums[output.name]) {
      const double mean = sum / flags.iterations;
      log_info(fmt::format("{} = {:g}{}", output.name, mean, weighted_suffix(output, mean)));
    }
  }
}

void device_query(const NetFlags& flags) {
  const std::string& gpus = flags.run.gpu;
  const std::string obstacle = flags.run.cpu ? "" : why_no_cuda();
  if (gpus.empty() && (flags.run.cpu || !obstacle.empty())) {
    if (!obstacle.empty()) log_info("No GPU can be used: " + obstacle);
    describe(Device::cpu());
  } else if (gpus.empty() || gpus == "all") {
    for (int i = 0; i < std::max(1, cuda_device_count()); ++i) describe(Device::cuda(i));
  } else {
    for (const std::string& gpu : split_commas(gpus))
      describe(Device::cuda(parse_count(gpu, "-gpu")));
  }
}

}  // namespace cortado::app
