#include "framework/net/recording/recorder.hpp"

#include <algorithm>
#include <cmath>

#include "framework/checkpoint/blobs.hpp"
#include "framework/config/net_text.hpp"
#include "framework/net/distribution.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

// Far above any device's memory, and far enough below 2^63 that sums of sizes cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 40;

void require_count(const char* what, int found, const Count& wanted, const std::string& type) {
  if (found >= wanted.least && found <= wanted.most) return;
  const std::string range = wanted.least == wanted.most ? std::to_string(wanted.least)
                            : wanted.most == Count::kMany
                                ? fmt::format("{} or more", wanted.least)
                                : fmt::format("{} to {}", wanted.least, wanted.most);
  fail("it has {} {}, but {} takes {}", found, what, type, range);
}

void require_usable(const std::string& what, const Dims& sizes) {
  const int64_t count = product(sizes);
  require(count > 0 && count <= kMaxElements, "{} would be {}, which is {}", what, to_string(sizes),
          count > 0 ? "more than 2^40 values" : "empty");
}

// The axis along which neighbouring elements are closest in memory, or -1.
int innermost_axis(const Tensor& x) {
  int best = -1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.sizes[axis] > 1 && (best < 0 || x.strides[axis] < x.strides[best])) best = axis;
  }
  return best;
}

void merge_multiplier(const char* field, bool given, float value, std::optional<float>& shared) {
  if (!given) return;
  require(std::isfinite(value), "{} is {}", field, value);
  require(!shared || shared == value, "{} is {} here but {} in a layer that shares the parameter",
          field, value, shared.value_or(0));
  shared = value;
}

bool is_shared_permissively(const proto::NetParameter& net, const std::string& name) {
  for (const proto::LayerParameter& layer : net.layer()) {
    for (const proto::ParamSpec& spec : layer.param()) {
      if (spec.name() == name && spec.share_mode() == proto::ParamSpec::PERMISSIVE) return true;
    }
  }
  return false;
}

}  // namespace

Recorder::Recorder(NetCore& net, PassOptions options) : net(net), options(std::move(options)) {
  pass.routine = net.context->new_routine();
  pass.results = std::make_shared<Storage>();
  pass.routine->use(pass.results);
  if (!this->options.frozen) return;
  const ParameterStore& store = net.context->parameters();
  for (const auto& values : {store.weights, store.statistics}) graph().freeze(values->front());
  if (store.stores_rounded()) graph().freeze(store.rounded->front());
}

void Recorder::record_layer(int index) {
  layers.resize(index + 1);
  within(place_of(net.config.layer(index)), [&] { record_forward(index); });
}

Pass Recorder::finish() {
  pass.routine->begin({"statistics"});
  record_updates();
  record_results();
  if (options.after_loss) options.after_loss(pass);
  if (options.halves) graph().cut();
  if (options.backward) record_backward();
  return std::move(pass);
}

// Finds the layer's bottoms, and makes empty values for its tops.
void Recorder::connect(int index, const LayerType& type) {
  const proto::LayerParameter& config = net.config.layer(index);
  LayerRecord& layer = layers[index];
  const int tops = std::max<int>(config.top_size(), type.traits.loss);
  require_count("bottoms", config.bottom_size(), type.traits.bottoms, config.type());
  require_count("tops", tops, type.traits.tops, config.type());
  require(config.loss_weight().empty() || config.loss_weight_size() == tops,
          "it has {} loss_weight for {} tops; give one for each, or none",
          config.loss_weight_size(), tops);
  require(config.propagate_down().empty() || config.propagate_down_size() == config.bottom_size(),
          "it has {} propagate_down for {} bottoms; give one for each, or none",
          config.propagate_down_size(), config.bottom_size());

  for (const std::string& name : config.bottom()) {
    if (!by_name_.contains(name)) {
      fail("no layer before it has the top \"{}\" in phase {}. {}", name,
           proto::Phase_Name(net.config.state().phase()),
           suggest(name, keys_of(by_name_), "Check its spelling, and the include rules"));
    }
    layer.bottoms.push_back(by_name_.at(name));
  }
  for (int i = 0; i < tops; ++i) {
    Value& value = values_.emplace_back(Value{.layer = index, .top = i});
    value.loss_weight =
        config.loss_weight().empty() ? type.traits.loss && i == 0 : config.loss_weight(i);
    layer.tops.push_back(&value);
    if (i >= config.top_size()) continue;
    const std::string& name = config.top(i);
    if (by_name_.contains(name) && (i >= config.bottom_size() || config.bottom(i) != name)) {
      fail("its top \"{}\" is already a top of layer \"{}\"; rename one of them", name,
           net.config.layer(by_name_.at(name)->layer).name());
    }
    by_name_[name] = &value;
  }
}

