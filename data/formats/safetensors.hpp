// The safetensors format: the length of a JSON header, the header, and the tensors' bytes.
//
// Readers also take a model that is in shards: by its index, by any one shard, or by their folder.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "data/array.hpp"

namespace cortado::data {

struct Safetensors {
  std::map<std::string, Array> tensors;
  std::map<std::string, std::string> metadata;
};

// For an output: whether the extension asks for this format.
bool has_safetensors_name(const std::string& path);
// For an input: by its name or its content. An index or a folder counts too.
bool is_safetensors(const std::string& path);
// The files that hold the model. Throws if one is missing.
std::vector<std::string> safetensors_files(const std::string& path);

// Reads F64, F32, F16 and BF16 tensors, and passes over integer and boolean buffers.
Safetensors read_safetensors(const std::string& path);
// Reads no tensor.
std::map<std::string, std::string> read_safetensors_metadata(const std::string& path);
// Writes F32, and "format": "pt" unless the metadata has a format. Throws if a name or the metadata
// is not UTF-8.
void write_safetensors(const Safetensors& file, const std::string& path);

// For a list in the metadata, which holds only strings. Both throw: the first if a name is not
// UTF-8, and the second if the text is no such list.
std::string to_json_list(const std::vector<std::string>& names);
std::vector<std::string> parse_json_list(const std::string& text);

}  // namespace cortado::data
