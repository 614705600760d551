// The part of a TEST net that gives its answers.
#pragma once

#include <map>

#include "framework/config/wiring.hpp"
#include "framework/net.hpp"

namespace cortado::framework::onnx {

struct Deployed {
  proto::NetParameter config;                   // its layers of data are Input layers
  std::map<int, proto::LayerParameter> images;  // by layer: how its first top is prepared
  Wiring wiring;
  std::vector<Write> outputs;
};

Deployed deployed_part(Net& net);

}  // namespace cortado::framework::onnx
