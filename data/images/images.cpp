#include "data/images/images.hpp"

#include <stb_image_write.h>

#include <algorithm>
#include <cmath>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"
#include "data/images/plain_jpeg.hpp"
#include "data/images/resample.hpp"
#include "data/images/signatures.hpp"

namespace cortado::data {
namespace {

Bitmap decode_any(std::string_view file, int channels, const Framing& framing) {
  const std::optional<ImageFormat> format = image_format(file);
  if (!format) fail("it is {}", unreadable_content(file));
  switch (*format) {
    case ImageFormat::jpeg: return decode_jpeg(file, channels, framing);
    case ImageFormat::png: return decode_png(file);
    case ImageFormat::gif: return decode_gif(file);
    case ImageFormat::bmp: return decode_bmp(file);
    case ImageFormat::pnm: return decode_pnm(file);
    case ImageFormat::tiff: return decode_tiff(file);
    case ImageFormat::webp: return decode_webp(file);
    case ImageFormat::avif: return decode_avif(file);
    case ImageFormat::heif: break;
  }
  return decode_heif(file);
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
  require_image_size(height, width);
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

Record whole_mask(std::string_view file) {
  const std::optional<ImageFormat> format = image_format(file);
  require(format != ImageFormat::jpeg,
          "it is a JPEG, which blurs the values of a mask; save the masks as PNG");
  Bitmap bitmap =
      format == ImageFormat::png ? decode_png(file, /*as_mask=*/true) : decode_any(file, 0, {});
  const int64_t area = bitmap.height * bitmap.width;
  for (int64_t i = 0; i < area && bitmap.channels > 1; ++i) {
    const uint8_t* pixel = &bitmap.pixels[i * bitmap.channels];
    if (bitmap.colours() == 3 && (pixel[0] != pixel[1] || pixel[0] != pixel[2]))
      fail("it has colours but no palette; save the masks as grey PNGs, or as PNGs with a palette");
    bitmap.pixels[i] = pixel[0];
  }
  bitmap.channels = 1;
  if (bitmap.orientation != 1) return to_planes(bitmap, 1);
  Record record{.sizes = {1, bitmap.height, bitmap.width}};
  record.own({reinterpret_cast<const char*>(bitmap.pixels.data()), static_cast<size_t>(area)});
  return record;
}

// The file itself, if its view leaves the decoding to a device, and it suits one.
std::optional<Record> left_encoded(std::string_view file, int channels, const Framing& framing) {
  constexpr size_t kMostBytes = 1 << 20;  // a batch waits for its largest file
  const std::optional<PlainJpeg> jpeg = plain_jpeg(file);
  if (!jpeg || file.size() > kMostBytes ||
      file.substr(jpeg->header.scan_start).rfind("\xff\xd9") == std::string_view::npos)
    return std::nullopt;
  Unscaled image{.form = Unscaled::jpeg,
                 .sizes = {jpeg->header.channels, jpeg->header.height, jpeg->header.width},
                 .header = std::make_shared<JpegHeader>(jpeg->header),
                 .orientation = jpeg->orientation};
  const int64_t height = image.sizes[1], width = image.sizes[2];
  image.view = image.orientation >= 5 ? framing(width, height) : framing(height, width);
  if (image.view.leave != Leave::decoding_too || !suits_a_device(image.sizes, image.view))
    return std::nullopt;
  Record record{
      .sizes = {channels != 0 ? channels : image.sizes[0], image.view.rows, image.view.columns},
      .unscaled = image};
  record.own(std::string(file));
  return record;
}

// The size that the decoding asks for is a view of the whole, which is framed only afterwards.
Record with_antialiasing(std::string_view file, const Decoding& decoding, const Framing& framing) {
  require_image_size(decoding.height, decoding.width);
  Record whole = decode_image(file, {decoding.channels}, [&](int64_t height, int64_t width) {
    return whole_view(height, width, decoding.height, decoding.width);
  });
  return framing ? resample(whole, framing(decoding.height, decoding.width)) : whole;
}

}  // namespace

Record decode_image(std::string_view file, const Decoding& decoding, const Framing& framing) {
  const bool resize = decoding.height > 0 && decoding.width > 0;
  if (resize && decoding.antialias) return with_antialiasing(file, decoding, framing);
  if (framing && !resize && image_format(file) == ImageFormat::jpeg) {
    if (std::optional<Record> left = left_encoded(file, decoding.channels, framing)) return *left;
  }
  Bitmap bitmap = decode_any(file, decoding.channels, resize ? Framing() : framing);
  remove_alpha(bitmap);
  const int channels = decoding.channels != 0 ? decoding.channels : bitmap.channels;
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
  View view = bitmap.view ? *bitmap.view : framing(record.sizes[1], record.sizes[2]);
  view.leave = Leave::nothing;  // beside the decoding it is little work, and it saves memory
  return resample(record, view);
}

Dims image_size(std::string_view file) {
  const std::optional<ImageFormat> format = image_format(file);
  const Bitmap bitmap = format == ImageFormat::jpeg  ? jpeg_header(file)
                        : format == ImageFormat::png ? png_header(file)
                                                     : decode_any(file, 0, {});
  return bitmap.orientation >= 5 ? Dims{bitmap.width, bitmap.height}
                                 : Dims{bitmap.height, bitmap.width};
}

Record decode_mask(std::string_view file, const Decoding& decoding, const Framing& framing) {
  Record mask = whole_mask(file);
  if (decoding.height > 0 && decoding.width > 0)
    mask = resample_nearest(
        mask, whole_view(mask.sizes[1], mask.sizes[2], decoding.height, decoding.width));
  return framing ? resample_nearest(mask, framing(mask.sizes[1], mask.sizes[2])) : mask;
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