// Makes inputs of the tops of a data layer that the caller has values for, if there are any.
bool Recorder::take_given_data(int index) {
  const proto::LayerParameter& config = net.config.layer(index);
  if (!options.given_data || config.bottom_size() > 0) return false;
  bool any = false;
  for (int i = 0; i < config.top_size(); ++i) {
    const auto given = net.given_data.find(config.top(i));
    if (given == net.given_data.end()) continue;
    layers[index].tops[i]->tensor = pass.inputs[config.top(i)] =
        pass.results->add(Tensor::packed(DataType::f32, given->second->sizes));
    any = true;
  }
  return any;
}

// Runs the layer's function. A failure may stem from data whose size was guessed.
void Recorder::call(int index, const LayerType& type) {
  Forward calls(*this, index);
  try {
    type.record(calls);
  } catch (const Error& error) {
    for (const Value* bottom : layers[index].bottoms) {
      if (bottom->feed_layer < 0 || net.layers[bottom->feed_layer].guess.empty()) continue;
      throw Error(fmt::format("{}. {}", error.what(), net.layers[bottom->feed_layer].guess),
                  error.kind());
    }
    throw;
  }
}

void Recorder::record_forward(int index) {
  const proto::LayerParameter& config = net.config.layer(index);
  const LayerType& type = find_layer_type(config.type());
  connect(index, type);
  const auto present = [](const Value* value) { return static_cast<bool>(value->tensor); };
  if (!std::ranges::all_of(layers[index].bottoms, present)) return;
  for (Value* bottom : layers[index].bottoms) bottom->read = true;
  pass.routine->begin({config.name()});
  const bool given = take_given_data(index);
  if (!given) call(index, type);

  const LayerRecord& layer = layers[index];
  const LayerState& state = net.layers[index];
  require(config.param_size() <= std::ssize(state.parameters),
          "it has {} param entries but only {} parameters; remove the extra ones",
          config.param_size(), state.parameters.size());
  require(config.blobs().empty() || config.blobs_size() == std::ssize(state.parameters),
          "it has {} blobs but {} parameters", config.blobs_size(), state.parameters.size());

  bool needs_gradient = false;
  int feed_layer = state.feed && !given ? index : -1;
  for (const Parameter& parameter : state.parameters) needs_gradient |= parameter.record->learns();
  for (int i = 0; i < config.bottom_size(); ++i) {
    needs_gradient |= Forward(*this, index).needs_gradient(i);
    if (feed_layer < 0) feed_layer = layer.bottoms[i]->feed_layer;
  }
  for (Value* top : layer.tops) {
    if (given && !present(top)) continue;
    require(present(top), "it gave top {} no value", top->top);
    require_usable("its top", top->tensor.sizes);
    const bool asked = options.all_gradients && top->top < config.top_size() &&
                       options.blobs.contains(config.top(top->top));
    top->needs_gradient =
        options.backward && (needs_gradient || asked || net.config.force_backward());
    top->feed_layer = feed_layer;
  }
}

void Recorder::record_updates() {
  constexpr size_t kPerLaunch = 16;  // keeps the generated kernels quick to compile
  updated.clear();
  std::map<Dims, Pointwise> by_sizes;
  for (const Assignment& update : std::exchange(updates, {})) {
    Pointwise& group = by_sizes[update.y.sizes];
    if (group.outputs.size() == kPerLaunch) graph().add(std::exchange(group, {}));
    group.outputs.push_back(update);
  }
  for (const auto& [sizes, group] : by_sizes) graph().add(group);
}

