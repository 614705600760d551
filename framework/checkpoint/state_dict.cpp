#include "framework/checkpoint/state_dict.hpp"

#include <algorithm>
#include <set>

#include "framework/checkpoint/blobs.hpp"
#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/net/core.hpp"

namespace cortado::framework {
namespace {

// BatchNorm's third parameter is the weight of its sums, which PyTorch does not have.
constexpr size_t kSumWeight = 2;

// How one layer's parameters differ from its module's.
struct Module {
  std::string name;
  std::vector<std::string> tensors;  // full names, by parameter; empty for kSumWeight
  bool sums = false;                 // the running statistics are sums, not averages
  bool transposed = false;           // the weights are [inputs, outputs]
  bool reads_bgr = false;
};

// Whether this layer's bottom comes straight from a layer that gives images with blue first.
bool reads_bgr(const proto::NetParameter& net, int index) {
  for (int i = index - 1; i >= 0; --i) {
    const proto::LayerParameter& source = net.layer(i);
    if (source.top().empty() || source.top(0) != net.layer(index).bottom(0)) continue;
    return (source.type() == "Data" || source.type() == "ImageData") &&
           !source.transform_param().rgb() &&
           source.data_param().backend() != proto::DataParameter::CIFAR10;
  }
  return false;
}

Module module_of(const Net& net, int index) {
  const proto::LayerParameter& layer = net.config().layer(index);
  const std::vector<Parameter>& parameters = net.core().layers[index].parameters;
  Module module{.name = net.core().layers[index].key};
  std::vector<std::string> fields = {"weight", "bias"};
  if (layer.type() == "BatchNorm") {
    fields = {"running_mean", "running_var", "", "weight", "bias"};
    module.sums = parameters.size() == kSumWeight + 1;
  } else if (layer.type() == "Bias" || (layer.type() == "Scale" && layer.bottom_size() == 2)) {
    fields = {"bias"};
  } else if (layer.type() == "Scale" && index > 0) {
    // BatchNorm and the Scale that is named after it are one module.
    const std::string& before = net.core().layers[index - 1].key;
    if (net.config().layer(index - 1).type() == "BatchNorm" && module.name == before + ".scale" &&
        net.core().layers[index - 1].parameters.size() == kSumWeight + 1) {
      module.name = before;
    }
  } else if (layer.type() == "InnerProduct") {
    module.transposed = layer.inner_product_param().transpose();
  } else if (layer.type() == "Convolution") {
    module.reads_bgr = parameters[0].value.sizes[1] == 3 &&
                       layer.convolution_param().group() == 1 && reads_bgr(net.config(), index);
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    const std::string field = i < fields.size() ? fields[i] : std::to_string(i);
    module.tensors.push_back(field.empty() ? "" : module.name + "." + field);
  }
  return module;
}

// Takes a layer's first parameter to its module's arrangement, or back. Weights of the wrong shape
// are left for the loader to refuse.
void rearrange(const Module& module, Array& weights) {
  Dims& sizes = weights.sizes;
  if (module.transposed && sizes.size() == 2) {
    const std::vector<float> old = weights.values;
    load_values(Tensor::packed(DataType::f32, sizes).transpose(0, 1), old.data(),
                weights.values.data());
    std::swap(sizes[0], sizes[1]);
  }
  if (module.reads_bgr && sizes.size() > 2 && sizes[1] == 3) {
    const int64_t plane = product(Dims(sizes.begin() + 2, sizes.end()));
    for (auto filter = weights.values.begin(); filter != weights.values.end(); filter += 3 * plane)
      std::swap_ranges(filter, filter + plane, filter + 2 * plane);
  }
}

StoredLayer stored_layer(const proto::LayerParameter& layer, const Module& module,
                         const StateDict& tensors) {
  // The weight that the sums tend to, so that they go on as PyTorch's averages would.
  const float decay = layer.batch_norm_param().moving_average_fraction();
  const float weight = module.sums && decay < 1 ? 1 / (1 - decay) : 1;
  StoredLayer stored;
  for (const std::string& name : module.tensors) {
    require(name.empty() || tensors.contains(name), "{}: the file lacks \"{}\"", place_of(layer),
            name);
    Array array = name.empty() ? Array{{1}, {1}} : tensors.at(name);
    for (float& value : array.values) value *= weight;
    stored.blobs.emplace_back(std::move(array));
  }
  rearrange(module, *stored.blobs[0]);
  return stored;
}

}  // namespace

StateDict to_state_dict(const Net& net, const proto::NetParameter& values) {
  StateDict tensors;
  for (int index = 0; index < values.layer_size(); ++index) {
    const auto& blobs = values.layer(index).blobs();
    if (blobs.empty()) continue;
    const Module module = module_of(net, index);
    const float weight = module.sums ? blobs[kSumWeight].data(0) : 1;
    for (int i = 0; i < blobs.size(); ++i) {
      if (module.tensors[i].empty()) continue;
      Array array = to_array(blobs[i]);
      for (float& value : array.values) value = weight == 0 ? 0 : value / weight;
      if (i == 0) rearrange(module, array);
      tensors[module.tensors[i]] = std::move(array);
    }
  }
  return tensors;
}

std::vector<StoredLayer> from_state_dict(const std::vector<Net*>& nets, const StateDict& tensors) {
  std::vector<StoredLayer> layers;
  std::set<std::string> keys, modules, used;
  for (const Net* net : nets) {
    for (int index = 0; index < net->config().layer_size(); ++index) {
      const LayerState& layer = net->core().layers[index];
      if (layer.parameters.empty() || !keys.insert(layer.key).second) continue;
      const Module module = module_of(*net, index);
      if (std::ranges::none_of(module.tensors, [&](auto& name) { return tensors.contains(name); }))
        continue;
      layers.push_back(stored_layer(net->config().layer(index), module, tensors));
      layers.back().name = layer.key;
      modules.insert(module.name);
      used.insert(module.tensors.begin(), module.tensors.end());
    }
  }
  std::set<std::string> skipped;
  for (const auto& [name, array] : tensors) {
    if (used.contains(name)) continue;
    const std::string module = name.substr(0, name.rfind('.'));
    require(!modules.contains(module),
            "layer \"{}\" has no parameter for \"{}\"; make it match the module, or rename it to "
            "train it afresh",
            module, name);
    if (skipped.insert(module).second) layers.push_back({module});
  }
  return layers;
}

}  // namespace cortado::framework
