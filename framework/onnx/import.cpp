#include "framework/onnx/import.hpp"

#include "data/formats/safetensors.hpp"
#include "data/unicode.hpp"
#include "framework/config/net_config.hpp"
#include "framework/config/net_text.hpp"
#include "framework/infer/head.hpp"
#include "framework/layer.hpp"
#include "framework/net/classes.hpp"
#include "framework/onnx/import/file.hpp"
#include "framework/onnx/import/open_sizes.hpp"
#include "framework/onnx/metadata.hpp"

namespace cortado::framework::onnx {
namespace {

using proto::LayerParameter;
using proto::NetParameter;

// A layer of images has a `setting` of this key, with a warning, if how it prepares them is a
// guess.
constexpr const char* kGuessKey = "guess";

// What stands in for the Input layer to predict, test or train. Most exporters record nothing of
// how images are prepared, so the defaults are torchvision's.
constexpr const char* kImageLayers = R"(
  variables {{
    train_data: "train" test_data: "test" batch: 32 test_batch: 32 min_area: {min_area}
    resize: {resize} mean: {mean} std: {std}
  }}
  layer {{
    type: "{type}" include {{ phase: TRAIN }} {param} {{ source: $train_data batch_size: $batch {extra} }}
    transform_param {{
      crop_size: {crop} resize: $resize min_area: $min_area mirror: {mirror}
      mean_value: $mean std_value: $std interpolation: {filter} {colour}
    }}
  }}
  layer {{
    type: "{type}" include {{ phase: TEST }} {param} {{ source: $test_data batch_size: $test_batch {extra} }}
    transform_param {{
      crop_size: {crop} resize: $resize
      mean_value: $mean std_value: $std interpolation: {filter} {colour}
    }}
  }})";

NetParameter image_layers_for(const OperatorGraph& graph, const Dims& sizes,
                              const std::string& path, Overrides& overrides) {
  const auto told = [&](const char* key) {
    return graph.metadata.contains(key) ? graph.metadata.at(key) : "";
  };
  const bool ours = !told(kPixelsKey).empty(), colour = sizes[1] == 3;
  int64_t crop = 0, resize = 0, height = sizes[2], width = sizes[3];
  if (!ours && height == width && colour) {
    crop = height;
    resize = (height * 8 + 3) / 7;  // 256 for 224
  }
  if (!told(kCropKey).empty()) crop = parse_size(told(kCropKey), kCropKey);
  if (!told(kShorterSideKey).empty()) resize = parse_size(told(kShorterSideKey), kShorterSideKey);
  if (const std::string size = told(kScaledSizeKey); !size.empty()) {
    const size_t by = size.find('x');
    height = parse_size(size.substr(0, by), kScaledSizeKey);
    width = parse_size(size.substr(by + 1), kScaledSizeKey);
  }
  const bool scales = resize == 0 && (crop == 0 || !told(kScaledSizeKey).empty());
  const std::string text = fmt::format(
      fmt::runtime(kImageLayers), fmt::arg("crop", crop), fmt::arg("resize", resize),
      fmt::arg("filter", told(kInterpolationKey) == "bicubic" ? "BICUBIC" : "BILINEAR"),
      fmt::arg("min_area", resize > 0 ? "0.08" : "0"), fmt::arg("mirror", resize > 0),
      fmt::arg("mean", ours || !colour ? "[0]" : "[123.675, 116.28, 103.53]"),
      fmt::arg("std", ours     ? "[1]"
                      : colour ? "[58.395, 57.12, 57.375]"
                               : "[255]"),
      fmt::arg("type", scales ? "ImageData" : "Data"),
      fmt::arg("param", scales ? "image_data_param" : "data_param"),
      fmt::arg("extra", scales
                            ? fmt::format("new_height: {} new_width: {} is_color: {} antialias: {}",
                                          height, width, colour, told(kAntialiasKey) != "false")
                            : "backend: LMDB"),
      fmt::arg("colour", colour ? "rgb: true force_color: true" : "force_gray: true"));
  return net_from(expand_config(text, path, overrides), path);
}

LayerParameter scoring(const std::string& type, const std::string& name,
                       const std::string& scores) {
  LayerParameter layer;
  layer.set_type(type);
  layer.set_name(name);
  layer.add_bottom(scores);
  layer.add_bottom("label");
  layer.add_top(name);
  return layer;
}

// Puts data before a net, and its task's loss behind it. With `classes`, its last product gets a
// new name and size, and so starts afresh.
NetParameter for_training(NetParameter net, const NetParameter& images, data::Task task,
                          int64_t classes) {
  NetParameter result = images;
  result.clear_recipe();
  result.set_name(net.name());
  for (LayerParameter& layer : *result.mutable_layer()) layer.add_top("label");
  const std::string ending = net.layer().rbegin()->type();
  const bool sigmoid =
      task == data::Task::tags || (task == data::Task::masks && ending == "Sigmoid");
  if (task != data::Task::numbers && ending == (sigmoid ? "Sigmoid" : "Softmax"))
    net.mutable_layer()->RemoveLast();
  if (classes > 0) renew_head(net, classes);
  result.mutable_layer()->Add(net.layer().begin() + 1, net.layer().end());
  const std::string& scores = net.layer().rbegin()->top(0);
  const char* type = task == data::Task::numbers ? "EuclideanLoss"
                     : sigmoid                   ? "SigmoidCrossEntropyLoss"
                                                 : "SoftmaxWithLoss";
  LayerParameter& loss = *result.add_layer() = scoring(type, "loss", scores);
  if (task == data::Task::masks) loss.mutable_loss_param()->set_ignore_label(data::kIgnoredLabel);
  if (task != data::Task::classes) return result;
  LayerParameter& accuracy = *result.add_layer() = scoring("Accuracy", "accuracy", scores);
  accuracy.add_include()->set_phase(proto::TEST);
  return result;
}

struct Imported {
  Translation translation;
  NetParameter net;    // of both phases
  proto::Model model;  // but for its nets
};

Imported imported(const OperatorGraph& graph, const std::string& path, Overrides& overrides) {
  Imported result{translate_with_open_sizes(graph, path, overrides)};
  const Translation& translation = result.translation;
  result.net = translation.net;
  if (graph.metadata.contains(kClassNamesKey)) {
    for (const std::string& name : data::parse_json_list(graph.metadata.at(kClassNamesKey)))
      result.model.mutable_classes()->add_name(name);
  }
  data::Task task = data::Task::classes;
  for (const data::Task other : {data::Task::tags, data::Task::numbers, data::Task::masks}) {
    if (graph.metadata.contains(kTaskKey) && graph.metadata.at(kTaskKey) == task_name(other))
      result.model.mutable_classes()->set_task(to_proto(task = other));
  }
  if (graph.inputs.size() != 1 || graph.outputs.size() != 1) return result;
  const LayerParameter& input = translation.net.layer(0);
  const Dims sizes = sizes_of(input.input_param().shape(0)), scores = translation.output_sizes[0];
  const bool classifies = sizes.size() == 4 && (sizes[1] == 1 || sizes[1] == 3) &&
                          scores.size() >= 2 &&
                          (task == data::Task::masks || product(scores) == scores[0] * scores[1]);
  if (!classifies) return result;

  NetParameter images = image_layers_for(graph, sizes, path, overrides);
  for (LayerParameter& layer : *images.mutable_layer()) {
    layer.set_name(input.name());
    layer.add_top(input.top(0));
  }
  LayerParameter& tested = *result.model.add_image_layer() = images.layer(1);
  tested.clear_origin();
  for (const int64_t size : {sizes[1], int64_t{0}, int64_t{0}})
    tested.mutable_transform_param()->mutable_trained()->add_size(size);
  if (!graph.metadata.contains(kPixelsKey) && !overrides.values.contains("mean") &&
      !overrides.values.contains("std")) {
    proto::Setting& guess = *tested.add_setting();
    guess.set_key(kGuessKey);
    *guess.mutable_value() = fmt::format(
        "{} does not tell how its images are prepared, so {} assumed. If it wants others, give "
        "-set mean=, std= and resize=",
        path,
        sizes[1] == 3 ? "RGB and torchvision's mean and deviation for ImageNet are"
                      : "values from 0 to 1 are");
  }
  if (overrides.values.contains("train_data") || overrides.values.contains("test_data")) {
    warn_if_guessed(tested);
    tested.clear_setting();
    const int64_t classes = size_variable(overrides, "classes", scores[1]);
    result.net = for_training(result.net, images, task, classes == scores[1] ? 0 : classes);
  }
  return result;
}

Imported imported(const std::string& path, Overrides& overrides) {
  const OperatorGraph graph = read_graph(path);
  Imported result = within(path, [&] { return imported(graph, path, overrides); });
  result.net.set_origin(path);
  for (LayerParameter& layer : *result.net.mutable_layer()) layer.set_origin(path);
  return result;
}

}  // namespace

