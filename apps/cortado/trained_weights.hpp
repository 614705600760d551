// Weights for the commands that use a trained net as it is.
#pragma once

#include <string>

#include "framework/weights.hpp"

namespace cortado::app {

// Loads and logs the files of a list with commas. Throws if they lack a layer, unless the config
// gives its blobs. `config` is the net as it was read, with its own data layers.
framework::LoadReport load_trained_weights(framework::Net& net, const std::string& files,
                                           const proto::NetParameter& config);

}  // namespace cortado::app
