#include "framework/onnx/export/pixels.hpp"

#include <algorithm>

#include "framework/checkpoint/blobs.hpp"
#include "framework/onnx/metadata.hpp"

namespace cortado::framework::onnx {
namespace {

Array for_channels(const google::protobuf::RepeatedField<float>& given, int64_t channels,
                   float otherwise) {
  Array array{{channels, 1, 1}, {given.begin(), given.end()}};
  array.values.resize(channels, given.empty() ? otherwise : given[0]);
  return array;
}

Array centre_of(const Array& image, const Dims& sizes) {
  const int64_t height = image.sizes.at(image.sizes.size() - 2), width = image.sizes.back();
  require(image.values.size() == static_cast<size_t>(sizes[1] * height * width) &&
              sizes[2] <= height && sizes[3] <= width,
          "its mean image is {}, which does not cover {}", to_string(image.sizes),
          to_string(sizes));
  Array centre{{sizes[1], sizes[2], sizes[3]}};
  for (int64_t row = 0; row < sizes[1] * sizes[2]; ++row) {
    const int64_t from = row / sizes[2] * height + row % sizes[2] + (height - sizes[2]) / 2;
    const auto first = image.values.begin() + from * width + (width - sizes[3]) / 2;
    centre.values.insert(centre.values.end(), first, first + sizes[3]);
  }
  return centre;
}

}  // namespace

std::string prepare_pixels(GraphWriter& g, const proto::LayerParameter& layer, const Dims& sizes,
                           const std::string& pixels) {
  const proto::TransformationParameter& t = layer.transform_param();
  const bool red_first = t.rgb() || (layer.type() == "Data" &&
                                     layer.data_param().backend() == proto::DataParameter::CIFAR10);
  std::string x = pixels;
  if (sizes[1] == 3 && !red_first)
    x = g.node("Gather", {x, g.integers({2, 1, 0})}, {{"axis", int64_t{1}}});
  require(!t.has_mean_file() || t.trained().has_mean_image(), "there is no {}", t.mean_file());
  const Array mean = t.has_mean_file() ? centre_of(to_array(t.trained().mean_image()), sizes)
                                       : for_channels(t.mean_value(), sizes[1], 0);
  Array scale = for_channels(t.std_value(), sizes[1], 1);
  for (float& value : scale.values) value = t.scale() / value;
  const auto is_all = [](const Array& array, float value) {
    return std::ranges::count(array.values, value) == std::ssize(array.values);
  };
  if (!is_all(mean, 0)) x = g.node("Sub", {x, g.constant(mean)});
  return is_all(scale, 1) ? x : g.node("Mul", {x, g.constant(scale)});
}

std::map<std::string, std::string> image_metadata(const proto::LayerParameter& layer,
                                                  const Dims& sizes) {
  if (sizes[1] != 1 && sizes[1] != 3) return {};
  const proto::TransformationParameter& t = layer.transform_param();
  const proto::ImageDataParameter& listed = layer.image_data_param();
  std::map<std::string, std::string> metadata = {
      {kPixelsKey, sizes[1] == 3 ? "RGB, 0 to 255" : "grey, 0 to 255"}};
  if (t.crop_size() > 0) metadata[kCropKey] = std::to_string(t.crop_size());
  const auto& trained = t.trained().size();
  if (t.resize() > 0 || t.min_area() > 0) {
    metadata[kShorterSideKey] = std::to_string(t.resize() > 0 ? t.resize() : t.crop_size());
    if (t.interpolation() == proto::TransformationParameter::BICUBIC)
      metadata[kInterpolationKey] = "bicubic";
  } else if (listed.new_height() > 0) {
    metadata[kScaledSizeKey] = fmt::format("{}x{}", listed.new_height(), listed.new_width());
  } else if (t.crop_size() == 0) {
    metadata[kScaledSizeKey] = fmt::format("{}x{}", sizes[2], sizes[3]);
  } else if (trained.size() == 3 && trained[1] > 0 &&
             (t.trained().from_database() || t.has_mean_file() || t.pad() > 0)) {
    require(t.crop_size() <= std::min(trained[1], trained[2]),
            "its crop takes in some of its pad; take the pad out of the TEST phase");
    metadata[kScaledSizeKey] = fmt::format("{}x{}", trained[1], trained[2]);
  }
  if (metadata.contains(kScaledSizeKey) && !listed.antialias()) metadata[kAntialiasKey] = "false";
  return metadata;
}

}  // namespace cortado::framework::onnx
