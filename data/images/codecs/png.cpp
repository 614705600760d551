// PNG, through libpng.
#include <png.h>

#include <algorithm>
#include <csetjmp>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"

namespace cortado::data {
namespace {

// All that must outlive the library's jump on an error.
struct Reading {
  std::string_view rest;
  bool as_mask = false;
  png_structp png = nullptr;
  png_infop info = nullptr;
  std::string error;
  Bitmap bitmap;
  std::vector<uint16_t> deep;

  ~Reading() { png_destroy_read_struct(&png, &info, nullptr); }
};

[[noreturn]] void on_error(png_structp png, const char* message) {
  static_cast<Reading*>(png_get_error_ptr(png))->error = message;
  png_longjmp(png, 1);
}

void read_bytes(png_structp png, png_bytep to, size_t count) {
  std::string_view& rest = static_cast<Reading*>(png_get_io_ptr(png))->rest;
  if (count > rest.size()) png_error(png, "it is cut short");
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(to), count));
}

void read_png(Reading& reading) {
  png_structp png = reading.png;
  png_infop info = reading.info;
  Bitmap& bitmap = reading.bitmap;
  if (setjmp(png_jmpbuf(png)) != 0) fail("the PNG is damaged: {}", reading.error);

  png_set_read_fn(png, &reading, read_bytes);
  png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
  png_read_info(png, info);
  bitmap.height = png_get_image_height(png, info);
  bitmap.width = png_get_image_width(png, info);
  require_image_size(bitmap.height, bitmap.width);
  constexpr size_t kBestDeflateRatio = 1032;
  require(bitmap.height * png_get_rowbytes(png, info) <= kBestDeflateRatio * reading.rest.size(),
          "the PNG is damaged: it is cut short");
  if (reading.as_mask && png_get_color_type(png, info) == PNG_COLOR_TYPE_PALETTE) {
    png_set_packing(png);
  } else {
    png_set_expand(png);  // palettes, depths below 8, and a transparent colour
  }
  png_set_swap(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  bitmap.channels = png_get_channels(png, info);

  const bool deep = png_get_bit_depth(png, info) == 16;
  const int64_t count = bitmap.height * bitmap.width * bitmap.channels;
  deep ? reading.deep.resize(count) : bitmap.pixels.resize(count);
  uint8_t* rows = deep ? reinterpret_cast<uint8_t*>(reading.deep.data()) : bitmap.pixels.data();
  for (int64_t i = 0; i < passes * bitmap.height; ++i) {
    png_read_row(png, rows + i % bitmap.height * png_get_rowbytes(png, info), nullptr);
  }
  // EXIF data may follow the pixels, which are whole even if the file ends before its last chunk.
  if (reading.rest.find("eXIf") != std::string_view::npos) png_read_end(png, info);
}

void set_deep_values(Bitmap& bitmap, const std::vector<uint16_t>& values) {
  for (const uint16_t value : values) {
    require(value <= UINT8_MAX || value == UINT16_MAX,
            "it holds the value {}, but those of a mask end at 255", value);
    bitmap.pixels.push_back(static_cast<uint8_t>(value));
  }
}

}  // namespace

Bitmap decode_png(std::string_view file, bool as_mask) {
  Reading reading{.rest = file, .as_mask = as_mask};
  reading.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &reading, on_error,
                                       [](png_structp, const char*) {});
  reading.info = png_create_info_struct(reading.png);
  require(reading.info != nullptr, "libpng cannot start");
  read_png(reading);
  Bitmap& bitmap = reading.bitmap;
  if (!reading.deep.empty())
    as_mask ? set_deep_values(bitmap, reading.deep) : set_deep_pixels(bitmap, reading.deep);
  png_uint_32 size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(reading.png, reading.info, &size, &exif) != 0) {
    bitmap.orientation = std::max(1, exif_orientation({reinterpret_cast<char*>(exif), size}));
  }
  return std::move(bitmap);
}

}  // namespace cortado::data
