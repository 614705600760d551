// Tells an image's format from its first bytes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace cortado::data {

enum class ImageFormat { jpeg, png, gif, bmp, pnm, tiff, webp, avif, heif };

constexpr size_t kSignatureBytes = 64;

// Nothing if it is not a format that is decoded.
std::optional<ImageFormat> image_format(std::string_view file);

// For any other file: what it is, and the cure.
std::string unreadable_content(std::string_view file);

}  // namespace cortado::data
