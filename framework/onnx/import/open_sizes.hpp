// The sizes that an ONNX file leaves open are variables.
#pragma once

#include "framework/config/overrides.hpp"
#include "framework/onnx/import/translate.hpp"

namespace cortado::framework::onnx {

// Throws, naming `what`, unless the text is a whole number above 0.
int64_t parse_size(const std::string& text, const std::string& what);
// Declares the variable. It must be given if `otherwise` is 0.
int64_t size_variable(Overrides& overrides, const std::string& name, int64_t otherwise);

// Shape arithmetic is folded for one size. If another size would fold to other layers, the net
// refuses that size, so as not to give wrong answers.
Translation translate_with_open_sizes(const OperatorGraph& graph, const std::string& path,
                                      Overrides& overrides);

}  // namespace cortado::framework::onnx
