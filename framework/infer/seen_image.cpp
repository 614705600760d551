#include "framework/infer/seen_image.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "data/feed/image_feed.hpp"
#include "framework/checkpoint/blobs.hpp"

namespace cortado::framework {
namespace {

// Of a mean image, only each channel's mean is put back.
std::vector<float> channel_means(const proto::TransformationParameter& transform,
                                 const proto::TrainedImages& images, int64_t channels) {
  const auto& given = transform.mean_value();
  std::vector<float> means(given.begin(), given.end());
  means.resize(channels, given.empty() ? 0 : given[0]);
  if (!images.has_mean_image()) return means;
  const std::vector<float> values = to_array(images.mean_image()).values;
  const size_t area = values.size() / channels;
  for (size_t i = 0; i < values.size(); ++i) means[i / area] += values[i] / area;
  return means;
}

}  // namespace

data::Record seen_image(const NetCore& net, int layer, const Array& top, int64_t n) {
  const proto::TransformationParameter& t = net.config.layer(layer).transform_param();
  const LayerState& state = net.layers[layer];
  const bool rgb = static_cast<const data::ImageFeed&>(*state.feed).sampling().augmentation.rgb;
  const Dims& sizes = top.sizes;
  const int64_t area = sizes[2] * sizes[3];
  const int channels = sizes[1] == 3 ? 3 : 1;
  const std::vector<float> mean = channel_means(t, state.images, sizes[1]);
  std::string planes;
  for (int plane = 0; plane < channels; ++plane) {
    const int c = rgb ? channels - 1 - plane : plane;
    const float deviation = t.std_value().empty() ? 1 : t.std_value(c % t.std_value_size());
    for (const float value : std::span(top.values).subspan((n * sizes[1] + c) * area, area))
      planes += static_cast<char>(
          std::clamp(std::lround(value * deviation / t.scale() + mean[c]), 0L, 255L));
  }
  data::Record record{.sizes = {channels, sizes[2], sizes[3]}};
  record.own(std::move(planes));
  return record;
}

}  // namespace cortado::framework
