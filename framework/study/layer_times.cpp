#include "framework/study/layer_times.hpp"

#include <algorithm>

#include "framework/log.hpp"
#include "framework/study/describe.hpp"
#include "framework/study/precision_gain.hpp"

namespace cortado::framework {
namespace {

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
    const double back =
        std::exchange(milliseconds[Author{layer.name(), /*backward=*/true}.label()], 0);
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

TimedLaunches log_layer_times(const StudySettings& settings, int iterations) {
  constexpr int kMostWindows = 5;
  const Subject subject(settings);
  const RunOptions& options = subject.options;
  const int64_t batch = batch_size(subject.net);
  TimedStep step(subject.net, options);
  log_gain_of_auto(step.net());
  step.prepare();
  subject.source.load_into(step.handle, /*whole=*/false);

  // One batch is loaded and stays on the device. A GPU needs a few replays to reach its clock.
  step.net().load(step.pass(), {});
  step.time_replays(options.device.is_cuda() ? kMostWindows : 1, 1);
  log_info(fmt::format("Initial loss: {:g}", step.loss()));

  log_info("*** Benchmark begins ***");
  log_info(fmt::format("Testing for {} iterations.", iterations));
  const int count = std::min(kMostWindows, iterations);
  const std::vector<double> windows = step.time_replays(count, iterations / count);
  const size_t peak = memory_use(options.device.kind).peak;
  const Executable& executable = step.executable();
  const std::vector<double> seconds = step.time_launches(count);
  step.context().check_status();

  log_layers(step.handle, executable.steps(), seconds, iterations);
  const auto [fastest, slowest] = std::minmax_element(windows.begin(), windows.end());
  log_info(fmt::format("{}: {:.3f} ms (median of {} windows, {:.3f} to {:.3f}), {} launches",
                       step.trains() ? "Training step" : "Forward pass", median(windows) * 1e3,
                       windows.size(), *fastest * 1e3, *slowest * 1e3, seconds.size()));
  log_info(fmt::format("Throughput: {:.1f} images/s at batch {}", batch / median(windows), batch));
  log_info(fmt::format("Peak memory: {:.1f} MiB", peak / 0x1p20));
  log_info("*** Benchmark ends ***");
  return {options.device, executable.steps(), seconds};
}

}  // namespace cortado::framework
