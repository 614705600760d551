// What a builder can say about each type of layer, found from the layers' messages.
#pragma once

#include <string>
#include <vector>

#include "framework/config/text.hpp"
#include "framework/proto/layer.pb.h"

namespace cortado::framework {

// A field that a builder takes by its bare name.
struct LayerField {
  const google::protobuf::FieldDescriptor* field = nullptr;
  std::string message;  // such as "convolution_param"; empty for one of LayerParameter's own
};

struct LayerSchema {
  std::string word;  // such as "batch_norm" for BatchNorm
  std::vector<LayerField> fields;
  // The names that its tops get by default. Empty for one that is named after the layer.
  std::vector<std::string> tops;
  int top_count = 1;
};

// Throws if there is no such type.
LayerSchema schema_of(const std::string& type);

// A layer from settings by their bare names. Throws with a suggestion for one that it lacks.
proto::LayerParameter layer_from(const std::string& type, const std::vector<Entry>& settings);

}  // namespace cortado::framework
