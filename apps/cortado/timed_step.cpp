#include "apps/cortado/timed_step.hpp"

#include <algorithm>
#include <chrono>

namespace cortado::app {

using namespace framework;

namespace {

RunOptions with_stand_ins(RunOptions options) {
  options.stand_ins = true;
  options.seed = 0;
  return options;
}

}  // namespace

TimedStep::TimedStep(const proto::NetParameter& config, const RunOptions& options)
    : net(config, std::make_shared<Runtime>(with_stand_ins(options))) {
  if (config.state().phase() == proto::TEST) {
    net.forward_pass();
    return;
  }
  proto::SolverParameter sgd;
  sgd.set_momentum(0.9F);
  sgd.set_weight_decay(1e-4F);
  trainer_.emplace(net, sgd);
}

void TimedStep::prepare() {
  proto::NetParameter config = net.config();
  prepare_within_memory(runtime(), batch_size(config), [&](int64_t batch, const RunOptions& probe) {
    set_batch_size(config, batch);
    return TimedStep(config, probe).runtime().compile();
  });
}

void TimedStep::queue(const Counters& counters) {
  runtime().set_counters(counters);
  runtime().run(*pass().program);
}

float TimedStep::loss() {
  runtime().check_status();
  return pass().results->read(runtime().stream(), pass().loss).values[0];
}

std::vector<double> TimedStep::time_replays(int windows, int length) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> seconds;
  for (int window = 0; window < windows; ++window) {
    runtime().stream().synchronize();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < length; ++i) queue({.pass = window * length + i});
    runtime().stream().synchronize();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count() / length);
  }
  return seconds;
}

std::vector<double> TimedStep::time_launches(int repeats, int lead_in) {
  std::vector<std::vector<double>> samples(executable().steps().size());
  for (int repeat = 0; repeat < repeats; ++repeat) {
    for (int i = 0; i < lead_in; ++i) queue({});
    const std::vector<double> seconds = executable().time_steps(runtime().stream());
    for (size_t i = 0; i < samples.size(); ++i) samples[i].push_back(seconds[i]);
  }
  std::vector<double> medians(samples.size());
  std::transform(samples.begin(), samples.end(), medians.begin(), median);
  return medians;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace cortado::app
