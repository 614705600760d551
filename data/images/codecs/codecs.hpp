// Each format's library behind one function. A file of several images gives its first or main one.
// All throw if the file is damaged, cut short or too large.
#pragma once

#include <array>

#include "data/images/bitmap.hpp"

namespace cortado::data {

// If `channels` is 1, colour may be left undecoded. With a framing the result may have a view, and
// hold only that part of the image, at a smaller scale.
Bitmap decode_jpeg(std::string_view file, int channels, const Framing& framing);
// Reads the header alone, and leaves the bitmap without pixels.
Bitmap jpeg_header(std::string_view file);
// `as_mask` gives a palette's indices in place of its colours, and the values of 16 bits unscaled.
Bitmap decode_png(std::string_view file, bool as_mask = false);
// As jpeg_header(). A file that may have an orientation after its pixels is decoded whole.
Bitmap png_header(std::string_view file);
Bitmap decode_gif(std::string_view file);
Bitmap decode_bmp(std::string_view file);
// For decode_bmp(), which has set the sizes.
void decode_bmp_runs(std::string_view file, Bitmap& bitmap);
Bitmap decode_pnm(std::string_view file);
Bitmap decode_tiff(std::string_view file);
Bitmap decode_webp(std::string_view file);
Bitmap decode_heif(std::string_view file);
Bitmap decode_avif(std::string_view file);

// From one channel of indices into red, green and blue. `comment` is stored as text.
std::string encode_palette_png(const Bitmap& indices,
                               const std::vector<std::array<uint8_t, 3>>& palette,
                               std::string comment);
// From interleaved grey or RGB. stb would store grey as colour.
std::string encode_jpeg(std::string& pixels, int height, int width, int channels);

}  // namespace cortado::data
