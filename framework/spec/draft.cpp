#include "framework/spec/draft.hpp"

#include <algorithm>

#include "framework/config/net_text.hpp"
#include "framework/log_output.hpp"

namespace cortado::framework {

void Draft::Phase::add(const proto::LayerParameter& layer, int number, proto::Phase phase) {
  if (!net) {
    net = empty_net(phase, Precision::fp32, {MissingData::defer});
    recorder = std::make_unique<Recorder>(*net, PassOptions());
  }
  net->add_layer(layer);
  recorder->record_layer(net->config.layer_size() - 1);
  names.insert(layer.name());
  for (const std::string& top : layer.top()) writers[top] = number;
  for (int i = 0; i < layer.top_size(); ++i)
    blobs[layer.top(i)] = recorder->layers.back().tops[i]->tensor.sizes;
}

bool Draft::belongs(const proto::LayerParameter& layer, proto::Phase phase) {
  proto::NetState state;
  state.set_phase(phase);
  return is_selected(layer, state);
}

void Draft::record(const proto::LayerParameter& layer, int number) {
  for (const proto::Phase phase : {proto::TRAIN, proto::TEST}) {
    if (belongs(layer, phase)) phases_[phase].add(layer, number, phase);
  }
}

void Draft::add(proto::LayerParameter layer) {
  const auto has_bottoms = [&](proto::Phase phase) {
    return std::ranges::all_of(layer.bottom(), [&](const std::string& name) {
      return phases_[phase].blobs.contains(name);
    });
  };
  if (layer.include().empty() && layer.exclude().empty() &&
      has_bottoms(proto::TRAIN) != has_bottoms(proto::TEST)) {
    const proto::Phase own = has_bottoms(proto::TRAIN) ? proto::TRAIN : proto::TEST;
    require(phases_[1 - own].names.empty(),
            "{0}: layer \"{1}\": it reads a blob that only {2} has. Give it the phase {2} too, or "
            "let the layer that makes the blob work in place, with its bottom's name as its top",
            layer.origin(), layer.name(), proto::Phase_Name(own));
    layer.add_include()->set_phase(own);
  }
  for (const proto::Phase phase : {proto::TRAIN, proto::TEST}) {
    require(!belongs(layer, phase) || !phases_[phase].names.contains(layer.name()),
            "{}: there is a layer \"{}\" already; give this one another name", layer.origin(),
            layer.name());
  }
  try {
    record(layer, config.layer_size());
  } catch (const Error&) {
    // The layer may have left parameters and half its work behind.
    const QuietLog quiet;
    for (Phase& phase : phases_) phase = {};
    for (int i = 0; i < config.layer_size(); ++i) record(config.layer(i), i);
    throw;
  }
  *config.add_layer() = std::move(layer);
}

int Draft::last_writer(const std::string& blob) const {
  int last = -1;
  for (const Phase& phase : phases_) {
    if (phase.writers.contains(blob)) last = std::max(last, phase.writers.at(blob));
  }
  return last;
}

const proto::LayerParameter* Draft::overwriter(const std::string& blob, int writer) const {
  for (const proto::Phase phase : {proto::TRAIN, proto::TEST}) {
    if (belongs(config.layer(writer), phase) && phases_[phase].writers.at(blob) != writer)
      return &config.layer(phases_[phase].writers.at(blob));
  }
  return nullptr;
}

std::optional<Dims> Draft::sizes_of(const std::string& blob) const {
  for (const Phase& phase : phases_) {
    if (phase.blobs.contains(blob)) return phase.blobs.at(blob);
  }
  return std::nullopt;
}

bool Draft::is_taken(const std::string& name, const proto::LayerParameter& layer) const {
  return std::ranges::any_of(std::array{proto::TRAIN, proto::TEST}, [&](proto::Phase phase) {
    return belongs(layer, phase) &&
           (phases_[phase].names.contains(name) || phases_[phase].blobs.contains(name));
  });
}

}  // namespace cortado::framework