void Recorder::record_results() {
  std::map<std::string, Value*> outputs;
  std::erase_if(by_name_, [](const auto& entry) { return !entry.second->tensor; });
  for (const auto& [name, value] : by_name_) {
    pass.sizes[name] = value->tensor.sizes;
    if (!value->read) outputs[name] = value;
  }
  const auto weighs = [](const Value& value) { return value.tensor && value.loss_weight != 0; };
  if (options.loss_by_default && std::ranges::none_of(values_, weighs)) {
    for (const auto& [name, value] : outputs) value->loss_weight = 1.0F / value->tensor.count();
  }

  pass.has_loss = std::ranges::any_of(values_, weighs);

  pass.routine->begin({"outputs"});
  Expression loss;
  for (Value& value : values_) {
    if (!weighs(value)) continue;
    const Tensor& x = value.tensor;
    const Tensor total = x.count() == 1 ? x : LayerCalls(*this, value.layer).sum({}, x);
    loss = loss + value.loss_weight * total;
    if (const proto::LayerParameter& layer = net.config.layer(value.layer); value.read) {
      // In Caffe such a top goes through a Split, whose first branch is an output.
      outputs[fmt::format("{}_{}_{}_split_0", layer.top(value.top), layer.name(), value.top)] =
          &value;
    }
  }
  for (const auto& [name, value] : outputs) pass.outputs.push_back({name, value->loss_weight});
  for (const std::string& name : options.blobs) {
    if (by_name_.contains(name)) outputs[name] = by_name_.at(name);
  }

  // All single numbers are written in one launch.
  pass.loss = pass.results->add(Tensor::packed(DataType::f32, {1}));
  Pointwise numbers = assign(pass.loss, loss);
  for (const auto& [name, value] : outputs) {
    const Tensor copy = pass.results->add(Tensor::packed(DataType::f32, value->tensor.sizes));
    pass.blobs[name] = copy;
    if (copy.count() == 1) {
      numbers.outputs.push_back({*copy.reshape({1}), value->tensor});
    } else {
      graph().add(assign(copy, value->tensor));
    }
  }
  graph().add(numbers);
}

void Recorder::seed_gradients() {
  for (Value& value : values_) {
    if (value.loss_weight == 0 || !value.needs_gradient) continue;
    value.gradient =
        options.loss_scale ? value.loss_weight * options.loss_scale : Expression(value.loss_weight);
  }
  for (const std::string& name : options.seeds) {
    if (!by_name_.contains(name)) continue;
    Value& value = *by_name_.at(name);
    const Tensor seed = pass.results->add(Tensor::packed(DataType::f32, value.tensor.sizes));
    pass.seeds[name] = seed;
    value.gradient = value.gradient.value_or(0) + seed;
  }
}

void Recorder::propagate_gradients() {
  for (int i = static_cast<int>(layers.size()) - 1; i >= 0; --i) {
    const LayerRecord& layer = layers[i];
    const auto reached = [](const Value* top) { return top->gradient.has_value(); };
    if (!layer.backward || std::none_of(layer.tops.begin(), layer.tops.end(), reached)) continue;
    const proto::LayerParameter& config = net.config.layer(i);
    pass.routine->begin({config.name(), /*backward=*/true});
    Backward calls(*this, i);
    within(place_of(config), [&] { layer.backward(calls); });
  }
}

void Recorder::record_backward() {
  const std::shared_ptr<Storage>& gradients = net.context->parameters().gradients;
  if (!options.transient_gradients) pass.routine->use(gradients);
  seed_gradients();
  propagate_gradients();

  pass.routine->begin({"outputs"});
  for (const Parameter& parameter : net.distinct_parameters()) {
    if (!options.accumulate && parameter.record->learns() &&
        !gradients_written.contains(parameter.record)) {
      graph().add(assign(ParameterStore::view_in(*gradients, parameter.value), 0));
    }
  }
  for (const std::string& name : options.blobs) {
    if (!by_name_.contains(name) || !by_name_.at(name)->needs_gradient) continue;
    const Value& value = *by_name_.at(name);
    pass.gradients[name] = pass.results->add(Tensor::packed(DataType::f32, value.tensor.sizes));
    graph().add(assign(pass.gradients[name], value.gradient.value_or(0)));
  }
}

