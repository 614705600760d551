#include "framework/net.hpp"

#include <algorithm>

#include "data/feed/prefetcher.hpp"
#include "data/random.hpp"
#include "framework/config/net_config.hpp"
#include "framework/log.hpp"
#include "framework/net/recorder.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

// One rank's batches of a feed.
class RankFeed : public data::Feed {
 public:
  RankFeed(std::shared_ptr<const Feed> whole, const Ranks& ranks)
      : whole_(std::move(whole)), ranks_(ranks) {
    fields_ = whole_->fields();
  }

  void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const override {
    whole_->fill(key, in_whole(position), rows);
  }
  std::string describe(uint64_t key, int64_t position) const override {
    return whole_->describe(key, in_whole(position));
  }

 private:
  int64_t in_whole(int64_t position) const {
    return ranks_.batch_of(position / batch_size()) * batch_size() + position % batch_size();
  }

  std::shared_ptr<const Feed> whole_;
  const Ranks& ranks_;
};

int64_t samples_per_pass(const Net& net, const Pass& pass) {
  if (net.feed() != nullptr) return net.feed()->batch_size();
  for (const proto::LayerParameter& layer : net.config().layer()) {
    if (layer.type() != "DummyData" && layer.type() != "Input") continue;
    if (const Dims& sizes = pass.sizes.at(layer.top(0)); !sizes.empty()) return sizes[0];
  }
  return 1;
}

}  // namespace

Net::Net(proto::NetParameter config, std::shared_ptr<Runtime> runtime)
    : config_(std::move(config)), runtime_(std::move(runtime)), layers_(config_.layer_size()) {
  std::map<std::string, int> seen;
  for (int i = 0; i < config_.layer_size(); ++i) {
    const std::string& name = config_.layer(i).name();
    // Before any data is opened, so that a net that can never run says so first.
    within(place_of(config_.layer(i)), [&] { LayerType::find(config_.layer(i).type()); });
    const int repeat = seen[name]++;
    layers_[i].key = repeat == 0 ? name : fmt::format("{} #{}", name, repeat + 1);
  }
  // The first recording checks the layers, opens their data and declares their parameters.
  for (const auto& [name, sizes] : record({}).sizes) blob_names_.insert(name);
}

// Queued copies may still be reading the prefetchers' buffers.
Net::~Net() {
  try {
    runtime_->stream().synchronize();
  } catch (const Error& error) {
    log_warning(error.what());
  }
}

const data::Feed* Net::feed() const {
  for (const LayerState& layer : layers_) {
    if (layer.feed) return layer.feed.get();
  }
  return nullptr;
}

std::vector<std::string> Net::class_names() const {
  if (config_.class_name().empty() && feed() != nullptr) return feed()->classes().names;
  return {config_.class_name().begin(), config_.class_name().end()};
}

double Net::seconds_waited() const {
  double seconds = 0;
  for (const LayerState& layer : layers_) {
    if (layer.prefetcher) seconds += layer.prefetcher->seconds_waited();
  }
  return seconds;
}

std::vector<Parameter> Net::distinct_parameters() const {
  std::vector<Parameter> distinct;
  std::set<const ParameterRecord*> seen;
  for (const LayerState& layer : layers_) {
    for (const Parameter& parameter : layer.parameters) {
      if (seen.insert(parameter.record).second) distinct.push_back(parameter);
    }
  }
  return distinct;
}

Array Net::read(const Parameter& parameter) {
  runtime_->parameters().initialize(runtime_->stream(), runtime_->options().seed);
  return runtime_->parameters().read(runtime_->stream(), parameter);
}

void Net::write(const Parameter& parameter, const std::vector<float>& values) {
  runtime_->parameters().initialize(runtime_->stream(), runtime_->options().seed);
  runtime_->parameters().write(runtime_->stream(), parameter, values);
}

Array Net::gradient(const Parameter& parameter) {
  const Storage& gradients = *runtime_->parameters().gradients;
  if (!parameter.record->learns() || !gradients.allocated()) {
    return {parameter.value.sizes, std::vector<float>(parameter.value.count())};
  }
  return gradients.read(runtime_->stream(), ParameterStore::view_in(gradients, parameter.value));
}

void Net::set_input(const std::string& name, Array values) {
  require(inputs_.contains(name), "the net has no input \"{}\". {}", name,
          suggest(name, keys_of(inputs_)));
  require(!values.values.empty() && product(values.sizes) == std::ssize(values.values),
          "input \"{}\" was given {} values for the sizes {}", name, values.values.size(),
          to_string(values.sizes));
  inputs_[name] = std::move(values);
  ++inputs_version_;
}

