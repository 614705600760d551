// The safetensors format: the length of a JSON header, the header, and the tensors' bytes.
#pragma once

#include <map>
#include <string>

#include "data/array.hpp"

namespace cortado::data {

struct Safetensors {
  std::map<std::string, Array> tensors;
  std::vector<std::string> class_names;  // a JSON list in the metadata
};

// By the extension.
bool is_safetensors(const std::string& path);
// Reads F64, F32, F16 and BF16 tensors, and passes over integer and boolean ones.
Safetensors read_safetensors(const std::string& path);
// Writes F32.
void write_safetensors(const Safetensors& file, const std::string& path);

}  // namespace cortado::data
