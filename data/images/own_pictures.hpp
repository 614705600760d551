// The pictures that Cortado draws carry a comment, which tells them from the user's photos.
#pragma once

#include <string>

#include "data/formats/dataset.hpp"

namespace cortado::data {

// `format` is "png", "jpg" or "jpeg".
std::string encode_own_picture(const Record& picture, const std::string& format);

// Whether this is an image file without that comment.
bool is_foreign_image(const std::string& path);

}  // namespace cortado::data
