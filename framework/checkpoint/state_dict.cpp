#include "framework/checkpoint/state_dict.hpp"

#include <algorithm>
#include <set>
#include <string_view>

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

// The part of a name before its last dot, or all of it.
std::string owner_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

// PyTorch keeps these directly in a module, with no ".weight" after their names.
bool is_bare_parameter(const proto::LayerParameter& layer, const std::string& key) {
  const std::string last = key.substr(key.rfind('.') + 1);
  return layer.type() == "Parameter" || ((layer.type() == "Scale" || layer.type() == "Bias") &&
                                         (last.starts_with("gamma") || last.starts_with("beta") ||
                                          last.starts_with("layer_scale")));
}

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
  if (parameters.size() == 1 && is_bare_parameter(layer, module.name))
    module.tensors = {module.name};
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

// The names that a file may have for a parameter. The first is the one that is written.
std::vector<std::string> spellings(const Module& module, size_t parameter) {
  const std::string& name = module.tensors[parameter];
  if (name.empty()) return {};
  if (module.tensors.size() == 1) {
    const std::string& bare = module.name;
    if (name == bare) return {bare, bare + ".weight", bare + ".bias"};
    return {name, bare, bare + (name.ends_with(".bias") ? ".beta" : ".gamma")};
  }
  if (name.ends_with(".weight")) return {name, module.name + ".gamma"};
  if (name.ends_with(".bias")) return {name, module.name + ".beta"};
  return {name};
}

// A file's tensors, by their names without the prefixes that wrappers add.
class Unwrapped {
 public:
  // `known` has the names of the nets' modules.
  Unwrapped(const StateDict& tensors, const std::set<std::string>& known) {
    const auto is_known = [&](const std::string& name) {
      return known.contains(name) || known.contains(owner_of(name));
    };
    // The map is sorted, so its ends have in common what all have.
    const std::string& first = tensors.empty() ? "" : tensors.begin()->first;
    const std::string& last = tensors.empty() ? "" : tensors.rbegin()->first;
    const std::string shared(first.begin(), std::ranges::mismatch(first, last).in1);
    for (const auto& entry : tensors) {
      std::string name = entry.first;
      const size_t own_prefix = is_known(name) ? 0 : shared.rfind('.') + 1;
      for (size_t removed = 0; !is_known(name);) {
        const size_t before = name.size();
        if (!remove_wrapper(name, removed < own_prefix)) {
          name = entry.first;
          break;
        }
        removed += before - name.size();
      }
      add(name, entry);
    }
  }

  const std::map<std::string, const StateDict::value_type*>& entries() const { return entries_; }

 private:
  static bool remove_wrapper(std::string& name, bool any_prefix) {
    const std::string start = name.substr(0, name.find('.') + 1);
    if (!start.empty() && (any_prefix || start == "model." || start == "base_model." ||
                           start == "net." || start == "state_dict.")) {
      name.erase(0, start.size());
      return true;
    }
    // These wrap a part of a model as well as the whole.
    for (const std::string_view wrapper :
         {".module.", "._orig_mod.", "._forward_module.", "._fsdp_wrapped_module.",
          "._checkpoint_wrapped_module."}) {
      const size_t at = ("." + name).find(wrapper);
      if (at == std::string::npos) continue;
      name.erase(at, wrapper.size() - 1);
      return true;
    }
    return false;
  }

  void add(const std::string& name, const StateDict::value_type& entry) {
    const auto [place, added] = entries_.emplace(name, &entry);
    require(added, "\"{}\" and \"{}\" both stand for \"{}\"; save only one model in the file",
            place->second->first, entry.first, name);
  }

  std::map<std::string, const StateDict::value_type*> entries_;
};

Dims without_last_ones(Dims sizes) {
  while (!sizes.empty() && sizes.back() == 1) sizes.pop_back();
  return sizes;
}

// Linear weights are those of a 1x1 convolution, and a factor for each channel may be C x 1 x 1.
// Any other difference is left for the loader to refuse.
void fit_axes(const proto::LayerParameter& layer, const Module& module, Dims wanted, Array& array) {
  const bool linear_for_deconvolution = layer.type() == "Deconvolution" &&
                                        array.sizes.size() == 2 &&
                                        layer.convolution_param().group() == 1;
  if (linear_for_deconvolution) rearrange({.transposed = true}, array);
  if (module.transposed) std::ranges::reverse(wanted);
  const auto without_ones = [](Dims sizes) {
    std::erase(sizes, 1);
    return sizes;
  };
  const bool fits = wanted.size() == 1
                        ? without_ones(array.sizes) == without_ones(wanted)
                        : without_last_ones(array.sizes) == without_last_ones(wanted);
  if (fits) array.sizes = wanted;
}

// Nothing if the file has none of the layer's tensors. Adds those that it takes to `used`.
std::optional<StoredLayer> stored_layer(const Net& net, int index, const Unwrapped& file,
                                        std::set<std::string>& used) {
  const proto::LayerParameter& layer = net.config().layer(index);
  const Module module = module_of(net, index);
  // The weight that the sums tend to, so that they go on as PyTorch's averages would.
  const float decay = layer.batch_norm_param().moving_average_fraction();
  const float weight = module.sums && decay < 1 ? 1 / (1 - decay) : 1;
  StoredLayer stored{net.core().layers[index].key};
  std::string lacking;
  bool any = false;
  for (size_t i = 0; i < module.tensors.size(); ++i) {
    const std::vector<std::string> names = spellings(module, i);
    const auto name =
        std::ranges::find_if(names, [&](auto& n) { return file.entries().contains(n); });
    Array array{{1}, {1}};
    if (name != names.end()) {
      any = true;
      used.insert(*name);
      array = file.entries().at(*name)->second;
      fit_axes(layer, i == 0 ? module : Module(),
               net.core().layers[index].parameters[i].value.sizes, array);
    } else if (lacking.empty()) {
      lacking = module.tensors[i];
    }
    for (float& value : array.values) value *= weight;
    stored.blobs.emplace_back(std::move(array));
  }
  if (!any) return std::nullopt;
  require(lacking.empty(), "{}: the file lacks \"{}\"", place_of(layer), lacking);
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
  std::vector<std::pair<const Net*, int>> places;
  std::set<std::string> keys, known;
  for (const Net* net : nets) {
    for (int index = 0; index < net->config().layer_size(); ++index) {
      const LayerState& layer = net->core().layers[index];
      if (layer.parameters.empty() || !keys.insert(layer.key).second) continue;
      places.emplace_back(net, index);
      known.insert(module_of(*net, index).name);
    }
  }
  const Unwrapped file(tensors, known);

  std::vector<StoredLayer> layers;
  std::set<std::string> modules, used;
  for (const auto& [net, index] : places) {
    std::optional<StoredLayer> layer = stored_layer(*net, index, file, used);
    if (!layer) continue;
    layers.push_back(std::move(*layer));
    modules.insert(module_of(*net, index).name);
  }
  std::set<std::string> skipped;
  for (const auto& [name, entry] : file.entries()) {
    if (used.contains(name)) continue;
    // A bare parameter's name may be that of a layer with several.
    const std::string module = known.contains(name) ? name : owner_of(name);
    require(!modules.contains(module) && !known.contains(name),
            "layer \"{}\" has no parameter for \"{}\"; make it match the module, or rename it to "
            "train it afresh",
            module, entry->first);
    if (skipped.insert(module).second) layers.push_back({module});
  }
  return layers;
}

}  // namespace cortado::framework