Tensor Recorder::stored_gradient(Value& value) {
  const Expression sum = value.gradient.value_or(0);
  if (sum.function() == Function::tensor) {
    const Tensor& given = sum.tensor();
    if (given.type == value.tensor.type && given.sizes == value.tensor.sizes &&
        innermost_axis(given) == innermost_axis(value.tensor)) {
      return given;
    }
  }
  Tensor stored = Tensor::like(value.tensor);
  graph().add(assign(stored, sum));
  value.gradient = stored;
  return stored;
}

Parameter Recorder::declare_parameter(int layer, const Dims& sizes,
                                      const proto::FillerParameter& filler, ParameterKind kind) {
  LayerState& state = net.layers[layer];
  const size_t number = layers[layer].parameters++;
  if (number == state.parameters.size()) {
    require_usable(fmt::format("parameter {}", number), sizes);
    distribution_of(filler, sizes);
    state.parameters.push_back(share_or_add(
        layer, number, sizes,
        {.name = fmt::format("{}/{}", state.key, number), .kind = kind, .filler = filler}));
  }
  const Parameter& parameter = state.parameters[number];
  require(parameter.value.sizes == sizes,
          "parameter {} is {}, but this input needs {}; keep the sizes that its weights depend on",
          number, to_string(parameter.value.sizes), to_string(sizes));
  // A layer that shares a statistic must see what an earlier layer made of it.
  if (updated.contains({parameter.value.buffer, parameter.value.offset})) record_updates();
  return parameter;
}

Tensor Recorder::rounded(const Parameter& parameter) {
  return ParameterStore::view_in(*net.context->parameters().rounded, parameter.value);
}

Backward::Target Recorder::gradient_target(const Parameter& parameter) {
  const bool first = gradients_written.insert(parameter.record).second;
  return {ParameterStore::view_in(*net.context->parameters().gradients, parameter.value),
          first && !options.accumulate ? 0.0F : 1.0F};
}

// Another net's layer of the same name, or a layer of this net with the same `param { name }`, may
// have the parameter already.
Parameter Recorder::share_or_add(int layer, size_t number, const Dims& sizes,
                                 ParameterRecord record) {
  const proto::LayerParameter& config = net.config.layer(layer);
  const int at = static_cast<int>(number);
  const proto::ParamSpec spec = at < config.param_size() ? config.param(at) : proto::ParamSpec();
  ParameterStore& store = net.context->parameters();
  const bool named = !spec.name().empty();
  const bool permissive = named && is_shared_permissively(net.config, spec.name());
  const bool follows = named && net.shared.contains(spec.name());
  ParameterRecord* owner = follows ? net.shared.at(spec.name()).record : store.find(record.name);
  const bool is_new = owner == nullptr;
  const std::string name = record.name;
  const bool statistic = record.kind == ParameterKind::statistic;
  if (is_new) {
    // Layers that see one parameter in different shapes agree only on row-major order.
    if (permissive && !statistic) record.kind = ParameterKind::plain;
    if (at < config.blobs_size()) record.preset = fitted(to_array(config.blobs(at)), sizes);
    owner = &store.add(std::move(record), sizes);
  }
  require(statistic == (owner->kind == ParameterKind::statistic),
          "parameter {} is shared with {}, but only one of them is a running statistic", number,
          owner->name);

  std::optional<Tensor> view = owner->value;
  if (view->sizes != sizes) {
    view = permissive && view->count() == product(sizes) ? view->reshape(sizes) : std::nullopt;
    require(view.has_value(), "parameter {} is {}, but is shared with {}{}, which is {}", number,
            to_string(sizes), owner->name, follows ? "" : " of the training net",
            to_string(owner->value.sizes));
  }
  if (is_new || (follows && !store.find(name))) {
    merge_multiplier("lr_mult", spec.has_lr_mult(), spec.lr_mult(), owner->rate_mult);
    merge_multiplier("decay_mult", spec.has_decay_mult(), spec.decay_mult(), owner->decay_mult);
    store.alias(name, *owner);
  }
  if (named && !follows) net.shared[spec.name()] = {*view, owner};
  return {*view, owner};
}

}  // namespace cortado::framework
