#include "framework/net.hpp"

#include <algorithm>

#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/net/runner.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

// The tops that a caller may give values for.
std::vector<std::string> input_names(const NetCore& net) {
  std::vector<std::string> names = keys_of(net.inputs);
  for (int i = 0; i < net.config.layer_size(); ++i) {
    const auto& tops = net.config.layer(i).top();
    if (net.layers[i].feed) names.insert(names.end(), tops.begin(), tops.end());
  }
  return names;
}

Array read_result(NetCore& net, const std::string& name, const char* kind,
                  std::map<std::string, Tensor> Pass::* results) {
  require(net.last_run && ((*net.last_run).*results).contains(name),
          "the last run left no {} for \"{}\"; keep the blob, and run the net again", kind, name);
  return net.last_run->results->read(net.context->stream(), ((*net.last_run).*results).at(name));
}

}  // namespace

Net::Net(proto::NetParameter config, const std::shared_ptr<Runtime>& runtime) {
  const std::shared_ptr<RunContext> context = runtime->context(config);
  core_ = std::make_shared<NetCore>(std::move(config), context);
  runner_ = std::make_unique<Runner>(*core_);
}

Net::Net(std::shared_ptr<NetCore> core)
    : core_(std::move(core)), runner_(std::make_unique<Runner>(*core_)) {}

Net::~Net() = default;

const proto::NetParameter& Net::config() const { return core_->config; }

std::vector<std::string> Net::class_names() const {
  return {core_->classes.name().begin(), core_->classes.name().end()};
}

std::vector<Parameter> Net::distinct_parameters() const { return core_->distinct_parameters(); }

std::map<std::string, Dims> Net::blob_sizes() { return core_->record({.given_data = true}).sizes; }

Array Net::read(const Parameter& parameter) { return core_->context->read(parameter); }

void Net::write(const Parameter& parameter, const std::vector<float>& values) {
  core_->context->write(parameter, values);
}

Array Net::gradient(const Parameter& parameter) {
  const ParameterStore& store = core_->context->parameters();
  const GradientState::Kind kind = store.gradient_state.kind;
  require(kind == GradientState::kept || !parameter.record->learns(),
          "parameter {} has no gradient: {}", parameter.record->name,
          kind == GradientState::none ? "run a backward pass or a step first"
                                      : "a step under a memory limit keeps none, nor one with "
                                        "keep_gradients off; set snapshot_diff, or lift the limit");
  return store.gradient(parameter, [&](const Tensor& view) {
    const Storage& storage = store.gradients->holds(view) ? *store.gradients : *store.gradient_unit;
    return storage.read(core_->context->stream(), view);
  });
}

void Net::clear_gradients() { core_->context->parameters().gradient_state = {}; }

void Net::set_input(const std::string& name, Array values) {
  const std::vector<std::string> names = input_names(*core_);
  require(std::ranges::count(names, name) > 0, "the net has no input \"{}\". {}", name,
          suggest(name, names));
  require(!values.values.empty() && product(values.sizes) == std::ssize(values.values),
          "input \"{}\" was given {} values for the sizes {}", name, values.values.size(),
          to_string(values.sizes));
  Inputs& inputs = core_->inputs.contains(name) ? core_->inputs : core_->given_data;
  inputs[name] = std::make_shared<const Array>(std::move(values));
}

void Net::read_own_data() { core_->given_data.clear(); }

void Net::set_memory_data(const std::string& layer, Array samples, Array labels) {
  for (int i = 0; i < config().layer_size(); ++i) {
    if (config().layer(i).name() != layer || config().layer(i).type() != "MemoryData") continue;
    LayerState& state = core_->layers[i];
    labels.sizes = {std::ssize(labels.values)};
    const Dims given = samples.sizes;
    std::shared_ptr<data::Feed> feed =
        data::array_feed({std::move(samples), std::move(labels)}, state.feed->batch_size());
    require(feed->fields()[0].sizes == state.fields[0].sizes,
            "{}: it makes batches of {}, but the samples are {}", place_of(config().layer(i)),
            to_string(state.fields[0].sizes), to_string(given));
    core_->stop_feeding(state);
    state.feed = feed;
    core_->next_pass = 0;
    runner_->forget_forward();
    return;
  }
  fail("the net has no MemoryData layer \"{}\"", layer);
}

void Net::keep(const std::string& blob) {
  require(core_->first_sizes.contains(blob), "{}: the net has no blob \"{}\". {}",
          config().origin(), blob, suggest(blob, keys_of(core_->first_sizes)));
  runner_->keep(blob);
}

float Net::forward() { return runner_->forward(); }

float Net::forward_backward() { return runner_->forward_backward(); }

void Net::backward(const std::map<std::string, Array>& seeds) { runner_->backward(seeds); }

const std::vector<Output>& Net::outputs() const {
  require(core_->last_run != nullptr, "the net has not run yet");
  return core_->last_run->outputs;
}

Array Net::blob(const std::string& name) {
  return read_result(*core_, name, "value", &Pass::blobs);
}

Array Net::blob_gradient(const std::string& name) {
  require(!core_->last_run || runner_->has_gradients(),
          "the last run left no gradient for \"{}\"; run a backward pass first", name);
  return read_result(*core_, name, "gradient", &Pass::gradients);
}

bool Net::has_blob_gradient(const std::string& name) const {
  return runner_->has_gradients() && core_->last_run->gradients.contains(name);
}

}  // namespace cortado::framework
