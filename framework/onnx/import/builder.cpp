#include "framework/onnx/import/builder.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "framework/config/text.hpp"
#include "framework/config/unread.hpp"

namespace cortado::framework::onnx {
namespace {

constexpr int64_t kMaxComputedValues = 1 << 24, kMaxComputedInAll = 1 << 28;
constexpr size_t kMaxLayers = 100'000;

void merge_settings(proto::LayerParameter& config, const std::string& settings) {
  if (settings.empty()) return;
  proto::LayerParameter given;
  require(parse_message(messages_of(config.type()).at(0) + " {" + settings + "}", given),
          "a value is out of range in {}", settings);
  config.MergeFrom(given);
}

// A layer with weights is named after PyTorch's module: "layer1.0.conv1" for that + ".weight".
std::optional<std::string> module_of(const Constant& parameter) {
  const size_t dot = parameter.source.rfind('.');
  const std::string end = dot == std::string::npos ? "" : parameter.source.substr(dot);
  if (end != ".weight" && end != ".bias" && end != ".running_mean") return std::nullopt;
  return parameter.source.substr(0, dot);
}

std::vector<int> order_of(const BuiltLayer& permutation) {
  const auto& order = permutation.config.permute_param().order();
  return {order.begin(), order.end()};
}

}  // namespace

Value Builder::add(BuiltLayer layer) {
  require(layers.size() < kMaxLayers, "the net would pass the limit of {} layers", kMaxLayers);
  const std::string number = std::to_string(layers.size());
  proto::LayerParameter& config = layer.config;
  config.set_name(number);
  config.clear_top();
  config.add_top(number);
  config.clear_bottom();
  for (const Value& bottom : layer.bottoms) config.add_bottom(std::to_string(bottom.layer));
  proto::LayerParameter recorded = config;
  recorded.add_include()->set_phase(proto::TEST);
  try {
    draft_.add(recorded);
  } catch (const Error& error) {
    const std::string message = error.what();
    fail("as {}{}", config.type(), message.substr(std::min(message.find(": "), message.size())));
  }
  for (const SharedConstant& parameter : layer.parameters) {
    if (const auto module = module_of(*parameter); module && config.type() != "Parameter") {
      layer.name = *module;
      break;
    }
  }

  Value top{.sizes = draft_.sizes_of(number).value_or(Dims()),
            .layer = static_cast<int>(layers.size())};
  const bool broadcasts = config.type() == "Formula" || config.type() == "MatMul";
  for (const Value& bottom : layer.bottoms) {
    if (bottom.batch.axis < 0 || top.batch.axis >= 0) continue;
    const int axis = bottom.batch.axis + (broadcasts ? top.rank() - bottom.rank() : 0);
    if (axis < top.rank() && top.sizes[axis] == bottom.sizes[bottom.batch.axis])
      top.batch = {axis, bottom.batch.ahead};
  }
  layers.push_back(std::move(layer));
  return top;
}

Value Builder::layer(const std::string& type, Values bottoms, const std::string& settings,
                     const Values& parameters) {
  for (Value& bottom : bottoms) bottom = blob(bottom);
  BuiltLayer layer{.bottoms = std::move(bottoms), .name = name};
  layer.config.set_type(type);
  merge_settings(layer.config, settings);
  for (const Value& parameter : parameters) layer.parameters.push_back(parameter.constant);
  return add(std::move(layer));
}

Value Builder::formula(const std::string& text, Values operands) {
  const int rank = static_cast<int>(broadcast_sizes(operands).size());
  for (Value& operand : operands) operand = with_rank(operand, rank);
  const auto batched = std::ranges::find_if(operands, [](auto& x) { return x.batch.axis >= 0; });
  for (Value& operand : operands) {
    if (batched != operands.end() && batched->sizes[batched->batch.axis] > 1)
      operand = once_along(operand, batched->batch.axis);
  }
  return layer("Formula", operands, fmt::format("formula: '{}'", text));
}

Value Builder::extended(const Value& x, const std::string& settings, const Value& parameter) {
  BuiltLayer layer = layers[x.layer];
  merge_settings(layer.config, settings);
  layer.parameters.push_back(parameter.constant);
  return add(std::move(layer));
}

const BuiltLayer* Builder::layer_of(const Value& x, const std::string& type) const {
  return x.layer >= 0 && layers[x.layer].config.type() == type ? &layers[x.layer] : nullptr;
}

Value Builder::blob(const Value& x, bool may_learn) {
  if (!x.constant) return x;
  require(product(x.sizes) > 0, "it has a tensor with no elements, {}", list_text(x.sizes));
  const bool learns = may_learn && !x.constant->source.empty();
  BuiltLayer layer{.parameters = {x.constant},
                   .name = learns ? x.constant->source : name + ".constant"};
  layer.config.set_type("Parameter");
  merge_settings(layer.config, "shape { dim: " + list_text(x.sizes) + " }");
  if (!learns) layer.config.add_param()->set_lr_mult(0);
  Value top = add(std::move(layer));
  top.whole = x.whole;
  return top;
}

Value Builder::constant(Constant values) {
  return {
      .sizes = values.sizes, .constant = std::make_shared<Constant>(values), .whole = values.whole};
}

Value Builder::integers(const Dims& values) {
  return constant({.sizes = {std::ssize(values)}, .whole = true, .integers = values});
}

Value Builder::filled(const Dims& sizes, float value) {
  reserve(sizes);
  return constant({.sizes = sizes, .floats = std::vector<float>(product(sizes), value)});
}

void Builder::reserve(const Dims& sizes, int64_t given) {
  const auto fits = [](int64_t size) { return size >= 0 && size <= INT32_MAX; };
  require(sizes.size() <= kMaxRank && std::ranges::all_of(sizes, fits),
          "it would make a tensor of {}; the limits are {} axes, of 0 to {} each", list_text(sizes),
          kMaxRank, INT32_MAX);
  const int64_t count = product(sizes);
  if (count > kMaxComputedValues && count <= given) return;  // weights, rearranged
  require(count <= kMaxComputedValues && (computed_ += count) <= kMaxComputedInAll,
          "it would compute a constant of {} values; the limits are {} each and {} in all", count,
          kMaxComputedValues, kMaxComputedInAll);
}

Value Builder::gathered(const Value& x, const Dims& sizes,
                        const std::function<int64_t(const Dims&)>& from, double otherwise) {
  const Constant& given = *x.constant;
  require(!given.lent, "it would rearrange a parameter");
  reserve(sizes, given.count());
  Constant result{.sizes = sizes, .whole = given.whole, .source = given.source};
  for_each_place(sizes, [&](const Dims& place) {
    const int64_t i = from(place);
    if (given.whole) {
      result.integers.push_back(i < 0 ? std::llround(otherwise) : given.integers[i]);
    } else {
      result.floats.push_back(i < 0 ? static_cast<float>(otherwise) : given.floats[i]);
    }
  });
  return constant(std::move(result));
}

// The samples keep their place in row-major order. A batch of one may sit at either side of a
// border between axes: it is then an axis of its own if it can be, and seldom part of the last.
BatchPlace Builder::place_after_reshape(const Value& x, const Dims& sizes) const {
  if (x.batch.axis < 0) return {};
  const int64_t before = product_of(x.sizes, 0, x.batch.axis) * x.batch.ahead;
  const int rank = static_cast<int>(sizes.size());
  BatchPlace place;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t outer = product_of(sizes, 0, axis);
    if (before % outer != 0 || sizes[axis] % (before / outer * batch_) != 0) continue;
    if (axis == rank - 1 && place.axis >= 0 && sizes[axis] > 1) break;
    place = {axis, before / outer};
    if (place.ahead == 1) break;
  }
  return place;
}

