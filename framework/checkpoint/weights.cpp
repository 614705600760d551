#include "framework/weights.hpp"

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstring>

#include "data/files.hpp"
#include "data/formats/hdf5.hpp"
#include "data/formats/mistaken_files.hpp"
#include "data/formats/safetensors.hpp"
#include "framework/checkpoint/state_dict.hpp"
#include "framework/config/net_config.hpp"
#include "framework/log.hpp"
#include "framework/proto/solver.pb.h"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

std::vector<float> raw_values(const proto::BlobProto& blob) {
  const std::string& bytes = blob.raw_data();
  if (blob.raw_data_type() == proto::DOUBLE) {
    std::vector<double> doubles(bytes.size() / sizeof(double));
    std::copy_n(bytes.data(), doubles.size() * sizeof(double),
                reinterpret_cast<char*>(doubles.data()));
    return {doubles.begin(), doubles.end()};
  }
  require(blob.raw_data_type() <= proto::FLOAT16, "a blob holds integers");
  const DataType type = blob.raw_data_type() == proto::FLOAT ? DataType::f32 : DataType::f16;
  std::vector<float> values(bytes.size() / size_of(type));
  load_values(Tensor::packed(type, {std::ssize(values)}), bytes.data(), values.data());
  return values;
}

[[noreturn]] void refuse_state_as_weights(const std::string& path) {
  fail("{} is a solver state, not weights; resume from it with -snapshot", path);
}

std::vector<StoredLayer> read_binary(const std::string& path) {
  const std::string bytes = data::read_file(path, INT_MAX);
  proto::StoredWeights file;
  const bool parsed = file.ParseFromString(bytes);
  if (!parsed || file.layer_size() + file.layers_size() == 0) {
    proto::SolverState state;
    if (state.ParseFromString(bytes) && state.has_iter()) refuse_state_as_weights(path);
    fail("{} is not a file of weights, or is cut short", path);
  }
  std::vector<StoredLayer> layers;
  const auto take = [&](auto& stored_layers) {
    for (auto& stored : stored_layers) {
      if (stored.blobs().empty()) continue;
      StoredLayer& layer = layers.emplace_back(StoredLayer{stored.name()});
      within(fmt::format("{}: layer \"{}\"", path, layer.name), [&] {
        for (const proto::BlobProto& blob : stored.blobs())
          layer.blobs.emplace_back(to_array(blob));
      });
    }
  };
  take(*file.mutable_layers());
  take(*file.mutable_layer());
  return layers;
}

// A layer's name may hold slashes, which nest its group within others.
void read_groups(const data::Hdf5File& file, const std::string& name,
                 std::vector<StoredLayer>& layers) {
  constexpr size_t kMaxName = 1000, kMaxBlobDigits = 2;
  require(name.size() < kMaxName, "its groups are nested without end");
  StoredLayer layer{name};
  const std::string prefix = name.empty() ? "" : name + "/";
  for (const std::string& child : file.children("/data/" + name)) {
    const std::string path = "/data/" + prefix + child;
    if (file.is_group(path)) {
      read_groups(file, prefix + child, layers);
    } else if (child.size() <= kMaxBlobDigits &&
               child.find_first_not_of("0123456789") == std::string::npos) {
      const size_t number = std::stoul(child);
      layer.blobs.resize(std::max(layer.blobs.size(), number + 1));
      layer.blobs[number] = file.read(path);
    }
  }
  if (!layer.blobs.empty()) layers.push_back(std::move(layer));
}

std::vector<StoredLayer> read_hdf5(const std::string& path) {
  const data::Hdf5File file(path, data::Hdf5File::Mode::read);
  if (file.contains("/history")) refuse_state_as_weights(path);
  std::vector<StoredLayer> layers;
  read_groups(file, "", layers);
  return layers;
}

std::vector<StoredLayer> read_layers(const std::vector<Net*>& nets, const std::string& path) {
  if (data::is_safetensors(path)) {
    const StateDict tensors = data::read_safetensors(path).tensors;
    return within(path, [&] { return from_state_dict(nets, tensors); });
  }
  return data::naming_mistakes(
      path, [&] { return data::is_hdf5_file(path) ? read_hdf5(path) : read_binary(path); });
}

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

