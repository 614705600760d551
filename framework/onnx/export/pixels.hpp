// How a layer of images prepares them: as nodes, and as metadata for what is left to the caller.
#pragma once

#include "framework/onnx/export/writer.hpp"

namespace cortado::framework::onnx {

// `layer` has its `transform_param.trained`, and `sizes` are its top's. `pixels` are RGB or grey,
// from 0 to 255, and already scaled and cropped.
std::string prepare_pixels(GraphWriter& g, const proto::LayerParameter& layer, const Dims& sizes,
                           const std::string& pixels);
std::map<std::string, std::string> image_metadata(const proto::LayerParameter& layer,
                                                  const Dims& sizes);

}  // namespace cortado::framework::onnx