void Net::set_memory_data(const std::string& layer, Array samples, Array labels) {
  for (int i = 0; i < config_.layer_size(); ++i) {
    if (config_.layer(i).name() != layer || config_.layer(i).type() != "MemoryData") continue;
    LayerState& state = layers_[i];
    labels.sizes = {std::ssize(labels.values)};
    const Dims given = samples.sizes;
    std::shared_ptr<data::Feed> feed =
        data::array_feed({std::move(samples), std::move(labels)}, state.feed->batch_size());
    require(feed->fields()[0].sizes == state.fields[0].sizes,
            "{}: it makes batches of {}, but the samples are {}", place_of(config_.layer(i)),
            to_string(state.fields[0].sizes), to_string(given));
    runtime_->stream().synchronize();
    state.prefetcher.reset();
    state.feed = feed;
    next_pass_ = 0;
    return;
  }
  fail("the net has no MemoryData layer \"{}\"", layer);
}

void Net::keep(const std::string& blob) {
  require(blob_names_.contains(blob), "{}: the net has no blob \"{}\". {}", config_.origin(), blob,
          suggest(blob, {blob_names_.begin(), blob_names_.end()}));
  if (kept_.insert(blob).second) passes_.clear();
}

Pass& Net::cached_pass(bool backward) {
  constexpr size_t kCachedPasses = 16;
  const auto found = std::find_if(passes_.begin(), passes_.end(), [&](const CachedPass& cached) {
    return cached.backward == backward &&
           std::all_of(inputs_.begin(), inputs_.end(), [&](const auto& input) {
             return cached.pass.inputs.at(input.first).sizes == input.second.sizes;
           });
  });
  if (found != passes_.end()) {
    std::rotate(found, found + 1, passes_.end());
  } else {
    passes_.push_back({backward, record({.backward = backward, .blobs = kept_})});
    if (passes_.size() > kCachedPasses) passes_.pop_front();
  }
  return passes_.back().pass;
}

float Net::run_next(bool backward) {
  Pass& pass = cached_pass(backward);
  load(pass, {.pass = next_pass_++});
  runtime_->run(*pass.program);
  last_run_ = pass;
  runtime_->check_status();
  return pass.results->read(runtime_->stream(), pass.loss).values[0];
}

const std::vector<Output>& Net::outputs() const {
  require(last_run_.has_value(), "the net has not run yet");
  return last_run_->outputs;
}

Array Net::read_result(const std::string& name, std::map<std::string, Tensor> Pass::* results) {
  require(last_run_ && ((*last_run_).*results).contains(name),
          "the last run has no such result for \"{}\"; keep() the blob before running", name);
  return last_run_->results->read(runtime_->stream(), ((*last_run_).*results).at(name));
}

Array Net::blob(const std::string& name) { return read_result(name, &Pass::blobs); }

Array Net::blob_gradient(const std::string& name) { return read_result(name, &Pass::gradients); }

Pass Net::record(const PassOptions& options) { return Recorder(*this, options).record(); }

uint64_t Net::feed_key(const LayerState& layer) const {
  return data::mix(data::mix(runtime_->options().seed, config_.state().phase()), layer.key);
}

void Net::load(Pass& pass, Counters counters) {
  if (!pass.program->bound) runtime_->prepare();
  Stream& stream = runtime_->stream();
  const Ranks& ranks = runtime_->ranks();
  if (ranks.rank() > 0) counters.first_sample = ranks.rank() * samples_per_pass(*this, pass);
  runtime_->set_counters(counters);
  if (pass.inputs_version != inputs_version_) {
    for (const auto& [name, input] : inputs_) {
      const Tensor& tensor = pass.inputs.at(name);
      require(tensor.sizes == input.sizes, "input \"{}\" is {}, but this pass was built for {}",
              name, to_string(input.sizes), to_string(tensor.sizes));
      if (!input.values.empty()) pass.results->write(stream, tensor, input.values);
    }
    pass.inputs_version = inputs_version_;
  }
  for (int i = 0; i < config_.layer_size(); ++i) {
    LayerState& layer = layers_[i];
    if (!layer.feed) continue;
    if (!layer.prefetcher) {
      std::shared_ptr<data::Feed> feed = layer.feed;
      if (ranks.count() > 1) feed = std::make_shared<RankFeed>(feed, ranks);
      layer.prefetcher = std::make_unique<data::Prefetcher>(feed, stream.device(), layer.prefetch);
    }
    within(place_of(config_.layer(i)), [&] {
      layer.prefetcher->load(feed_key(layer), counters.pass, layer.batch->address(layer.fields[0]),
                             stream);
    });
  }
}

}  // namespace cortado::framework
