#include "framework/net/core.hpp"

#include <algorithm>

#include "data/random.hpp"
#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/net/pairs.hpp"
#include "framework/net/recording/recorder.hpp"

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
  bool can_leave_scaling() const override { return whole_->can_leave_scaling(); }
  data::Record fill_unscaled(uint64_t key, int64_t position, const std::vector<std::byte*>& rows,
                             data::Leave leave) const override {
    return whole_->fill_unscaled(key, in_whole(position), rows, leave);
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

int64_t samples_per_pass(const NetCore& net, const Pass& pass) {
  if (!pass.feeds.empty()) return net.layers[pass.feeds[0]].feed->batch_size();
  for (const proto::LayerParameter& layer : net.config.layer()) {
    if (layer.bottom_size() > 0 || layer.type() == "Parameter") continue;
    const auto sizes = pass.sizes.find(layer.top(0));
    if (sizes != pass.sizes.end() && !sizes->second.empty()) return sizes->second[0];
  }
  return 1;
}

}  // namespace

NetCore::NetCore(proto::NetParameter net, std::shared_ptr<RunContext> shared, DataOptions options)
    : config(std::move(net)), context(std::move(shared)), data(std::move(options)) {
  google::protobuf::RepeatedPtrField<proto::LayerParameter> all;
  all.Swap(config.mutable_layer());
  // Before any data is opened, so that a net that can never run says so first.
  for (proto::LayerParameter& layer : all) add_layer(std::move(layer));
  // The first recording checks the layers, opens their data and declares their parameters.
  first_sizes = record({}).sizes;
  require_pairs_kept(*this);
  line_up_classes(*this);
}

void NetCore::add_layer(proto::LayerParameter layer) {
  within(place_of(layer), [&] { find_layer_type(layer.type()); });
  const int repeat = ++name_counts_[layer.name()];
  layers.emplace_back().key =
      repeat == 1 ? layer.name() : fmt::format("{} #{}", layer.name(), repeat);
  *config.add_layer() = std::move(layer);
}

// Queued copies may still be reading the prefetchers' buffers.
NetCore::~NetCore() {
  try {
    context->stream().synchronize();
  } catch (const Error& error) {
    log_warning(error.what());
  }
}

const data::Feed* NetCore::feed() const {
  for (const LayerState& layer : layers) {
    if (layer.feed) return layer.feed.get();
  }
  return nullptr;
}

uint64_t NetCore::feed_key(const LayerState& layer) const {
  const LayerState& leader =
      layer.shuffles_unasked ? *std::ranges::find_if(layers, &LayerState::shuffles_unasked) : layer;
  return data::mix(data::mix(context->options().seed, config.state().phase()), leader.key);
}

double NetCore::seconds_waited() const {
  double seconds = 0;
  for (const LayerState& layer : layers) {
    if (layer.prefetcher) seconds += layer.prefetcher->seconds_waited();
  }
  return seconds;
}

void NetCore::stop_feeding(LayerState& layer) const {
  if (!layer.prefetcher) return;
  context->stream().synchronize();
  layer.prefetcher.reset();
}

void NetCore::require_data() const {
  for (const LayerState& layer : layers) {
    if (!layer.missing.empty()) throw Error(layer.missing);
  }
  if (!label_fault.empty()) throw Error(label_fault);
}

std::vector<Parameter> NetCore::distinct_parameters() const {
  std::vector<Parameter> distinct;
  std::set<const ParameterRecord*> seen;
  for (const LayerState& layer : layers) {
    for (const Parameter& parameter : layer.parameters) {
      if (seen.insert(parameter.record).second) distinct.push_back(parameter);
    }
  }
  return distinct;
}

std::map<std::string, std::shared_ptr<Storage>> NetCore::states() const {
  std::map<std::string, std::shared_ptr<Storage>> all;
  for (const LayerState& layer : layers) {
    for (const auto& [which, storage] : layer.states)
      all[fmt::format("{} {} {}", layer.key, which.first, to_string(which.second))] = storage;
  }
  return all;
}

void NetCore::warn(int layer, const std::string& message) {
  const std::string line = place_of(config.layer(layer)) + ": " + message;
  if (warnings_.insert(line).second) log_warning(line);
}

Pass NetCore::record(const PassOptions& options) {
  Recorder recorder(*this, options);
  for (int i = 0; i < config.layer_size(); ++i) recorder.record_layer(i);
  return recorder.finish();
}

void NetCore::load(Pass& pass, Counters counters) {
  if (!pass.feeds.empty()) require_data();
  if (!pass.routine->bound) context->prepare();
  Stream& stream = context->stream();
  const Ranks& ranks = context->ranks();
  if (ranks.rank() > 0) counters.first_sample = ranks.rank() * samples_per_pass(*this, pass);
  context->set_counters(counters);
  for (const auto& [name, tensor] : pass.inputs) {
    const auto& input = inputs.contains(name) ? inputs.at(name) : given_data.at(name);
    require(tensor.sizes == input->sizes, "input \"{}\" is {}, but this pass was built for {}",
            name, to_string(input->sizes), to_string(tensor.sizes));
    if (input->values.empty() || pass.written[name].lock() == input) continue;
    pass.results->write(stream, tensor, input->values);
    pass.written[name] = input;
  }
  for (const int i : pass.feeds) {
    LayerState& layer = layers[i];
    if (!layer.prefetcher) {
      std::shared_ptr<data::Feed> feed = layer.feed;
      if (ranks.count() > 1) feed = std::make_shared<RankFeed>(feed, ranks);
      layer.prefetcher = std::make_unique<data::Prefetcher>(feed, stream.device(), layer.prefetch);
      if (layer.prefetcher->leaves() != data::Leave::nothing) {
        log_info(layer.prefetcher->leaves() == data::Leave::scaling
                     ? "The GPU scales the images, and the CPU decodes them"
                     : "The GPU scales the images, and decodes those that are plain JPEGs");
      }
    }
    within(place_of(config.layer(i)), [&] {
      layer.prefetcher->load(feed_key(layer), counters.pass, layer.batch->address(layer.fields[0]),
                             stream);
    });
  }
}

RunOptions recording_options(Precision precision) {
  return {.device = Device::cpu(), .precision = precision, .seed = 0};
}

std::unique_ptr<NetCore> empty_net(proto::Phase phase, Precision precision, DataOptions data) {
  proto::NetParameter empty;
  empty.mutable_state()->set_phase(phase);
  return std::make_unique<NetCore>(
      empty, std::make_shared<RunContext>(recording_options(precision)), std::move(data));
}

}  // namespace cortado::framework
