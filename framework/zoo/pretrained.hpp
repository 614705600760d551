// Published weights for the shipped models that have a pretrained.prototxt.
#pragma once

#include <string>
#include <vector>

#include "framework/checkpoint/weights_file.hpp"
#include "framework/zoo/hub.hpp"

namespace cortado::framework {

struct Pretrained {
  std::string name;  // of the shipped model
  std::string licence;
  HubFile weights;  // a state dict, as safetensors
  HubFile classes;  // JSON, with the names of the classes in "id2label"
};

const std::vector<Pretrained>& pretrained_models();

// The model that this stands for where a net is named, or null.
const Pretrained* pretrained_net(const std::string& name);
// The same where weights are named. There, a folder of safetensors comes before the name too.
const Pretrained* pretrained_weights(const std::string& name);

// Fetches what the cache lacks.
WeightsFile read_pretrained(const Pretrained& model);

}  // namespace cortado::framework