Array finite_values(Net& net, const Parameter& parameter, const ReadValues& read) {
  Array array = read ? read(parameter.value) : net.read(parameter);
  require(std::all_of(array.values.begin(), array.values.end(),
                      [](float value) { return std::isfinite(value); }),
          "parameter {} is no longer finite, so nothing was saved; lower base_lr, or set "
          "clip_gradients",
          parameter.record->name);
  return array;
}

// The net's layers with their values, which is the binary format.
proto::NetParameter with_values(Net& net, bool with_gradients, const ReadValues& read) {
  proto::NetParameter file;
  file.set_name(net.config().name());
  for (const std::string& name : net.class_names()) file.add_class_name(name);
  for (int i = 0; i < net.config().layer_size(); ++i) {
    proto::LayerParameter& layer = *file.add_layer() = net.config().layer(i);
    layer.clear_origin();
    layer.clear_blobs();
    for (const Parameter& parameter : net.layers()[i].parameters) {
      proto::BlobProto& blob = *layer.add_blobs();
      to_blob(finite_values(net, parameter, read), blob);
      if (!with_gradients) continue;
      const Storage& gradients = *net.runtime().parameters().gradients;
      const Array gradient = read && parameter.record->learns()
                                 ? read(ParameterStore::view_in(gradients, parameter.value))
                                 : net.gradient(parameter);
      blob.mutable_diff()->Add(gradient.values.begin(), gradient.values.end());
    }
  }
  return file;
}

void save_binary(const proto::NetParameter& net, const std::string& path) {
  require(net.ByteSizeLong() <= INT_MAX, "{} would pass the format's limit of 2 GiB; use HDF5",
          path);
  data::write_file(path, net.SerializePartialAsString());
}

void save_hdf5(const proto::NetParameter& net, const std::vector<std::string>& keys,
               const std::string& path) {
  data::Hdf5File file(path, data::Hdf5File::Mode::create);
  file.add_group("/data");
  for (int layer = 0; layer < net.layer_size(); ++layer) {
    for (int i = 0; i < net.layer(layer).blobs_size(); ++i) {
      const proto::BlobProto& blob = net.layer(layer).blobs(i);
      const std::string name = fmt::format("{}/{}", keys[layer], i);
      const Array values = to_array(blob);
      file.write("/data/" + name, values);
      if (blob.diff().empty()) continue;
      file.write("/diff/" + name, {values.sizes, {blob.diff().begin(), blob.diff().end()}});
    }
  }
  for (int i = 0; i < net.class_name_size(); ++i) {
    file.write_text(fmt::format("/class_names/{}", i), net.class_name(i));
  }
  file.save();
}

}  // namespace

Array to_array(const proto::BlobProto& blob) {
  Array array;
  if (blob.has_num() || blob.has_channels() || blob.has_height() || blob.has_width()) {
    array.sizes = {blob.num(), blob.channels(), blob.height(), blob.width()};
  } else {
    array.sizes.assign(blob.shape().dim().begin(), blob.shape().dim().end());
  }
  if (!blob.raw_data().empty()) {
    array.values = raw_values(blob);
  } else if (!blob.double_data().empty()) {
    array.values.assign(blob.double_data().begin(), blob.double_data().end());
  } else {
    array.values.assign(blob.data().begin(), blob.data().end());
  }
  const bool positive =
      std::all_of(array.sizes.begin(), array.sizes.end(), [](int64_t size) { return size > 0; });
  require(positive && product(array.sizes) == std::ssize(array.values),
          "a blob of shape [{}] holds {} values; the file is damaged, or from a fork with its own "
          "format",
          to_string(array.sizes), array.values.size());
  return array;
}

void to_blob(const Array& array, proto::BlobProto& blob) {
  blob.mutable_shape()->mutable_dim()->Add(array.sizes.begin(), array.sizes.end());
  blob.mutable_data()->Add(array.values.begin(), array.values.end());
}

Array fitted(Array array, const Dims& sizes) {
  const auto significant = [](const Dims& all) {
    return Dims(std::find_if(all.begin(), all.end(), [](int64_t size) { return size != 1; }),
                all.end());
  };
  require(significant(array.sizes) == significant(sizes),
          "the stored shape is {}, but {} is needed", to_string(array.sizes), to_string(sizes));
  array.sizes = sizes;
  return array;
}

