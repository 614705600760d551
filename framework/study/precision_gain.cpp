#include "framework/study/precision_gain.hpp"

#include "framework/config/net_text.hpp"
#include "framework/log_output.hpp"
#include "framework/study/timed_step.hpp"

namespace cortado::framework {
namespace {

struct StepCost {
  double seconds = 0;
  size_t bytes = 0;
};

// Opening a source again may take minutes, so constants of the same sizes take its place.
proto::NetParameter without_sources(const NetCore& net) {
  proto::NetParameter config = bare_net(net.config);
  for (int i = 0; i < config.layer_size(); ++i) {
    if (!net.layers[i].feed) continue;
    proto::LayerParameter constants;
    constants.set_name(config.layer(i).name());
    constants.set_type("DummyData");
    for (const std::string& top : config.layer(i).top()) {
      constants.add_top(top);
      const Dims& sizes = net.first_sizes.at(top);
      constants.mutable_dummy_data_param()->add_shape()->mutable_dim()->Add(sizes.begin(),
                                                                            sizes.end());
    }
    *config.mutable_layer(i) = constants;
  }
  return config;
}

StepCost estimate_step(const proto::NetParameter& config, Device card, Precision precision) {
  const QuietLog quiet;
  card.index = -1;
  card.memory_bytes = 0;  // no limit, so nothing is recomputed
  TimedStep step(config, {.device = card, .precision = precision});
  StepCost cost{.bytes = step.context().compile().needed};
  for (const Step& launch : step.executable().steps()) cost.seconds += launch.choice.seconds;
  return cost;
}

}  // namespace

void log_gain_of_auto(const NetCore& net) {
  const RunOptions& options = net.context->options();
  if (!options.precision_by_default || !options.device.is_cuda() || options.ranks->rank() > 0)
    return;
  const Precision fastest = automatic_precision(options.device);
  std::string gain;
  try {
    const proto::NetParameter config = without_sources(net);
    const StepCost now = estimate_step(config, options.device, options.precision);
    const StepCost then = estimate_step(config, options.device, fastest);
    if (then.seconds == 0) return;
    gain = fmt::format(
        ", where a step is estimated to run {:.1f} times as fast in {:.0f}% of the memory",
        now.seconds / then.seconds,
        100.0 * static_cast<double>(then.bytes) / static_cast<double>(now.bytes));
  } catch (const Error&) {
    gain.clear();  // a layer needs the real data, which is no reason to stop the run
  }
  log_info(fmt::format("No precision is named. -precision auto would give {}{}",
                       precision_name(fastest), gain));
}

}  // namespace cortado::framework
