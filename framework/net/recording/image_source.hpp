// Opens what a Data or ImageData layer reads. Outside training, image files are brought to the
// channels and size that the net was trained on, by one rule for tests and for predictions.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/net/recording/data_layer.hpp"

namespace cortado::data {
struct Sampling;
}  // namespace cortado::data

namespace cortado::framework {

bool reads_images(const proto::LayerParameter& layer);
// The folder, list or file that a layer of images or sound reads. Empty for other layers.
std::string source_of(const proto::LayerParameter& layer);

// Also chooses the order and colours in `sampling`, and notes in the layer's state what its images
// are like.
std::unique_ptr<data::Dataset> open_image_source(DataLayer& layer, data::Sampling& sampling);

// What the layer's config and its own source tell of its images. Nothing if they leave open
// whether it was made at one size.
std::optional<proto::TrainedImages> inspect_images(const proto::LayerParameter& layer);

// The indices of the records that can be read. It warns of the others, and throws if none can.
std::vector<int64_t> readable_records(const data::Dataset& images);

}  // namespace cortado::framework
