// Reads an ONNX file, with its external data, as a graph of operators.
#pragma once

#include "framework/onnx/import/operators.hpp"

namespace cortado::framework::onnx {

// docs/reference/onnx.md states the limits.
OperatorGraph read_graph(const std::string& path);

}  // namespace cortado::framework::onnx
