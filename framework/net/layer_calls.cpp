// Forward and Backward: a layer's view of the recorder.
#include <cmath>

#include "data/feed/prefetcher.hpp"
#include "data/random.hpp"
#include "framework/config/net_config.hpp"
#include "framework/fillers.hpp"
#include "framework/net/recorder.hpp"

namespace cortado::framework {
namespace {

// The most bytes of a data set that a GPU keeps. A step that is only timed streams its data.
size_t room_for_set(const RunOptions& options) {
  constexpr size_t kMostBytes = size_t{256} << 20, kShare = 32;
  if (!options.device.is_cuda() || options.stand_ins) return 0;
  const size_t limit = options.memory_limit > 0 ? options.memory_limit : SIZE_MAX;
  return std::min(kMostBytes, std::min(limit, options.device.memory_bytes) / kShare);
}

// Folders that nothing else names are numbered in order, so a missing one shifts those after it.
void check_class_folders(Recorder& recorder, const Recorder::Value& labels, int64_t classes) {
  if (labels.feed_layer < 0 || !recorder.net.config().class_name().empty()) return;
  Forward source(recorder, labels.feed_layer);
  const data::Feed& feed = *recorder.net.layers()[labels.feed_layer].feed;
  const int64_t folders = std::ssize(feed.classes().names);
  const bool one_each = labels.tensor.count() == feed.batch_size();
  if (folders == 0 || folders == classes || !one_each || source.wants_stand_ins()) return;
  source.warn(fmt::format(
      "it has {} class folders, but the net scores {} classes. Folders are numbered in the order "
      "of their names, so a missing one gives those after it the wrong labels; list all classes in "
      "order as class_name entries at the top of the net, or correct the number of scores",
      folders, classes));
}

}  // namespace

const proto::LayerParameter& LayerCalls::config() const {
  return recorder_.net.config().layer(index_);
}

DataType LayerCalls::type() const {
  const bool exact = config().has_forward_type() && config().forward_type() == proto::FLOAT;
  return exact ? DataType::f32 : recorder_.net.runtime().type();
}

Math LayerCalls::math() const { return recorder_.net.runtime().math(); }

void LayerCalls::add(Problem problem) { recorder_.graph().add(std::move(problem)); }

Tensor LayerCalls::compute(const Tensor& like, const Expression& formula, DataType type) {
  Tensor y = Tensor::like(like, type);
  add(assign(y, formula));
  return y;
}

Tensor LayerCalls::sum(const Dims& sizes, const Expression& formula, float alpha) {
  Tensor y = new_activation(DataType::f32, sizes);
  add(Reduce{.y = y, .formula = formula, .alpha = alpha});
  return y;
}

Tensor LayerCalls::reshape(const Tensor& x, const Dims& sizes) {
  return x.sizes == sizes ? x : recorder_.graph().reshape(x, sizes);
}

Tensor LayerCalls::channels_last(const Tensor& x, DataType type) {
  // A slice of the channels has gaps, but engines read it as well as a copy.
  const bool usable = x.is_channels_last() || (x.sizes[1] > 1 && x.strides[1] == 1);
  return usable && x.type == type ? x : compute(Tensor::channels_last(type, x.sizes), x);
}

Expression LayerCalls::random(int draw) const {
  const uint64_t salt = data::mix(data::mix(draw, "draw"), recorder_.net.layers()[index_].key);
  return formula::uniform(recorder_.net.runtime().counters().key, static_cast<int64_t>(salt >> 33));
}

int Forward::tops() const { return static_cast<int>(recorder_.layers[index_].tops.size()); }

bool Forward::training() const {
  const proto::Phase phase = recorder_.net.config().state().phase();
  return (config().has_phase() ? config().phase() : phase) == proto::TRAIN;
}

bool Forward::wants_stand_ins() const { return recorder_.net.runtime().options().stand_ins; }

std::vector<std::string> Forward::class_names() const {
  const auto& names = recorder_.net.config().class_name();
  return {names.begin(), names.end()};
}

void Forward::warn(const std::string& message) {
  const std::string line = place_of(config()) + ": " + message;
  if (recorder_.net.warnings_.insert(line).second) log_warning(line);
}

void Forward::guess_images(const std::string& source, const Dims& sizes) {
  warn(fmt::format("there is no {}; random {} images stand in", source, to_string(sizes)));
  recorder_.layers[index_].guess = fmt::format(
      "The data is missing: there is no {}, and {} is only a guess at the size of its images. "
      "Make the data first",
      source, to_string(sizes));
}

const Tensor& Forward::bottom(int i) const {
  return recorder_.layers[index_].bottoms.at(i)->tensor;
}

bool Forward::needs_gradient(int i) const { return Backward(recorder_, index_).wants(i); }

void Forward::set_top(int i, const Tensor& value) {
  recorder_.layers[index_].tops.at(i)->tensor = value;
}

void Forward::on_backward(std::function<void(Backward&)> record) {
  recorder_.layers[index_].backward = std::move(record);
}

Parameter Forward::parameter(const Dims& sizes, const proto::FillerParameter& filler,
                             ParameterKind kind) {
  return recorder_.declare_parameter(index_, sizes, filler, kind);
}

Tensor Forward::operand(const Parameter& parameter) const {
  if (type() == DataType::f32) return parameter.value;
  return ParameterStore::view_in(*recorder_.net.runtime().parameters().rounded, parameter.value);
}

Tensor Forward::state(int number, const Dims& sizes) {
  std::shared_ptr<Storage>& storage = recorder_.net.layers_[index_].states[{number, sizes}];
  if (!storage) {
    storage = std::make_shared<Storage>();
    storage->add(Tensor::packed(DataType::f32, sizes));
  }
  recorder_.pass.program->use(storage);
  return storage->front();
}

void Forward::update(const Tensor& statistic, const Expression& value) {
  recorder_.updates.push_back({statistic, value});
}

Tensor Forward::constant(Array values) {
  return recorder_.pass.results->add(Tensor::packed(DataType::f32, values.sizes),
                                     std::move(values.values));
}

Tensor Forward::input(int i, const Dims& sizes) {
  const std::string& name = config().top(i);
  const auto [entry, is_new] = recorder_.net.inputs_.try_emplace(name, Array{sizes});
  Array& input = entry->second;
  // Inputs of fewer axes may be labels, for which 0 is the only safe value.
  if (is_new && wants_stand_ins() && sizes.size() > 2 && sizes[1] > 1) {
    proto::FillerParameter noise;
    noise.set_type("uniform");
    input.values = fill(noise, sizes, i);
  }
  return recorder_.pass.inputs[name] =
             recorder_.pass.results->add(Tensor::packed(DataType::f32, input.sizes));
}

std::vector<Tensor> Forward::feed(const std::function<std::shared_ptr<data::Feed>()>& open,
                                  int prefetch) {
  Net::LayerState& state = recorder_.net.layers_[index_];
  if (!state.feed) {
    state.feed = open();
    state.prefetch = prefetch;
    state.batch = std::make_shared<Storage>();
    Runtime& runtime = recorder_.net.runtime();
    std::optional<data::ResidentSet> set =
        state.feed->make_resident(room_for_set(runtime.options()));
    for (const Tensor& field : state.feed->fields())
      state.fields.push_back(state.batch->add(field));
    if (runtime.options().device.is_cuda()) runtime.reserve(state.batch->bytes());  // staging
    if (set) state.fields.push_back(state.batch->add_stored(set->tensor, std::move(set->bytes)));
  }
  recorder_.pass.program->use(state.batch);
  std::vector<Tensor> fields = state.fields;
  if (const int64_t samples = recorder_.options.samples; samples > 0) {
    for (size_t i = 0; i < state.feed->fields().size(); ++i)
      fields[i] = fields[i].slice(0, 0, samples);
  }
  return fields;
}

Tensor Forward::indices(int i, const Dims& sizes, int64_t count, std::optional<int64_t> ignore) {
  const Recorder::Value& source = *recorder_.layers[index_].bottoms.at(i);
  const std::string& name = config().bottom(i);
  require(source.tensor.count() == product(sizes), "\"{}\" is {}, but {} values ({}) are needed",
          name, to_string(source.tensor.sizes), product(sizes), to_string(sizes));
  check_class_folders(recorder_, source, count);
  Tensor values = reshape(source.tensor, sizes);
  if (values.type != DataType::f32) values = compute(values, values, DataType::f32);

  const auto explain = [&net = recorder_.net, place = place_of(config()), name, count,
                        feed_layer = source.feed_layer, samples = recorder_.options.samples,
                        total = values.count()](int64_t pass, int64_t index, float value) {
    std::string where = fmt::format("at position {} of batch {}", index, pass);
    if (feed_layer >= 0) {
      const Net::LayerState& layer = net.layers()[feed_layer];
      const int64_t batch = layer.feed->batch_size();
      const int64_t sample = index * (samples > 0 ? samples : batch) / total;
      where = "for " + layer.feed->describe(net.feed_key(layer),
                                            net.runtime().ranks().batch_of(pass) * batch + sample);
    }
    return fmt::format(
        "{}: \"{}\" is {:g} {}, but must be from 0 to {}; correct the data, or the number of "
        "classes",
        place, name, value, where, count - 1);
  };
  recorder_.net.runtime().guard(
      recorder_.graph(),
      {.values = values, .low = 0, .high = static_cast<float>(count), .ignore = ignore}, explain);
  return values;
}

Tensor Backward::top(int i) {
  return recorder_.stored_gradient(*recorder_.layers[index_].tops.at(i));
}

Expression Backward::top_formula(int i) const {
  return recorder_.layers[index_].tops.at(i)->gradient.value_or(0);
}

bool Backward::wants(int bottom) const {
  return recorder_.layers[index_].bottoms.at(bottom)->needs_gradient &&
         (config().propagate_down().empty() || config().propagate_down(bottom));
}

void Backward::set_bottom(int i, const Expression& gradient) {
  if (!wants(i)) return;
  Recorder::Value& value = *recorder_.layers[index_].bottoms[i];
  const bool is_stored =
      gradient.function() == Function::tensor && gradient.tensor().sizes == value.tensor.sizes;
  const Tensor stored = is_stored ? gradient.tensor() : compute(value.tensor, gradient);
  value.gradient = value.gradient ? compute(value.tensor, *value.gradient + stored) : stored;
}

std::optional<Backward::Target> Backward::target(const Parameter& parameter) {
  if (!parameter.record->learns()) return std::nullopt;
  const bool first = recorder_.gradients_written.insert(parameter.record).second;
  const Storage& gradients = *recorder_.net.runtime().parameters().gradients;
  return Target{ParameterStore::view_in(gradients, parameter.value),
                first && !recorder_.options.accumulate ? 0.0F : 1.0F};
}

void Backward::sum_into(const Parameter& parameter, const Expression& formula, int axis, int rank) {
  if (const auto to = target(parameter)) {
    add(Reduce{.y = to->gradient.along(axis, rank), .formula = formula, .beta = to->beta});
  }
}

}  // namespace cortado::framework
