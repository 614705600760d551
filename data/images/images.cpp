#include "data/images/images.hpp"

#include <cstdio>  // jpeglib.h needs FILE declared first
//
#include <jerror.h>
#include <jpeglib.h>
#include <stb_image.h>
#include <stb_image_write.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cmath>
#include <csetjmp>
#include <optional>

#include "data/require.hpp"
#include "data/images/resample.hpp"

namespace cortado::data {
namespace {

// Interleaved grey, RGB or (inverted, as JPEG stores it) CMYK.
struct Bitmap {
  int64_t height = 0;
  int64_t width = 0;
  int channels = 0;
  int orientation = 1;  // EXIF's
  std::vector<uint8_t> pixels;
  std::optional<View> view;  // if a framing was applied while decoding: in these pixels, upright
};

void require_size(int64_t height, int64_t width) {
  require(height > 0 && width > 0 && height <= kMaxImagePixels / width,
          "an image of {}x{} pixels is empty or above the limit of {} million", width, height,
          kMaxImagePixels / 1000000);
}

// The orientation tag of a JPEG's APP1 segment, or 0.
int exif_orientation(std::string_view segment) {
  if (!segment.starts_with(std::string_view("Exif\0\0", 6))) return 0;
  const std::string_view tiff = segment.substr(6);
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i) {
      value = value << 8 | static_cast<uint8_t>(tiff[at + (tiff[0] == 'I' ? bytes - 1 - i : i)]);
    }
    return value;
  };
  constexpr size_t kOrientationTag = 0x112, kEntryBytes = 12;
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) == kOrientationTag) return static_cast<int>(number(entry + 8, 2));
  }
  return 0;
}

struct JpegErrors : jpeg_error_mgr {
  std::jmp_buf escape;
  char text[JMSG_LENGTH_MAX];
};

[[noreturn]] void on_jpeg_error(j_common_ptr jpeg) {
  auto* errors = static_cast<JpegErrors*>(jpeg->err);
  errors->format_message(jpeg, errors->text);
  std::longjmp(errors->escape, 1);
}

// libjpeg only warns of missing data, and paints it grey.
void on_jpeg_message(j_common_ptr jpeg, int /*level*/) {
  const int code = jpeg->err->msg_code;
  if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER) on_jpeg_error(jpeg);
}

// Chooses the view, and the smallest scale that needs no enlarging afterwards.
View scale_for_view(jpeg_decompress_struct& jpeg, bool transposed, const Framing& framing) {
  View view = transposed ? framing(jpeg.image_width, jpeg.image_height)
                         : framing(jpeg.image_height, jpeg.image_width);
  jpeg.scale_num = jpeg.scale_denom = 1;
  while (jpeg.scale_denom < 8 && view.height >= 2.0 * view.rows &&
         view.width >= 2.0 * view.columns) {
    jpeg.scale_denom *= 2;
    for (double* length : {&view.top, &view.left, &view.height, &view.width}) *length /= 2;
  }
  return view;
}

// Narrows decoding to the view and the margin that the filters read, and moves the view to match.
// Returns the number of rows to read.
int64_t crop_to_view(jpeg_decompress_struct& jpeg, View& view) {
  const auto span = [](double start, double length, int64_t outputs, double size) {
    const double margin = length / outputs + 3;
    const auto first = static_cast<JDIMENSION>(std::max(0.0, start - margin));
    const auto end = static_cast<JDIMENSION>(std::min(size, std::ceil(start + length + margin)));
    return std::pair(first, end - first);
  };
  auto [left, columns] = span(view.left, view.width, view.columns, jpeg.output_width);
  const auto [top, rows] = span(view.top, view.height, view.rows, jpeg.output_height);
  jpeg_crop_scanline(&jpeg, &left, &columns);  // moves `left` back to a block's edge
  jpeg_skip_scanlines(&jpeg, top);
  view.left -= left;
  view.top -= top;
  return rows;
}

