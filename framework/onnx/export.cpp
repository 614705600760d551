#include "framework/onnx/export.hpp"

#include <algorithm>
#include <climits>

#include "cortado/device.hpp"
#include "data/files.hpp"
#include "data/formats/safetensors.hpp"
#include "data/unicode.hpp"
#include "framework/checkpoint/image_layers.hpp"
#include "framework/checkpoint/model.hpp"
#include "framework/config/net_config.hpp"
#include "framework/infer/tally.hpp"
#include "framework/log_output.hpp"
#include "framework/net/classes.hpp"
#include "framework/net/recording/recorder.hpp"
#include "framework/onnx/export/deployed.hpp"
#include "framework/onnx/export/pixels.hpp"
#include "framework/onnx/import.hpp"
#include "framework/onnx/metadata.hpp"
#include "framework/quoting.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework::onnx {
namespace {

using proto::LayerParameter;

// The oldest that has LayerNormalization.
constexpr int64_t kOpset = 17, kIrVersion = 8;

// The sizes of all that is needed, with this batch or else the net's own.
std::map<Write, Dims> sizes_at(const Deployed& deployed, int64_t batch) {
  const QuietLog quiet;
  proto::NetParameter config = deployed.config;
  if (batch > 0) set_batch_size(config, batch);
  const std::unique_ptr<NetCore> net = empty_net(proto::TEST);
  Recorder recorder(*net, {});
  std::map<Write, Dims> sizes;
  for (int i = 0; i < config.layer_size(); ++i) {
    if (!deployed.wiring.needs(i)) continue;
    net->add_layer(config.layer(i));
    recorder.record_layer(net->config.layer_size() - 1);
    for (int j = 0; j < config.layer(i).top_size(); ++j)
      sizes[{i, j}] = recorder.layers.back().tops[j]->tensor.sizes;
  }
  return sizes;
}

const Export& export_of(const std::string& type) {
  for (const auto* exports : {&window_exports(), &arithmetic_exports(), &shape_exports()}) {
    if (exports->contains(type)) return exports->at(type);
  }
  fail("it has no counterpart");
}

class ModelWriter {
 public:
  // Recording the net with two batches shows which sizes follow the batch.
  ModelWriter(Net& net, const Deployed& deployed, bool free_batch)
      : net_(net), deployed_(deployed) {
    try {
      sizes_ = sizes_at(deployed, free_batch ? 2 : 0);
      other_sizes_ = free_batch ? sizes_at(deployed, 3) : sizes_;
    } catch (const Error&) {
      if (free_batch) throw NeedsFixedBatch();
      throw;
    }
  }

  onnx_schema::ModelProto write() {
    Names refusals;
    for (int i = 0; i < deployed_.config.layer_size(); ++i) {
      if (!deployed_.wiring.needs(i)) continue;
      const LayerParameter& layer = deployed_.config.layer(i);
      g_.layer = layer.name();
      try {
        layer.type() == "Input" ? write_inputs(i) : write_layer(i);
      } catch (const Error& error) {
        refusals.push_back(fmt::format("{} \"{}\" ({})", layer.type(), layer.name(), error.what()));
      }
    }
    require(refusals.empty(), "these layers cannot be exported: {}", join(refusals, SIZE_MAX));
    for (const Write& output : deployed_.outputs) write_output(output);

    onnx_schema::ModelProto model;
    model.set_ir_version(kIrVersion);
    model.add_opset_import()->set_version(kOpset);
    model.mutable_opset_import(0)->set_domain("");
    model.set_producer_name("Cortado");
    model.set_producer_version(version());
    g_.graph.set_name(net_.config().name().empty() ? "net" : printable(net_.config().name()));
    *model.mutable_graph() = std::move(g_.graph);
    Names classes = net_.class_names();
    for (std::string& name : classes) name = data::is_utf8(name) ? name : printable(name);
    if (!classes.empty()) metadata_[kClassNamesKey] = data::to_json_list(classes);
    if (const std::optional<Tally> tally = Tally::of(net_.core())) {
      metadata_[kTaskKey] = task_name(tally->task());
    } else if (net_.core().classes.has_task()) {
      metadata_[kTaskKey] = task_name(from_proto(net_.core().classes.task()));
    }
    for (const auto& [key, value] : metadata_) {
      model.add_metadata_props()->set_key(key);
      model.mutable_metadata_props()->rbegin()->set_value(value);
    }
    return model;
  }

 private:
  BlobSizes sizes_of(const Write& blob) const { return {sizes_.at(blob), other_sizes_.at(blob)}; }

