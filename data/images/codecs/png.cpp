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
  bool as_mask = false, header_only = false;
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
  if (reading.header_only) return;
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

struct Writing {
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  std::string file;

  ~Writing() { png_destroy_write_struct(&png, &info); }
};

void write_png(Writing& writing, const Bitmap& indices, const std::vector<png_color>& palette,
               const png_text& text) {
  png_structp png = writing.png;
  if (setjmp(png_jmpbuf(png)) != 0) fail("libpng cannot write the image");
  const auto append = [](png_structp to, png_bytep bytes, size_t count) {
    static_cast<std::string*>(png_get_io_ptr(to))->append(reinterpret_cast<char*>(bytes), count);
  };
  png_set_write_fn(png, &writing.file, append, [](png_structp) {});
  png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
  png_set_IHDR(png, writing.info, indices.width, indices.height, 8, PNG_COLOR_TYPE_PALETTE,
               PNG_INTERLACE_NONE, PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  png_set_PLTE(png, writing.info, palette.data(), static_cast<int>(palette.size()));
  png_set_text(png, writing.info, &text, 1);
  png_write_info(png, writing.info);
  for (int64_t row = 0; row < indices.height; ++row)
    png_write_row(png, &indices.pixels[row * indices.width]);
  png_write_end(png, nullptr);
}

Bitmap bitmap_of(Reading&& reading) {
  reading.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &reading, on_error,
                                       [](png_structp, const char*) {});
  reading.info = png_create_info_struct(reading.png);
  require(reading.info != nullptr, "libpng cannot start");
  read_png(reading);
  Bitmap& bitmap = reading.bitmap;
  if (!reading.deep.empty())
    reading.as_mask ? set_deep_values(bitmap, reading.deep) : set_deep_pixels(bitmap, reading.deep);
  png_uint_32 size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(reading.png, reading.info, &size, &exif) != 0) {
    bitmap.orientation = std::max(1, exif_orientation({reinterpret_cast<char*>(exif), size}));
  }
  return std::move(bitmap);
}

}  // namespace

Bitmap decode_png(std::string_view file, bool as_mask) {
  return bitmap_of({.rest = file, .as_mask = as_mask});
}

Bitmap png_header(std::string_view file) {
  return bitmap_of({.rest = file, .header_only = file.find("eXIf") == std::string_view::npos});
}

std::string encode_palette_png(const Bitmap& indices,
                               const std::vector<std::array<uint8_t, 3>>& palette,
                               std::string comment) {
  std::vector<png_color> colours(palette.size());
  std::ranges::transform(palette, colours.begin(),
                         [](const auto& rgb) { return png_color{rgb[0], rgb[1], rgb[2]}; });
  char key[] = "Comment";
  Writing writing;
  require(writing.info != nullptr, "libpng cannot start");
  write_png(writing, indices, colours,
            {.compression = PNG_TEXT_COMPRESSION_NONE, .key = key, .text = comment.data()});
  return std::move(writing.file);
}

}  // namespace cortado::data
