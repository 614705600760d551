// cortado time: each layer's share of a step, and then the step as it really runs.
#include <algorithm>
#include <chrono>

#include "apps/cortado/setup.hpp"
#include "framework/log.hpp"
#include "framework/trainer.hpp"
#include "framework/weights.hpp"

namespace cortado::app {

using namespace framework;

namespace {

constexpr int kWindows = 5;

// A training step with SGD, or in the TEST phase a forward pass.
class TimedStep {
 public:
  TimedStep(const proto::NetParameter& config, const RunOptions& options)
      : net(config, std::make_shared<Runtime>(options)) {
    if (config.state().phase() == proto::TEST) return;
    proto::SolverParameter sgd;
    sgd.set_momentum(0.9F);
    sgd.set_weight_decay(1e-4F);
    trainer_.emplace(net, sgd);
  }

  bool trains() const { return trainer_.has_value(); }
  Pass& pass() { return trainer_ ? trainer_->pass() : net.forward_pass(); }

  Net net;

 private:
  std::optional<Trainer> trainer_;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// The median seconds of each launch, when they run one after another.
std::vector<double> time_launches(Executable& executable, Stream& stream, int repeats) {
  std::vector<std::vector<double>> samples(executable.steps().size());
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const std::vector<double> seconds = executable.time_steps(stream);
    for (size_t i = 0; i < samples.size(); ++i) samples[i].push_back(seconds[i]);
  }
  std::vector<double> medians(samples.size());
  std::transform(samples.begin(), samples.end(), medians.begin(), median);
  return medians;
}

// The seconds that a step takes in each of a few windows of replays.
std::vector<double> time_replays(Runtime& runtime, Program& program, int iterations) {
  using Clock = std::chrono::steady_clock;
  const int windows = std::min(kWindows, iterations), length = iterations / windows;
  std::vector<double> seconds;
  for (int window = 0; window < windows; ++window) {
    runtime.stream().synchronize();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < length; ++i) {
      // The rate stays 0, so the update does all its work but the weights cannot drift to NaN.
      runtime.set_counters({.pass = window * length + i});
      runtime.run(program);
    }
    runtime.stream().synchronize();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count() / length);
  }
  return seconds;
}

void print_launches(const std::vector<Step>& steps, const std::vector<double>& seconds,
                    const Device& device) {
  fmt::print("step\tus\tfloor_us\tlayer\tengine\tproblem\n");
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    fmt::print("{}\t{:.1f}\t{:.1f}\t{}{}{}\t{}\t{}\n", i, seconds[i] * 1e6,
               floor_seconds(step.problem, device) * 1e6, step.labels.empty() ? "" : step.labels[0],
               step.beside ? " (beside)" : "", step.recomputed ? " (recomputed)" : "",
               step.choice.name(), step.problem.to_string());
  }
}

// A fused launch counts towards its main layer.
void log_layers(const Net& net, const std::vector<Step>& steps, const std::vector<double>& seconds,
                int iterations) {
  std::map<std::string, double> milliseconds;
  for (size_t i = 0; i < steps.size(); ++i) {
    milliseconds[steps[i].labels.empty() ? "" : steps[i].labels[0]] += seconds[i] * 1e3;
  }
  log_info("Average time per layer: ");
  double forward = 0, backward = 0;
  for (const proto::LayerParameter& layer : net.config().layer()) {
    const double out = std::exchange(milliseconds[layer.name()], 0);
    const double back = std::exchange(milliseconds[layer.name() + " backward"], 0);
    log_info(fmt::format("{:>10}\tforward: {:g} ms.", layer.name(), out));
    log_info(fmt::format("{:>10}\tbackward: {:g} ms.", layer.name(), back));
    forward += out;
    backward += back;
  }
  log_info(fmt::format("Average Forward pass: {:g} ms.", forward));
  log_info(fmt::format("Average Backward pass: {:g} ms.", backward));
  log_info(fmt::format("Average Forward-Backward: {:g} ms.", forward + backward));
  log_info(fmt::format("Total Time: {:g} ms.", (forward + backward) * iterations));
}

}  // namespace

void time_net(const NetFlags& flags) {
  proto::NetParameter config =
      read_model(flags.model, flags.phase == "TEST" ? proto::TEST : proto::TRAIN, flags.run);
  RunOptions options = run_options(flags.run, config);
  options.stand_ins = true;
  options.seed = 0;
  TimedStep step(config, options);
  Pass& pass = step.pass();
  Runtime& runtime = step.net.runtime();
  const int64_t batch = batch_size(config);
  prepare_within_memory(runtime, batch, [&](int64_t smaller, const RunOptions& probe) {
    set_batch_size(config, smaller);
    TimedStep trial(config, probe);
    trial.pass();
    return trial.net.runtime().compile();
  });
  if (!flags.weights.empty()) log_report(load_weights({&step.net}, split_commas(flags.weights)));

  // One batch is loaded and stays on the device. A GPU needs a few replays to reach its clock.
  step.net.load(pass, {});
  time_replays(runtime, *pass.program, options.device.is_cuda() ? kWindows : 1);
  log_info(
      fmt::format("Initial loss: {:g}", pass.results->read(runtime.stream(), pass.loss).values[0]));
  runtime.check_status();

  log_info("*** Benchmark begins ***");
  log_info(fmt::format("Testing for {} iterations.", flags.iterations));
  const std::vector<double> windows = time_replays(runtime, *pass.program, flags.iterations);
  const size_t peak = memory_use(options.device.kind).peak;
  Executable& executable = *pass.program->executable;
  const std::vector<double> seconds =
      time_launches(executable, runtime.stream(), std::min(kWindows, flags.iterations));
  runtime.check_status();

  if (flags.steps) print_launches(executable.steps(), seconds, options.device);
  log_layers(step.net, executable.steps(), seconds, flags.iterations);
  const auto [fastest, slowest] = std::minmax_element(windows.begin(), windows.end());
  log_info(fmt::format("{}: {:.3f} ms (median of {} windows, {:.3f} to {:.3f}), {} launches",
                       step.trains() ? "Training step" : "Forward pass", median(windows) * 1e3,
                       windows.size(), *fastest * 1e3, *slowest * 1e3, seconds.size()));
  log_info(fmt::format("Throughput: {:.1f} images/s at batch {}", batch / median(windows), batch));
  log_info(fmt::format("Peak memory: {:.1f} MiB", peak / 0x1p20));
  log_info("*** Benchmark ends ***");
}

}  // namespace cortado::app
