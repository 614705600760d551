#include "framework/checkpoint/weights_file.hpp"

#include <google/protobuf/text_format.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <filesystem>

#include "data/files.hpp"
#include "data/formats/hdf5.hpp"
#include "data/formats/mistaken_files.hpp"
#include "data/formats/safetensors.hpp"
#include "data/unicode.hpp"
#include "framework/checkpoint/blobs.hpp"
#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/net/core.hpp"
#include "framework/onnx/import.hpp"
#include "framework/quoting.hpp"
#include "framework/zoo/pretrained.hpp"

namespace cortado::framework {
namespace {

constexpr int kModelVersion = 1;
constexpr const char* kModelKey = "cortado_model";
constexpr const char* kNamesKey = "cortado_class_names";

// In ASCII, whatever bytes the names hold.
std::string model_text(const proto::Model& model) {
  std::string text;
  google::protobuf::TextFormat::Printer printer;
  printer.SetUseShortRepeatedPrimitives(true);
  printer.SetSingleLineMode(true);
  printer.PrintToString(model, &text);
  return text;
}

proto::Model parse_model(const std::string& path, const std::string& text) {
  constexpr std::string_view kStart = "version: ";
  if (text.starts_with(kStart))
    require_known_version(path, std::strtol(&text[kStart.size()], nullptr, 10), kModelVersion);
  proto::Model model;
  require(parse_message(text, model) && model.has_version(),
          "{} is damaged: the net that it carries cannot be read", path);
  return model;
}

[[noreturn]] void refuse_state_as_weights(const std::string& path) {
  fail("{} is a solver state, not weights; resume from it with -snapshot", path);
}

// A folder is otherwise read as one model in safetensors.
void refuse_folder_of_snapshots(const std::string& path) {
  std::optional<std::filesystem::directory_entry> newest;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(path, ignored)) {
    const std::string name = entry.path();
    if (data::has_safetensors_name(name)) return;
    if ((name.ends_with(".caffemodel") || name.ends_with(".caffemodel.h5")) &&
        (!newest || entry.last_write_time(ignored) > newest->last_write_time(ignored)))
      newest = entry;
  }
  if (newest)
    fail("{} is a folder; name one of its weights, such as the newest, {}", path,
         newest->path().string());
}

WeightsFile read_binary(const std::string& path) {
  const std::string bytes = data::read_file(path, INT_MAX);
  proto::StoredWeights stored;
  if (!stored.ParseFromString(bytes) || stored.layer_size() + stored.layers_size() == 0) {
    proto::SolverState state;
    if (state.ParseFromString(bytes) && state.has_iter()) refuse_state_as_weights(path);
    fail("{} is not a file of weights, or is cut short", path);
  }
  WeightsFile file{path};
  const auto take = [&](const auto& layers) {
    for (const auto& entry : layers) {
      if (entry.blobs().empty()) continue;
      StoredLayer& layer = file.layers.emplace_back(StoredLayer{entry.name()});
      within(fmt::format("{}: layer \"{}\"", path, layer.name), [&] {
        for (const proto::BlobProto& blob : entry.blobs()) layer.blobs.emplace_back(to_array(blob));
      });
    }
  };
  take(stored.layers());
  take(stored.layer());
  *file.model.mutable_classes()->mutable_name() = stored.class_name();
  if (!stored.has_model()) return file;
  file.model = parse_model(path, stored.model());
  require(std::ssize(file.layers) >= file.model.stored_layers(),
          "{} is cut short: it has {} of its {} layers", path, file.layers.size(),
          file.model.stored_layers());
  return file;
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

WeightsFile read_hdf5(const std::string& path) {
  const data::Hdf5File stored(path, data::Hdf5File::Mode::read);
  if (stored.contains("/history")) refuse_state_as_weights(path);
  WeightsFile file{.path = path, .by_key = true};
  read_groups(stored, "", file.layers);
  if (stored.contains("/model")) {
    file.model = parse_model(path, stored.read_bytes("/model"));
  } else if (stored.contains("/class_names")) {
    for (size_t i = 0, count = stored.children("/class_names").size(); i < count; ++i)
      file.model.mutable_classes()->add_name(stored.read_text(fmt::format("/class_names/{}", i)));
  }
  return file;
}

WeightsFile read_safetensors(const std::string& path) {
  data::Safetensors stored = data::read_safetensors(path);
  WeightsFile file{.path = path, .tensors = std::move(stored.tensors), .by_key = true};
  if (stored.metadata.contains(kModelKey)) {
    file.model = parse_model(path, stored.metadata[kModelKey]);
  } else if (stored.metadata.contains(kNamesKey)) {
    for (const std::string& name :
         within(path, [&] { return data::parse_json_list(stored.metadata[kNamesKey]); }))
      file.model.mutable_classes()->add_name(name);
  }
  return file;
}

Array finite_values(Net& net, const Parameter& parameter, const ReadValues& read) {
  Array array = read ? read(parameter.value) : net.read(parameter);
  require(std::ranges::all_of(array.values, [](float value) { return std::isfinite(value); }),
          "parameter {} is no longer finite, so nothing was saved; check the data, or lower the "
          "learning rate",
          parameter.record->name);
  return array;
}

// The net's layers with their values, which is the binary format.
proto::NetParameter with_values(Net& net, bool with_gradients, const ReadValues& read) {
  proto::NetParameter file;
  file.set_name(net.config().name());
  *file.mutable_layer() = bare_net(net.config()).layer();
  for (int i = 0; i < file.layer_size(); ++i) {
    for (const Parameter& parameter : net.core().layers[i].parameters) {
      proto::BlobProto& blob = *file.mutable_layer(i)->add_blobs();
      to_blob(finite_values(net, parameter, read), blob);
      if (!with_gradients) continue;
      const Array gradient = read ? net.core().context->parameters().gradient(parameter, read)
                                  : net.gradient(parameter);
      blob.mutable_diff()->Add(gradient.values.begin(), gradient.values.end());
    }
  }
  return file;
}

void write_binary(const proto::NetParameter& values, const proto::Model& model,
                  const std::string& path) {
  proto::StoredWeights head;
  head.set_model(model_text(model));
  std::string bytes = head.SerializeAsString();
  require(bytes.size() + values.ByteSizeLong() <= INT_MAX,
          "{} would pass the format's limit of 2 GiB; use HDF5", path);
  values.AppendPartialToString(&bytes);
  data::write_file(path, bytes);
}

void write_hdf5(const NetCore& net, const proto::NetParameter& values, const proto::Model& model,
                const std::string& path) {
  data::Hdf5File file(path, data::Hdf5File::Mode::create);
  file.add_group("/data");
  for (int layer = 0; layer < values.layer_size(); ++layer) {
    for (int i = 0; i < values.layer(layer).blobs_size(); ++i) {
      const proto::BlobProto& blob = values.layer(layer).blobs(i);
      const std::string name = fmt::format("{}/{}", net.layers[layer].key, i);
      const Array array = to_array(blob);
      file.write("/data/" + name, array);
      if (blob.diff().empty()) continue;
      file.write("/diff/" + name, {array.sizes, {blob.diff().begin(), blob.diff().end()}});
    }
  }
  file.write_bytes("/model", model_text(model));
  file.save();
}

// The names stand apart too, for programs that read JSON but not our model.
void write_safetensors(const Net& net, const proto::NetParameter& values, const proto::Model& model,
                       const std::string& path) {
  data::Safetensors file{to_state_dict(net, values), {{kModelKey, model_text(model)}}};
  std::vector<std::string> names;
  for (const std::string& name : model.classes().name())
    names.push_back(data::is_utf8(name) ? name : printable(name));
  if (!names.empty()) file.metadata[kNamesKey] = data::to_json_list(names);
  data::write_safetensors(file, path);
}

}  // namespace

void require_known_version(const std::string& path, int64_t version, int latest) {
  if (version <= latest) return;
  throw LaterVersion(fmt::format(
      "{} has format version {}, from a later Cortado; this one reads {}", path, version, latest));
}

std::string weights_meant_by(const std::string& path) {
  const std::string best = std::filesystem::path(path) / kBestWeights;
  return !path.empty() && data::path_exists(best) ? best : path;
}

WeightsFile read_weights_file(const std::string& path) {
  if (const std::string meant = weights_meant_by(path); meant != path)
    return read_weights_file(meant);
  if (Overrides none; onnx::has_onnx_name(path)) return onnx::read_model(path, none);
  if (const Pretrained* model = pretrained_weights(path)) return read_pretrained(*model);
  refuse_folder_of_snapshots(path);
  if (data::is_safetensors(path)) return read_safetensors(path);
  return data::naming_mistakes(
      path, [&] { return data::is_hdf5_file(path) ? read_hdf5(path) : read_binary(path); });
}

std::vector<WeightsFile> read_weights_files(const std::vector<std::string>& paths) {
  std::vector<WeightsFile> files(paths.size());
  std::ranges::transform(paths, files.begin(), read_weights_file);
  return files;
}

uint32_t weights_fingerprint(const std::string& path) {
  if (const std::string meant = weights_meant_by(path); meant != path)
    return weights_fingerprint(meant);
  if (const Pretrained* model = pretrained_weights(path))
    return std::stoul(model->weights.sha256.substr(0, 8), nullptr, 16);
  if (!data::is_safetensors(path)) return data::file_checksum(path);
  uint32_t sum = 0;
  for (const std::string& shard : data::safetensors_files(path)) sum += data::file_checksum(shard);
  return sum;
}

void write_weights_file(Net& net, proto::Model model, const std::string& path, WeightFormat format,
                        bool with_gradients, const ReadValues& read) {
  const proto::NetParameter values = with_values(net, with_gradients, read);
  model.set_version(kModelVersion);
  model.set_stored_layers(static_cast<int>(std::ranges::count_if(
      values.layer(), [](const auto& layer) { return layer.blobs_size() > 0; })));
  if (data::has_safetensors_name(path)) return write_safetensors(net, values, model, path);
  if (format == WeightFormat::hdf5) return write_hdf5(net.core(), values, model, path);
  write_binary(values, model, path);
}

}  // namespace cortado::framework
