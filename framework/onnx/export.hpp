// A trained net as an ONNX file.
#pragma once

#include <string>

#include "framework/net.hpp"

namespace cortado::framework::onnx {

// Writes the TEST phase from its pixels to its answers, as docs/reference/onnx.md describes. Throws
// one error for all layers that cannot be written.
void write_model(Net& net, const std::string& path);

}  // namespace cortado::framework::onnx
