// Putting files of weights into nets, for what they are to do next.
#pragma once

#include "framework/checkpoint/weights_file.hpp"

namespace cortado::framework {

enum class WeightsUse {
  as_trained,   // the files' classes hold
  fine_tuning,  // the first net's classes hold
};

// See load_weights(). `remedy` is the advice for a layer that does not fit.
LoadReport load_files(const std::vector<Net*>& nets, const std::vector<WeightsFile>& files,
                      WeightsUse use, const std::string& remedy);

}  // namespace cortado::framework