void decode_jpeg(std::string_view file, int channels, const Framing& framing, Bitmap& bitmap) {
  JpegErrors errors;
  jpeg_decompress_struct jpeg{};
  jpeg.err = jpeg_std_error(&errors);
  errors.error_exit = on_jpeg_error;
  errors.emit_message = on_jpeg_message;
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> cleanup(
      &jpeg, jpeg_destroy_decompress);
  if (setjmp(errors.escape) != 0) fail("the JPEG is damaged: {}", +errors.text);

  jpeg_create_decompress(&jpeg);
  jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t*>(file.data()), file.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&jpeg, TRUE);
  require_size(jpeg.image_height, jpeg.image_width);
  for (auto* marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const int tag = exif_orientation({reinterpret_cast<char*>(marker->data), marker->data_length});
    if (tag >= 1 && tag <= 8) bitmap.orientation = tag;
  }
  if (channels == 1 && jpeg.jpeg_color_space == JCS_YCbCr) jpeg.out_color_space = JCS_GRAYSCALE;
  if (framing) bitmap.view = scale_for_view(jpeg, bitmap.orientation >= 5, framing);
  jpeg_start_decompress(&jpeg);
  // A file that lacks its end marker may be cut short, which only reading all of it can tell.
  const bool crops = bitmap.view && bitmap.orientation == 1 && file.ends_with("\xff\xd9");
  bitmap.height = crops ? crop_to_view(jpeg, *bitmap.view) : jpeg.output_height;
  bitmap.width = jpeg.output_width;
  bitmap.channels = jpeg.output_components;
  require(bitmap.channels != 2 && bitmap.channels <= 4, "the JPEG has {} channels",
          bitmap.channels);
  // Row by row, so that a damaged file fails before all that it promises has been touched.
  const int64_t row_bytes = bitmap.width * bitmap.channels;
  bitmap.pixels.reserve(bitmap.height * row_bytes);
  for (int64_t i = 0; i < bitmap.height; ++i) {
    bitmap.pixels.resize((i + 1) * row_bytes);
    JSAMPROW row = &bitmap.pixels[i * row_bytes];
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
}