Value Builder::reshape(const Value& x, const Dims& sizes, std::optional<int> batch_axis) {
  require(sizes.size() <= kMaxRank && product(sizes) == product(x.sizes),
          "{} cannot be reshaped to {}", list_text(x.sizes), list_text(sizes));
  if (x.sizes == sizes) return x;
  if (x.constant) {
    Constant result = *x.constant;
    result.sizes = sizes;
    if (result.lent) {
      const std::optional<Tensor> view = result.lent.reshape(sizes);
      require(view.has_value(), "it would copy a parameter to reshape it");
      result.lent = *view;
    } else {
      reserve(sizes, result.count());
    }
    return constant(std::move(result));
  }
  const BuiltLayer* earlier = layer_of(x, "Reshape");
  const Value source = earlier != nullptr ? earlier->bottoms[0] : x;
  // The last two axes swapped, with the others merged meanwhile.
  if (const BuiltLayer* swap = layer_of(source, "Permute");
      swap != nullptr && order_of(*swap) == std::vector{0, 2, 1} && sizes.size() == 4 &&
      Dims{source.sizes[1], source.sizes[2]} == Dims{sizes[2], sizes[3]}) {
    const BuiltLayer* merge = layer_of(swap->bottoms[0], "Reshape");
    if (merge != nullptr && merge->bottoms[0].sizes == Dims{sizes[0], sizes[1], sizes[3], sizes[2]})
      return permute(merge->bottoms[0], {0, 1, 3, 2});
  }

  const BatchPlace place =
      batch_axis ? BatchPlace{*batch_axis, x.batch.ahead} : place_after_reshape(x, sizes);
  Value top = source;
  if (source.sizes != sizes || source.batch.axis != place.axis) {
    Dims dims = sizes;
    if (place.axis >= 0) {
      const bool stays =
          place.axis == source.batch.axis && source.sizes[place.axis] == dims[place.axis];
      dims[place.axis] = stays ? 0 : -1;
    }
    top = layer("Reshape", {source}, "shape { dim: " + list_text(dims) + " }");
  }
  top.batch = place;
  top.whole = x.whole;
  return top;
}

