// An ONNX file as weights that carry their net.
#pragma once

#include "framework/checkpoint/weights_file.hpp"
#include "framework/config/overrides.hpp"

namespace cortado::framework::onnx {

bool has_onnx_name(const std::string& path);

// `overrides` may set the variables that docs/reference/onnx.md lists: the sizes that the file
// leaves open, how images are prepared, and the data to fine-tune on.
WeightsFile read_model(const std::string& path, Overrides& overrides);
// For one of a model's layers of images. Other exporters do not tell how images are prepared.
void warn_if_guessed(const proto::LayerParameter& images);
// The layers of both phases, without their values.
proto::NetParameter read_layers(const std::string& path, Overrides& overrides);

}  // namespace cortado::framework::onnx
