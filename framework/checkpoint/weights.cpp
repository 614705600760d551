#include "framework/weights.hpp"

#include <algorithm>

#include "framework/checkpoint/blobs.hpp"
#include "framework/checkpoint/loading.hpp"
#include "framework/checkpoint/model.hpp"
#include "framework/config/net_text.hpp"
#include "framework/infer/head.hpp"
#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/onnx/export.hpp"
#include "framework/onnx/import.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

using Keys = std::set<std::string>;

void load_layer(Net& net, const std::vector<Parameter>& parameters, const StoredLayer& stored,
                bool by_key) {
  require(
      by_key ? stored.blobs.size() <= parameters.size() : stored.blobs.size() == parameters.size(),
      "the file has {} blobs, but the layer has {} parameters", stored.blobs.size(),
      parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    if (i < stored.blobs.size() && stored.blobs[i]) {
      net.write(parameter, fitted(*stored.blobs[i], parameter.value.sizes).values);
    } else {
      require(parameter.record->name != fmt::format("{}/{}", stored.name, i),
              "the file lacks parameter {}", i);
    }
  }
}

// The layers that turn features into scores: from each loss or accuracy back to the first
// product.
Keys head_of(const NetCore& net) {
  Keys head, wanted;
  const std::optional<Head> judged = labelled_head(net.config);
  for (int i = net.config.layer_size() - 1; i >= 0; --i) {
    const proto::LayerParameter& layer = net.config.layer(i);
    bool leads_on = false;
    for (const std::string& top : layer.top()) leads_on |= wanted.erase(top) > 0;
    const std::vector<Parameter>& parameters = net.layers[i].parameters;
    if (leads_on && !parameters.empty()) head.insert(net.layers[i].key);
    if (scores_classes(layer)) {
      wanted.insert(layer.bottom(0));
    } else if (judged && judged->end == i) {
      wanted.insert(judged->scores);
    } else if (leads_on && (parameters.empty() || parameters[0].value.rank() < 2)) {
      wanted.insert(layer.bottom().begin(), layer.bottom().end());
    }
  }
  return head;
}

// Loads several files in turn.
class Loader {
 public:
  Loader(const std::vector<Net*>& nets, std::string remedy)
      : nets_(nets), remedy_(std::move(remedy)) {}

  // Leaves the layers in `kept` as they are. Returns those that the file has values for.
  Keys load(const WeightsFile& file, const Keys& kept) {
    std::vector<StoredLayer> converted;
    if (file.tensors)
      converted = within(file.path, [&] { return from_state_dict(nets_, *file.tensors); });
    std::vector<std::string> names;
    std::map<std::string, int> seen;
    Keys matched;
    for (const StoredLayer& stored : file.tensors ? converted : file.layers) {
      names.push_back(stored.name);
      const int repeat = ++seen[stored.name];
      // Layers of one name pair up with the file's in order.
      const auto places = file.by_key ? by_key(stored.name) : by_name(stored.name, repeat);
      if (places.empty()) report_.skipped.push_back(stored.name);
      std::set<const ParameterRecord*> written;
      for (const auto& [net, index] : places) {
        const LayerState& layer = net->core().layers[index];
        matched.insert(layer.key);
        if (kept.contains(layer.key) || !written.insert(layer.parameters[0].record).second)
          continue;
        try {
          load_layer(*net, layer.parameters, stored, file.by_key);
        } catch (const Error& error) {
          fail("{}: cannot load it from {}: {}. {}", place_of(net->config().layer(index)),
               file.path, error.what(), remedy_);
        }
        if (loaded_.insert(layer.key).second) report_.loaded.push_back(layer.key);
      }
    }
    require(!matched.empty() || (names.empty() && nets_[0]->distinct_parameters().empty()),
            "{} has weights for none of this net's layers, which are matched by name. It has: {}",
            file.path, names.empty() ? "none" : join(names, 8));
    return matched;
  }

  LoadReport finish() {
    const auto is_own = [&](const Parameter& parameter) {
      const std::string& name = parameter.record->name;
      return !loaded_.contains(name.substr(0, name.rfind('/')));
    };
    for (const LayerState& layer : nets_[0]->core().layers) {
      if (!loaded_.contains(layer.key) && std::ranges::any_of(layer.parameters, is_own))
        report_.fresh.push_back(layer.key);
    }
    return report_;
  }

 private:
  using Places = std::vector<std::pair<Net*, int>>;

  Places by_key(const std::string& key) const {
    Places places;
    for (Net* net : nets_) {
      const std::vector<LayerState>& layers = net->core().layers;
      const auto found = std::ranges::find(layers, key, &LayerState::key);
      if (found != layers.end() && !found->parameters.empty())
        places.emplace_back(net, found - layers.begin());
    }
    return places;
  }