// From interleaved grey or RGB. stb would store grey as colour.
std::string encode_jpeg(std::string& pixels, int height, int width, int channels) {
  // libjpeg's own growing buffer could not be freed after an error.
  std::string file(2048 + size_t{6} * (height + 8) * (width + 8), '\0');
  auto* bytes = reinterpret_cast<unsigned char*>(file.data());
  unsigned long size = file.size();
  JpegErrors errors;
  jpeg_compress_struct jpeg{};
  jpeg.err = jpeg_std_error(&errors);
  errors.error_exit = on_jpeg_error;
  const std::unique_ptr<jpeg_compress_struct, void (*)(j_compress_ptr)> cleanup(
      &jpeg, jpeg_destroy_compress);
  if (setjmp(errors.escape) != 0) fail("cannot encode a JPEG: {}", +errors.text);

  jpeg_create_compress(&jpeg);
  jpeg_mem_dest(&jpeg, &bytes, &size);
  jpeg.image_height = height;
  jpeg.image_width = width;
  jpeg.input_components = channels;
  jpeg.in_color_space = channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
  jpeg_set_defaults(&jpeg);
  jpeg_set_quality(&jpeg, 95, TRUE);
  jpeg.comp_info[0].h_samp_factor = jpeg.comp_info[0].v_samp_factor = 1;  // full-size colour
  jpeg_start_compress(&jpeg, TRUE);
  for (int64_t i = 0; i < height; ++i) {
    auto* row = reinterpret_cast<JSAMPROW>(&pixels[i * width * channels]);
    jpeg_write_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_compress(&jpeg);
  return {bytes, bytes + size};
}

// stb trusts the lengths in the next three formats: it allocates them, and may make up the pixels
// that a file lacks. These return the bytes that a file promises.

int64_t promised_by_pnm(std::string_view file) {
  size_t at = 2;
  const auto number = [&] {
    while ((at = file.find_first_not_of(" \t\n\v\f\r", at)) < file.size() && file[at] == '#') {
      at = file.find_first_of("\n\r", at);
    }
    require(at < file.size(), "the image is cut short");
    int value = -1;
    const char* end = std::from_chars(&file[at], file.data() + file.size(), value).ptr;
    require(file[at] != '-' && value >= 0, "the image's header is damaged");
    at = end - file.data();
    return value;
  };
  const int64_t width = number(), height = number();
  require_size(height, width);
  // Some versions of stb keep the low byte of each sample.
  require(number() < 256, "it is a PNM of 16 bits; convert it to PNG");
  return static_cast<int64_t>(at) + 1 + height * width * (file[1] == '6' ? 3 : 1);
}

int64_t promised_by_bmp(std::string_view file) {
  const auto number = [&](size_t at, size_t bytes) {
    require(at + bytes <= file.size(), "the image is cut short");
    uint32_t value = 0;
    while (bytes-- > 0) value = value << 8 | static_cast<uint8_t>(file[at + bytes]);
    return int64_t{static_cast<int32_t>(value)};
  };
  const size_t field = number(14, 4) == 12 ? 2 : 4;  // OS/2's header has shorter sizes
  const int64_t width = number(18, field), height = std::abs(number(18 + field, field));
  const int64_t start = number(10, 4), bits = number(20 + 2 * field, 2);
  require_size(height, width);
  require(start > 0 && bits > 0, "the image's header is damaged");
  // The last row may lack its padding.
  return start + (height - 1) * ((width * bits + 31) / 32 * 4) + (width * bits + 7) / 8;
}

int64_t promised_by_png(std::string_view file) {
  constexpr size_t kSignature = 8, kHead = 8, kChecksum = 4;
  size_t at = kSignature;
  while (at + kHead <= file.size() && file.substr(at + 4, 4) != "IEND") {
    size_t length = 0;
    for (const char byte : file.substr(at, 4)) length = length << 8 | static_cast<uint8_t>(byte);
    at += kHead + length + kChecksum;
  }
  return static_cast<int64_t>(at + kHead);
}

int64_t promised_bytes(std::string_view file) {
  if (file.starts_with("P5") || file.starts_with("P6")) return promised_by_pnm(file);
  if (file.starts_with("BM")) return promised_by_bmp(file);
  return file.starts_with("\x89PNG") ? promised_by_png(file) : 0;
}

void decode_other(std::string_view file, Bitmap& bitmap) {
  require(std::ssize(file) >= promised_bytes(file), "the image is cut short");
  const auto* bytes = reinterpret_cast<const uint8_t*>(file.data());
  const int size = static_cast<int>(std::min<size_t>(file.size(), INT_MAX));
  int width = 0, height = 0, stored = 0;
  require(stbi_info_from_memory(bytes, size, &width, &height, &stored) != 0,
          "it is not a JPEG, PNG, BMP, GIF or PNM image");
  require_size(std::abs(int64_t{height}), width);  // a top-down BMP has a negative height
  // stb fills a GIF's whole canvas before it reads a pixel. LZW never packs this many in a byte.
  constexpr int64_t kMostPixelsPerByte = 4096;
  require(!file.starts_with("GIF") || int64_t{height} * width <= kMostPixelsPerByte * size,
          "the image is cut short");
  bitmap.channels = stored <= 2 ? 1 : 3;
  const std::unique_ptr<uint8_t, void (*)(void*)> pixels(
      stbi_load_from_memory(bytes, size, &width, &height, &stored, bitmap.channels),
      stbi_image_free);
  if (!pixels) fail("the image is damaged: {}", stbi_failure_reason());
  bitmap.height = height;
  bitmap.width = width;
  const int64_t count = bitmap.height * bitmap.width * bitmap.channels;
  bitmap.pixels.assign(pixels.get(), pixels.get() + count);
}

// Turns the bitmap upright and into planes of grey, or of blue, green and red.
Record to_planes(const Bitmap& bitmap, int channels) {
  const int turn = bitmap.orientation;
  const bool transposed = turn >= 5;
  const bool flip_columns = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  const bool flip_rows = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  const int64_t height = transposed ? bitmap.width : bitmap.height;
  const int64_t width = transposed ? bitmap.height : bitmap.width;
  std::string planes(channels * height * width, '\0');
  for (int64_t i = 0; i < height; ++i) {
    for (int64_t j = 0; j < width; ++j) {
      int64_t row = transposed ? j : i, column = transposed ? i : j;
      if (flip_rows) row = bitmap.height - 1 - row;
      if (flip_columns) column = bitmap.width - 1 - column;
      const uint8_t* pixel = &bitmap.pixels[(row * bitmap.width + column) * bitmap.channels];
      int rgb[3];
      for (int c = 0; c < 3; ++c) {
        rgb[c] = pixel[bitmap.channels == 1 ? 0 : c];
        if (bitmap.channels == 4) rgb[c] = (rgb[c] * pixel[3] + 127) / 255;
      }
      char* to = &planes[i * width + j];
      if (channels == 1) {
        // BT.601's weights, rounded as libpng rounds them.
        *to = static_cast<char>((9797 * rgb[0] + 19234 * rgb[1] + 3737 * rgb[2]) >> 15);
      } else {
        for (int c = 0; c < 3; ++c) to[c * height * width] = static_cast<char>(rgb[2 - c]);
      }
    }
  }
  Record record{.sizes = {channels, height, width}};
  record.own(std::move(planes));
  return record;
}

// The two source positions of an output position, and their weights in 2048ths.
struct Tap {
  int64_t first, second;
  int first_weight, second_weight;
};

std::vector<Tap> bilinear_taps(int64_t from, int64_t to) {
  std::vector<Tap> taps;
  for (int64_t i = 0; i < to; ++i) {
    const auto centre = static_cast<float>((i + 0.5) * from / to - 0.5);
    const auto first = static_cast<int64_t>(std::floor(centre));
    const int weight = static_cast<int>(std::lrint((centre - first) * 2048));
    taps.push_back(
        {std::max<int64_t>(first, 0), std::min(first + 1, from - 1), 2048 - weight, weight});
  }
  return taps;
}

Record resized(const Record& image, int64_t height, int64_t width) {
  require_size(height, width);
  const std::vector<Tap> rows = bilinear_taps(image.sizes[1], height);
  const std::vector<Tap> columns = bilinear_taps(image.sizes[2], width);
  std::string planes;
  planes.reserve(image.sizes[0] * height * width);
  for (int64_t c = 0; c < image.sizes[0]; ++c) {
    for (const Tap& row : rows) {
      for (const Tap& column : columns) {
        const auto blend = [&](int64_t h, int weight) {
          const auto* line = reinterpret_cast<const uint8_t*>(image.pixels.data()) +
                             (c * image.sizes[1] + h) * image.sizes[2];
          const int sum =
              line[column.first] * column.first_weight + line[column.second] * column.second_weight;
          return (weight * (sum >> 4)) >> 16;
        };
        const int sum = blend(row.first, row.first_weight) + blend(row.second, row.second_weight);
        planes += static_cast<char>((sum + 2) >> 2);
      }
    }
  }
  Record record{.sizes = {image.sizes[0], height, width}};
  record.own(std::move(planes));
  return record;
}

}  // namespace

