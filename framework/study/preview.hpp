// A picture of a batch as the net sees it.
#pragma once

#include "data/formats/dataset.hpp"
#include "framework/study/settings.hpp"

namespace cortado::framework {

struct Preview {
  struct Sample {
    std::string record;  // its file, or its place in a database
    std::string labels;  // in words
  };

  data::Record picture;  // for data::encode_own_picture()
  std::vector<Sample> samples;
};

// Runs the net's first Data or ImageData layer alone, and draws the start of its first batch with
// the mean and the scale undone. Masks are laid over their images.
Preview preview_batch(const PreviewSettings& settings);

}  // namespace cortado::framework
