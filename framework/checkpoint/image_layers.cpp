#include "framework/checkpoint/image_layers.hpp"

#include <algorithm>

#include "framework/log.hpp"
#include "framework/net/recording/image_source.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

// The settings that decide a test image's values, by name.
std::map<std::string, std::string> preparation(const proto::LayerParameter& layer,
                                               Preparation which) {
  const proto::TransformationParameter& t = layer.transform_param();
  const proto::ImageDataParameter& listed = layer.image_data_param();
  const auto list = [](const auto& values, float otherwise) {
    if (std::ranges::all_of(values, [&](float value) { return value == values[0]; }))
      return fmt::format("{:g}", values.empty() ? otherwise : values[0]);
    std::vector<std::string> texts;
    for (const float value : values) texts.push_back(fmt::format("{:g}", value));
    return "[" + join(texts) + "]";
  };
  std::map<std::string, std::string> settings = {
      {"scale", fmt::format("{:g}", t.scale())},
      {"mean_value", list(t.mean_value(), 0)},
      {"mean_file", t.has_mean_file() ? t.mean_file() : "unset"},
      {"std_value", list(t.std_value(), 1)},
      {"rgb", fmt::format("{}", t.rgb())}};
  if (which == Preparation::values) return settings;
  settings.insert(
      {{"crop_size", std::to_string(t.crop_size())},
       {"resize", std::to_string(t.resize())},
       {"interpolation", proto::TransformationParameter::Interpolation_Name(t.interpolation())},
       {"pad", std::to_string(t.pad())},
       {"mirror", fmt::format("{}", t.mirror())},
       {"force_gray", fmt::format("{}", t.force_gray())},
       {"is_color", fmt::format("{}", listed.is_color())},
       {"antialias", fmt::format("{}", listed.antialias())},
       {"new_height", std::to_string(listed.new_height())},
       {"new_width", std::to_string(listed.new_width())}});
  return settings;
}

}  // namespace

Layers image_layers(const NetCore& net) {
  Layers layers;
  for (int i = 0; i < net.config.layer_size(); ++i) {
    if (!reads_images(net.config.layer(i))) continue;
    proto::LayerParameter& layer = *layers.Add() = net.config.layer(i);
    layer.clear_origin();
    *layer.mutable_transform_param()->mutable_trained() = net.layers[i].images;
  }
  return layers;
}

const proto::LayerParameter* counterpart(const proto::LayerParameter& layer,
                                         const Layers& candidates) {
  for (const proto::LayerParameter& candidate : candidates) {
    if (candidates.size() == 1 ||
        (layer.top_size() > 0 && candidate.top_size() > 0 && candidate.top(0) == layer.top(0)))
      return &candidate;
  }
  return nullptr;
}

void give_trained_images(proto::NetParameter& net, const Layers& trained) {
  for (proto::LayerParameter& layer : *net.mutable_layer()) {
    const proto::LayerParameter* before =
        reads_images(layer) ? counterpart(layer, trained) : nullptr;
    if (before == nullptr) continue;
    proto::TransformationParameter& transform = *layer.mutable_transform_param();
    *transform.mutable_trained() = before->transform_param().trained();
    if (transform.mean_file() != before->transform_param().mean_file())
      transform.mutable_trained()->clear_mean_image();
  }
}

std::vector<std::string> preparation_differences(const proto::LayerParameter& layer,
                                                 const proto::LayerParameter& other,
                                                 Preparation which) {
  const std::map<std::string, std::string> others = preparation(other, which);
  std::vector<std::string> differences;
  for (const auto& [name, value] : preparation(layer, which)) {
    if (value != others.at(name))
      differences.push_back(fmt::format("{} is {}, not {}", name, value, others.at(name)));
  }
  return differences;
}

}  // namespace cortado::framework
