// Pictures for people to look at. Each is a Record of BGR bytes, which encode_image() makes a file
// of.
#pragma once

#include <array>

#include "data/formats/dataset.hpp"

namespace cortado::data {

// Red, green and blue. Neighbouring labels get colours that are far apart.
std::array<uint8_t, 3> class_colour(int label);

// The image or grey image, scaled so that its longer side is `side`.
Record thumbnail(const Record& image, int64_t side);

// The image with a plane of labels laid over it, which is scaled to fit. Label 0 leaves it as it
// is, other classes tint it and have an outline, and ignored pixels are hatched.
Record overlaid(const Record& image, const Record& labels);

struct Captioned {
  Record picture;
  std::string caption;  // only ASCII shows, and only two lines of it
};

// The pictures in rows, each above its caption; and below them the colour of each of these classes.
Record contact_sheet(const std::vector<Captioned>& cells,
                     const std::vector<std::string>& legend = {});

}  // namespace cortado::data