Value Builder::permute(const Value& x, const std::vector<int>& order) {
  std::vector<int> same(x.rank());
  std::iota(same.begin(), same.end(), 0);
  require(std::ranges::is_permutation(order, same), "{} is no order of the axes of {}",
          list_text({order.begin(), order.end()}), list_text(x.sizes));
  if (order == same) return x;
  if (x.constant && x.constant->lent) {
    const Tensor view = x.constant->lent.permute(order);
    return constant({.sizes = view.sizes, .source = x.constant->source, .lent = view});
  }
  if (x.constant) {
    Dims sizes, from(x.rank());
    for (const int axis : order) sizes.push_back(x.sizes[axis]);
    return gathered(x, sizes, [&](const Dims& place) {
      for (size_t i = 0; i < place.size(); ++i) from[order[i]] = place[i];
      return position_in(x.sizes, from);
    });
  }
  if (const BuiltLayer* earlier = layer_of(x, "Permute")) {
    std::vector<int> both = order;
    for (int& axis : both) axis = order_of(*earlier)[axis];
    return permute(earlier->bottoms[0], both);
  }
  Value top = layer("Permute", {x}, "order: " + list_text({order.begin(), order.end()}));
  top.batch = x.batch;
  if (x.batch.axis >= 0)
    top.batch.axis = static_cast<int>(std::ranges::find(order, x.batch.axis) - order.begin());
  top.whole = x.whole;
  return top;
}

Value Builder::take(const Value& x, int axis, const Dims& indices) {
  for (const int64_t index : indices) {
    require(index >= 0 && index < x.sizes[axis], "index {} is outside axis {} of {}", index, axis,
            list_text(x.sizes));
  }
  if (x.constant) {
    Dims sizes = x.sizes, from;
    sizes[axis] = std::ssize(indices);
    return gathered(x, sizes, [&](const Dims& place) {
      from = place;
      from[axis] = indices[place[axis]];
      return position_in(x.sizes, from);
    });
  }
  require(!indices.empty(), "its result has no elements");
  const int64_t step = indices.size() > 1 ? indices[1] - indices[0] : 1;
  const auto uneven = [&](int64_t a, int64_t b) { return b - a != step; };
  if (step > 0 && std::ranges::adjacent_find(indices, uneven) == indices.end())
    return take(x, axis, indices[0], std::ssize(indices), step);
  Value top = layer("Take", {x}, fmt::format("axis: {} index: {}", axis, list_text(indices)));
  top.whole = x.whole;
  return top;
}

Value Builder::take(const Value& x, int axis, int64_t first, int64_t count, int64_t step) {
  if (first == 0 && step == 1 && count == x.sizes[axis]) return x;
  if (x.constant || step < 0 || count < 1) {
    reserve({count});
    Dims indices(count);
    for (int64_t i = 0; i < count; ++i) indices[i] = first + i * step;
    return take(x, axis, indices);
  }
  Value top = layer("Take", {x},
                    fmt::format("axis: {} first: {} count: {}{}", axis, first, count,
                                step == 1 ? "" : fmt::format(" step: {}", step)));
  top.whole = x.whole;
  return top;
}

Value Builder::expand(const Value& x, const Dims& sizes) {
  const Dims all = broadcast_sizes({x, Value{.sizes = sizes}});
  if (all == x.sizes) return x;
  if (x.constant)
    return gathered(x, all, [&](const Dims& place) { return position_in(x.sizes, place); });
  Value top = with_rank(x, static_cast<int>(all.size()));
  for (int axis = 0; axis < top.rank(); ++axis) {
    if (top.sizes[axis] != all[axis])
      top = layer("Tile", {top}, fmt::format("axis: {} tiles: {}", axis, all[axis]));
  }
  top.whole = x.whole;
  return top;
}

Value Builder::with_rank(const Value& x, int rank) {
  Dims sizes = x.sizes;
  sizes.insert(sizes.begin(), rank - x.rank(), 1);
  return reshape(x, sizes, x.batch.axis < 0 ? -1 : x.batch.axis + rank - x.rank());
}

Value Builder::once_along(const Value& x, int axis) {
  if (!x.constant || x.constant->lent || x.sizes[axis] <= 1) return x;
  const int64_t stride = product_of(x.sizes, axis + 1, x.rank());
  for (int64_t i = 0; i < x.constant->count(); ++i) {
    if (i / stride % x.sizes[axis] > 0 && x.constant->at(i) != x.constant->at(i - stride)) return x;
  }
  return take(x, axis, 0, 1);
}

std::optional<Value> Builder::image_behind(const Value& x) const {
  const BuiltLayer* permutation = layer_of(x, "Permute");
  if (permutation == nullptr || order_of(*permutation) != std::vector{0, 2, 3, 1})
    return std::nullopt;
  return permutation->bottoms[0];
}

}  // namespace cortado::framework::onnx