bool has_onnx_name(const std::string& path) {
  return data::to_lower_ascii(path).ends_with(".onnx");
}

void warn_if_guessed(const LayerParameter& images) {
  for (const proto::Setting& setting : images.setting()) {
    if (setting.key() == kGuessKey) log_warning(setting.value());
  }
}

WeightsFile read_model(const std::string& path, Overrides& overrides) {
  Imported all = imported(path, overrides);
  WeightsFile file{.path = path, .model = all.model};
  file.model.set_version(1);
  *file.model.mutable_train_net() = bare_net(select_layers(all.net, proto::TRAIN));
  *file.model.mutable_test_net() = bare_net(select_layers(all.net, proto::TEST));
  for (int i = 0; i < all.translation.net.layer_size(); ++i) {
    StoredLayer layer{all.translation.net.layer(i).name()};
    for (const SharedConstant& values : std::exchange(all.translation.parameters[i], {})) {
      Array array{values->sizes, values->floats};
      if (values->whole) array.values.assign(values->integers.begin(), values->integers.end());
      layer.blobs.emplace_back(std::move(array));
    }
    if (!layer.blobs.empty()) file.layers.push_back(std::move(layer));
  }
  return file;
}

NetParameter read_layers(const std::string& path, Overrides& overrides) {
  return imported(path, overrides).net;
}

}  // namespace cortado::framework::onnx
