#include "framework/study/timed_step.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace cortado::framework {

std::shared_ptr<NetCore> stand_in_net(const proto::NetParameter& config, RunOptions options) {
  options.seed = 0;
  return std::make_shared<NetCore>(config, std::make_shared<RunContext>(options),
                                   DataOptions{MissingData::stand_in});
}

void give_unit_variances(NetCore& net) {
  for (int i = 0; i < net.config.layer_size(); ++i) {
    if (net.config.layer(i).type() != "BatchNorm" || net.config.layer(i).blobs_size() > 0) continue;
    for (const int number : {1, 2}) {  // the variance, and the weight of the sums
      const Parameter& parameter = net.layers[i].parameters[number];
      net.context->write(parameter, std::vector<float>(parameter.value.count(), 1));
    }
  }
}

TimedStep::TimedStep(const proto::NetParameter& config, const RunOptions& options)
    : handle(stand_in_net(config, options)) {
  if (config.state().phase() == proto::TEST) {
    forward_ = net().record({.frozen = true, .loss_by_default = true});
    return;
  }
  proto::SolverParameter sgd;
  sgd.set_momentum(0.9F);
  sgd.set_weight_decay(1e-4F);
  trainer_.emplace(net(), sgd, /*cure=*/"", /*timed=*/true);
}

void TimedStep::prepare() {
  proto::NetParameter config = net().config;
  context().prepare(batch_size(config), [&](int64_t batch, const RunOptions& probe) {
    set_batch_size(config, batch);
    return TimedStep(config, probe).context().compile();
  });
  give_unit_variances(net());
}

void TimedStep::queue(const Counters& counters) {
  ++queued_;
  context().set_counters(counters);
  context().run(*pass().routine);
}

float TimedStep::loss() {
  context().check_status();
  return pass().loss_value(context().stream());
}

std::vector<double> TimedStep::time_replays(int windows, int length, bool fed) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> seconds;
  for (int window = 0; window < windows; ++window) {
    context().stream().synchronize();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < length; ++i) {
      if (fed) net().load(pass(), {.pass = ++batches_fed_});
      queue({.pass = fed ? batches_fed_ : window * length + i});
    }
    context().stream().synchronize();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count() / length);
  }
  return seconds;
}

std::vector<double> TimedStep::time_launches(int repeats, int lead_in) {
  std::vector<std::vector<double>> samples(executable().steps().size());
  for (int repeat = 0; repeat < repeats; ++repeat) {
    for (int i = 0; i < lead_in; ++i) queue({});
    const std::vector<double> seconds = executable().time_steps(context().stream());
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

double robust_deviation(std::vector<double> values) {
  constexpr double kNormalFactor = 1.4826;
  const double middle = median(values);
  for (double& value : values) value = std::abs(value - middle);
  return kNormalFactor * median(values);
}

}  // namespace cortado::framework