Array read_blob_file(const std::string& path) {
  proto::BlobProto blob;
  require(blob.ParseFromString(data::read_file(path, INT_MAX)), "{} is not a .binaryproto file",
          path);
  return within(path, [&] { return to_array(blob); });
}

LoadReport load_weights(const std::vector<Net*>& nets, const std::vector<std::string>& paths) {
  return load_weights(nets, paths, "To train this layer afresh, rename it");
}

LoadReport load_weights(const std::vector<Net*>& nets, const std::vector<std::string>& paths,
                        const std::string& remedy) {
  LoadReport report;
  std::set<std::string> loaded;
  for (const std::string& path : paths) {
    const bool by_key = data::is_safetensors(path) || data::is_hdf5_file(path);
    std::vector<std::string> names;
    std::map<std::string, int> seen;
    bool matched = false;
    for (const StoredLayer& stored : read_layers(nets, path)) {
      names.push_back(stored.name);
      int repeat = seen[stored.name]++;
      std::set<const ParameterRecord*> written;
      bool found = false;
      for (Net* net : nets) {
        // Layers of one name pair up with the file's in order.
        int to_pass = repeat;
        for (int i = 0; i < net->config().layer_size(); ++i) {
          const Net::LayerState& layer = net->layers()[i];
          const bool same_name = net->config().layer(i).name() == stored.name;
          if (layer.parameters.empty() ||
              !(by_key ? layer.key == stored.name : same_name && to_pass-- == 0)) {
            continue;
          }
          found = true;
          if (!written.insert(layer.parameters[0].record).second) continue;
          try {
            load_layer(*net, layer.parameters, stored, by_key);
          } catch (const Error& error) {
            fail("{}: cannot load it from {}: {}. {}", place_of(net->config().layer(i)), path,
                 error.what(), remedy);
          }
          if (loaded.insert(layer.key).second) report.loaded.push_back(layer.key);
        }
      }
      if (!found) report.skipped.push_back(stored.name);
      matched |= found;
    }
    require(matched || (names.empty() && nets[0]->distinct_parameters().empty()),
            "{} has weights for none of this net's layers, which are matched by name. It has: {}",
            path, names.empty() ? "none" : join(names, 8));
  }
  for (const Net::LayerState& layer : nets[0]->layers()) {
    const auto is_own = [&](const Parameter& parameter) {
      const std::string& name = parameter.record->name;
      return !loaded.contains(name.substr(0, name.rfind('/')));
    };
    if (!loaded.contains(layer.key) &&
        std::any_of(layer.parameters.begin(), layer.parameters.end(), is_own)) {
      report.fresh.push_back(layer.key);
    }
  }
  return report;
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

void save_weights(Net& net, const std::string& path, WeightFormat format, bool with_gradients,
                  const ReadValues& read) {
  const proto::NetParameter values = with_values(net, with_gradients, read);
  if (data::has_safetensors_name(path)) {
    const std::string names = within(path, [&] { return data::to_json_list(net.class_names()); });
    return data::write_safetensors({to_state_dict(net, values), {{"cortado_class_names", names}}},
                                   path);
  }
  if (format == WeightFormat::binary) return save_binary(values, path);
  std::vector<std::string> keys;
  for (const Net::LayerState& layer : net.layers()) keys.push_back(layer.key);
  save_hdf5(values, keys, path);
}

std::vector<std::string> read_class_names(const std::string& path) {
  if (data::is_safetensors(path)) {
    const auto metadata = data::read_safetensors_metadata(path);
    const auto names = metadata.find("cortado_class_names");
    if (names == metadata.end()) return {};
    return within(path, [&] { return data::parse_json_list(names->second); });
  }
  if (!data::is_hdf5_file(path)) {
    proto::StoredWeights file;
    if (!file.ParseFromString(data::read_file(path, INT_MAX))) return {};
    return {file.class_name().begin(), file.class_name().end()};
  }
  const data::Hdf5File file(path, data::Hdf5File::Mode::read);
  std::vector<std::string> names(
      file.contains("/class_names") ? file.children("/class_names").size() : 0);
  for (size_t i = 0; i < names.size(); ++i)
    names[i] = file.read_text(fmt::format("/class_names/{}", i));
  return names;
}

}  // namespace cortado::framework