  Places by_name(const std::string& name, int repeat) const {
    Places places;
    for (Net* net : nets_) {
      for (int i = 0, seen = 0; i < net->config().layer_size(); ++i) {
        if (net->config().layer(i).name() == name && !net->core().layers[i].parameters.empty() &&
            ++seen == repeat)
          places.emplace_back(net, i);
      }
    }
    return places;
  }

  const std::vector<Net*>& nets_;
  const std::string remedy_;
  LoadReport report_;
  Keys loaded_;
};

std::string some_classes(const proto::Classes& classes) {
  proto::Classes named;
  *named.mutable_name() = classes.name().empty() ? classes.folder() : classes.name();
  return join(named_classes(named), 5);
}

void fine_tune_from(Loader& loader, NetCore& net, const WeightsFile& file) {
  const proto::Classes& trained = file.model.classes();
  const bool suits = keeps_classes(net, trained, file.path);
  const Keys head = head_of(net);
  std::vector<std::string> stored_head;
  std::ranges::set_intersection(loader.load(file, suits ? Keys() : head), head,
                                std::back_inserter(stored_head));
  const std::string before = some_classes(trained), now = some_classes(net.classes);
  // A net that reads no labels has no classes of its own.
  if (now.empty() && !net.classes.numbered() && (head.empty() || !stored_head.empty())) {
    net.classes = trained;
  } else if (!stored_head.empty() && !suits) {
    log_warning(fmt::format(
        "{} was trained on other classes ({}) than the data has ({}), so {} starts afresh",
        file.path, before, now, join(stored_head)));
  } else if (!stored_head.empty() && before.empty() != now.empty()) {
    log_warning(fmt::format(
        "{} does not name its classes, so {} was loaded as if they were the same. If they "
        "are others, rename that layer to train it afresh",
        now.empty() ? "The data" : file.path, join(stored_head)));
  }
}

}  // namespace

LoadReport load_files(const std::vector<Net*>& nets, const std::vector<WeightsFile>& files,
                      WeightsUse use, const std::string& remedy) {
  NetCore& first = nets.at(0)->core();
  Loader loader(nets, remedy);
  const WeightsFile* classes_from = nullptr;
  for (const WeightsFile& file : files) {
    if (file.model.has_version()) first.trained = file.model;
    if (use == WeightsUse::fine_tuning) {
      fine_tune_from(loader, first, file);
      continue;
    }
    loader.load(file, {});
    if (classes_from == nullptr || file.model.classes().ByteSizeLong() > 0) classes_from = &file;
  }
  if (classes_from != nullptr) {
    // Weights that tell nothing of their classes leave in place what earlier ones told.
    const proto::Classes& told = classes_from->model.classes();
    line_up_classes(first, told.ByteSizeLong() > 0 ? told : first.trained.classes(),
                    classes_from->path);
  }
  for (size_t i = 1; i < nets.size(); ++i)
    line_up_classes(nets[i]->core(), first.classes, "the training net");
  return loader.finish();
}

LoadReport load_weights(const std::vector<Net*>& nets, const std::vector<std::string>& paths) {
  const bool trains = nets.at(0)->config().state().phase() == proto::TRAIN;
  return load_files(nets, read_weights_files(paths),
                    trains ? WeightsUse::fine_tuning : WeightsUse::as_trained,
                    "To train this layer afresh, rename it");
}

void log_report(const LoadReport& report) {
  constexpr size_t kNames = 20;
  log_info(fmt::format("Loaded {} layers: {}", report.loaded.size(), join(report.loaded, kNames)));
  if (!report.skipped.empty()) {
    log_info(fmt::format("Skipped {} layers that the net lacks: {}", report.skipped.size(),
                         join(report.skipped, kNames)));
  }
  if (!report.fresh.empty()) {
    log_warning(fmt::format("Left {} layers fresh, as their fillers made them: {}",
                            report.fresh.size(), join(report.fresh, kNames)));
  }
}

void save_weights(Net& net, const std::string& path, WeightFormat format, bool with_gradients) {
  if (onnx::has_onnx_name(path)) return onnx::write_model(net, path);
  write_weights_file(net, describe_model(net.core()), path,
                     path.ends_with(".h5") ? WeightFormat::hdf5 : format, with_gradients);
}

std::vector<std::string> read_class_names(const std::string& path) {
  const proto::Classes classes = read_weights_file(path).model.classes();
  return {classes.name().begin(), classes.name().end()};
}

}  // namespace cortado::framework