  // Returns its name, which is the blob's if that is free.
  std::string describe(const Write& blob, onnx_schema::ValueInfoProto& info) {
    info.set_name(g_.unique(deployed_.config.layer(blob.first).top(blob.second)));
    auto& type = *info.mutable_type()->mutable_tensor_type();
    type.set_elem_type(onnx_schema::TensorProto::FLOAT);
    auto& shape = *type.mutable_shape();
    const BlobSizes both = sizes_of(blob);
    for (int axis = 0; axis < both.rank(); ++axis) {
      auto& dim = *shape.add_dim();
      if (both.sizes[axis] == both.other[axis]) dim.set_dim_value(both.sizes[axis]);
      if (both.sizes[axis] == 2 && both.other[axis] == 3) dim.set_dim_param("batch");
    }
    return info.name();
  }

  // A net that is given its inputs has no preprocessing, and takes that of its weights.
  const LayerParameter* preparation(int i) const {
    if (deployed_.images.contains(i)) return &deployed_.images.at(i);
    const NetCore& core = net_.core();
    const bool only_input =
        std::ranges::count(deployed_.config.layer(), "Input", &LayerParameter::type) == 1;
    if (core.layers[i].feed || !only_input || sizes_.at({i, 0}).size() != 4) return nullptr;
    return counterpart(deployed_.config.layer(i), core.trained.image_layer());
  }

  void write_inputs(int i) {
    for (int j = 0; j < deployed_.config.layer(i).top_size(); ++j) {
      if (!deployed_.wiring.readers.contains({i, j})) continue;
      std::string& name = names_[{i, j}] = describe({i, j}, *g_.graph.add_input());
      const LayerParameter* images = j == 0 ? preparation(i) : nullptr;
      if (images == nullptr) continue;
      warn_if_guessed(*images);
      name = prepare_pixels(g_, *images, sizes_.at({i, 0}), name);
      metadata_.merge(image_metadata(*images, sizes_.at({i, 0})));
    }
  }

  void write_layer(int i) {
    ExportedLayer layer{deployed_.config.layer(i)};
    const Export& write = export_of(layer.config.type());
    require(!layer.config.has_phase() || layer.config.phase() == proto::TEST, "its phase is TRAIN");
    for (const Write& bottom : deployed_.wiring.bottoms[i]) {
      layer.bottoms.push_back(names_[bottom]);
      layer.in.push_back(sizes_of(bottom));
    }
    if (!layer.bottoms.empty()) {
      const auto is_bottom = [&](const auto& entry) { return entry.second == layer.x(); };
      layer.sole_reader = deployed_.wiring.readers.at(deployed_.wiring.bottoms[i][0]) == 1 &&
                          std::ranges::count_if(names_, is_bottom) == 1;
    }
    for (int j = 0; j < layer.config.top_size(); ++j) layer.out.push_back(sizes_of({i, j}));
    for (const Parameter& parameter : net_.core().layers[i].parameters)
      layer.parameters.push_back(net_.read(parameter));
    const Names tops = write(g_, layer);
    for (int j = 0; j < layer.config.top_size(); ++j) names_[{i, j}] = tops.at(j);
  }

  void write_output(const Write& output) {
    g_.layer = deployed_.config.layer(output.first).name();
    g_.node("Identity", {names_.at(output)});
    g_.graph.mutable_node()->rbegin()->set_output(0, describe(output, *g_.graph.add_output()));
  }

  Net& net_;
  const Deployed& deployed_;
  std::map<Write, Dims> sizes_, other_sizes_;
  std::map<Write, std::string> names_;
  std::map<std::string, std::string> metadata_;
  GraphWriter g_;
};

onnx_schema::ModelProto model_of(Net& net) {
  const Deployed deployed = deployed_part(net);
  try {
    return ModelWriter(net, deployed, /*free_batch=*/true).write();
  } catch (const NeedsFixedBatch&) {
    log_warning(
        fmt::format("The net's layers depend on its batch size, so the model takes {} alone",
                    batch_size(deployed.config)));
    return ModelWriter(net, deployed, /*free_batch=*/false).write();
  }
}

}  // namespace

void write_model(Net& net, const std::string& path) {
  if (net.config().state().phase() == proto::TRAIN) {
    const proto::Model both = describe_model(net.core());
    proto::NetParameter config = both.test_net();
    give_trained_images(config, both.image_layer());
    Net test(
        std::make_shared<NetCore>(config, net.core().context, DataOptions{MissingData::defer}));
    test.core().classes = net.core().classes;
    test.core().trained = net.core().trained;
    return write_model(test, path);
  }
  const onnx_schema::ModelProto model = model_of(net);
  require(model.ByteSizeLong() <= INT_MAX, "{} would pass the format's limit of 2 GiB", path);
  data::write_file(path, model.SerializeAsString());
}

}  // namespace cortado::framework::onnx