Record decode_image(std::string_view file, const Decoding& decoding, const Framing& framing) {
  const bool resize = decoding.height > 0 && decoding.width > 0;
  Bitmap bitmap;
  if (file.starts_with("\xff\xd8")) {
    decode_jpeg(file, decoding.channels, resize ? Framing() : framing, bitmap);
  } else {
    decode_other(file, bitmap);
  }
  const int channels = decoding.channels != 0 ? decoding.channels : std::min(bitmap.channels, 3);
  if (bitmap.view && bitmap.orientation == 1 && bitmap.channels == channels) {
    Record record{.sizes = {channels, bitmap.view->rows, bitmap.view->columns}};
    std::string planes(product(record.sizes), '\0');
    resample(bitmap.pixels.data(), bitmap.height, bitmap.width, channels, *bitmap.view,
             reinterpret_cast<uint8_t*>(planes.data()));
    record.own(std::move(planes));
    return record;
  }
  Record record = to_planes(bitmap, channels);
  if (resize) record = resized(record, decoding.height, decoding.width);
  if (!framing) return record;
  return resample(record, bitmap.view ? *bitmap.view : framing(record.sizes[1], record.sizes[2]));
}

std::string encode_image(const Record& record, const std::string& format) {
  const int channels = static_cast<int>(record.sizes[0]);
  const int height = static_cast<int>(record.sizes[1]), width = static_cast<int>(record.sizes[2]);
  const size_t area = size_t{1} * height * width;
  std::string pixels(record.pixels.size(), '\0');
  for (size_t i = 0; i < pixels.size(); ++i) {
    pixels[i] = record.pixels[(channels - 1 - i % channels) * area + i / channels];
  }
  std::string file;
  const auto append = [](void* to, void* bytes, int size) {
    static_cast<std::string*>(to)->append(static_cast<const char*>(bytes), size);
  };
  if (format == "png") {
    stbi_write_png_to_func(append, &file, width, height, channels, pixels.data(), 0);
  } else if (format == "jpg" || format == "jpeg") {
    file = encode_jpeg(pixels, height, width, channels);
  } else if (format == "bmp") {
    stbi_write_bmp_to_func(append, &file, width, height, channels, pixels.data());
  }
  require(!file.empty(), "cannot encode an image as \"{}\"; use png, jpg or bmp", format);
  return file;
}

}  // namespace cortado::data
