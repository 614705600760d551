// TIFF, through libtiff.
#include <tiffio.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <mutex>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"

namespace cortado::data {
namespace {

// The library has one handler for the whole process.
thread_local char last_error[1024];
thread_local bool lacks_field;

void on_error(const char* /*module*/, const char* format, va_list arguments) {
  std::vsnprintf(last_error, sizeof(last_error), format, arguments);
}

// A field that lies past the file's end, such as the palette, gets only a warning.
void on_warning(const char* /*module*/, const char* format, va_list /*arguments*/) {
  lacks_field |= std::string_view(format).starts_with("IO error");
}

void check(bool succeeded) {
  require(succeeded, "the TIFF is damaged or cut short: {}", +last_error);
}

struct Source {
  std::string_view bytes;
  toff_t at = 0;
};

Source& source_of(thandle_t handle) { return *static_cast<Source*>(handle); }

tmsize_t read_bytes(thandle_t handle, void* to, tmsize_t count) {
  auto& [bytes, at] = source_of(handle);
  const size_t copied = at < bytes.size() ? bytes.copy(static_cast<char*>(to), count, at) : 0;
  at += copied;
  return static_cast<tmsize_t>(copied);
}

toff_t seek(thandle_t handle, toff_t offset, int whence) {
  auto& [bytes, at] = source_of(handle);
  return at = offset + (whence == SEEK_SET ? 0 : whence == SEEK_CUR ? at : bytes.size());
}

std::unique_ptr<TIFF, void (*)(TIFF*)> open_tiff(Source& source) {
  static std::once_flag started;
  std::call_once(started, [] {
    TIFFSetErrorHandler(on_error);
    TIFFSetWarningHandler(on_warning);
  });
  last_error[0] = '\0';
  lacks_field = false;
  TIFF* tiff = TIFFClientOpen(
      "it", "r", &source, read_bytes, [](thandle_t, void*, tmsize_t) { return tmsize_t{0}; }, seek,
      [](thandle_t) { return 0; },
      [](thandle_t handle) { return toff_t{source_of(handle).bytes.size()}; },
      [](thandle_t handle, void** start, toff_t* size) {
        *start = const_cast<char*>(source_of(handle).bytes.data());
        *size = source_of(handle).bytes.size();
        return 1;
      },
      [](thandle_t, void*, toff_t) {});
  check(tiff != nullptr);
  return {tiff, TIFFClose};
}

template <class T>
int64_t field(TIFF* tiff, uint32_t tag) {
  T value = 0;
  TIFFGetFieldDefaulted(tiff, tag, &value);
  return value;
}

// The samples of the bitmap's channels, which come first among the file's.
template <class T>
std::vector<T> read_samples(TIFF* tiff, const Bitmap& bitmap) {
  const bool tiled = TIFFIsTiled(tiff) != 0;
  const bool planar = field<uint16_t>(tiff, TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE;
  const int64_t step = planar ? 1 : field<uint16_t>(tiff, TIFFTAG_SAMPLESPERPIXEL);
  const int64_t columns = tiled ? field<uint32_t>(tiff, TIFFTAG_TILEWIDTH) : bitmap.width;
  const int64_t rows = tiled ? field<uint32_t>(tiff, TIFFTAG_TILELENGTH)
                             : std::min(field<uint32_t>(tiff, TIFFTAG_ROWSPERSTRIP), bitmap.height);
  require_image_size(rows, columns);
  std::vector<T> samples(bitmap.height * bitmap.width * bitmap.channels);
  std::vector<T> block(rows * columns * step);
  const auto read_block = [&](int64_t top, int64_t left, int plane) {
    const int64_t height = std::min(rows, bitmap.height - top);
    const int64_t width = std::min(columns, bitmap.width - left);
    const tmsize_t bytes = (tiled ? rows : height) * columns * step * sizeof(T);
    check(bytes == (tiled ? TIFFReadEncodedTile(tiff, TIFFComputeTile(tiff, left, top, 0, plane),
                                                block.data(), bytes)
                          : TIFFReadEncodedStrip(tiff, TIFFComputeStrip(tiff, top, plane),
                                                 block.data(), bytes)));
    for (int64_t i = 0; i < height; ++i) {
      for (int64_t j = 0; j < width; ++j) {
        std::copy_n(&block[(i * columns + j) * step], planar ? 1 : bitmap.channels,
                    &samples[((top + i) * bitmap.width + left + j) * bitmap.channels + plane]);
      }
    }
  };
  for (int plane = 0; plane < (planar ? bitmap.channels : 1); ++plane) {
    for (int64_t top = 0; top < bitmap.height; top += rows) {
      for (int64_t left = 0; left < bitmap.width; left += columns) read_block(top, left, plane);
    }
  }
  return samples;
}

// Grey or RGB, which the library's own conversion gets wrong with alpha, in tiles or at depth.
void read_plain(TIFF* tiff, int colours, int64_t bits, Bitmap& bitmap) {
  const int64_t stored = field<uint16_t>(tiff, TIFFTAG_SAMPLESPERPIXEL);
  uint16_t extras = 0, *kinds = nullptr;
  TIFFGetFieldDefaulted(tiff, TIFFTAG_EXTRASAMPLES, &extras, &kinds);
  const bool alpha = stored > colours && extras > 0 && kinds[0] != EXTRASAMPLE_UNSPECIFIED;
  require(stored == colours || (stored == colours + 1 && (alpha || colours == 3)),
          "it is a TIFF of {} bands; save it as grey or RGB, or give all bands as HDF5 data",
          stored);
  bitmap.channels = colours + alpha;
  bitmap.premultiplied = alpha && kinds[0] == EXTRASAMPLE_ASSOCALPHA;
  if (bits == 8) {
    bitmap.pixels = read_samples<uint8_t>(tiff, bitmap);
  } else {
    set_deep_pixels(bitmap, read_samples<uint16_t>(tiff, bitmap));
  }
  if (field<uint16_t>(tiff, TIFFTAG_PHOTOMETRIC) != PHOTOMETRIC_MINISWHITE) return;
  for (size_t at = 0; at < bitmap.pixels.size(); at += bitmap.channels) bitmap.pixels[at] ^= 255;
}

// Palettes, few bits and other colour spaces, by way of the library's RGBA.
void read_converted(TIFF* tiff, bool grey, Bitmap& bitmap) {
  TIFFRGBAImage image;
  char reason[1024] = "";
  require(TIFFRGBAImageBegin(&image, tiff, /*stop on an error*/ 1, reason) != 0,
          "this kind of TIFF cannot be read ({}); save it as grey or RGB of 8 or 16 bits", +reason);
  const std::unique_ptr<TIFFRGBAImage, void (*)(TIFFRGBAImage*)> cleanup(&image, TIFFRGBAImageEnd);
  image.req_orientation = image.orientation;  // as stored, since the library cannot transpose
  std::vector<uint32_t> raster(bitmap.height * bitmap.width);
  check(TIFFRGBAImageGet(&image, raster.data(), bitmap.width, bitmap.height) != 0);
  bitmap.channels = grey ? 1 : 4;
  bitmap.premultiplied = true;
  bitmap.pixels.resize(raster.size() * bitmap.channels);
  for (size_t i = 0; i < raster.size(); ++i) {
    std::memcpy(&bitmap.pixels[i * bitmap.channels], &raster[i], bitmap.channels);
  }
}

}  // namespace

Bitmap decode_tiff(std::string_view file) {
  Source source{file};
  const auto owner = open_tiff(source);
  TIFF* tiff = owner.get();
  while ((field<uint32_t>(tiff, TIFFTAG_SUBFILETYPE) & FILETYPE_REDUCEDIMAGE) != 0) {
    require(TIFFReadDirectory(tiff) != 0,
            "it is a camera's raw image, or another TIFF that shows only a preview; convert it to "
            "PNG or JPEG");
  }
  require(!lacks_field, "the TIFF is cut short");
  Bitmap bitmap{.height = field<uint32_t>(tiff, TIFFTAG_IMAGELENGTH),
                .width = field<uint32_t>(tiff, TIFFTAG_IMAGEWIDTH),
                .orientation = static_cast<int>(field<uint16_t>(tiff, TIFFTAG_ORIENTATION))};
  require_image_size(bitmap.height, bitmap.width);
  const int64_t bits = field<uint16_t>(tiff, TIFFTAG_BITSPERSAMPLE);
  const int64_t type = field<uint16_t>(tiff, TIFFTAG_SAMPLEFORMAT);
  require((type == SAMPLEFORMAT_UINT || type == SAMPLEFORMAT_VOID) && bits > 0 && 16 % bits == 0,
          "it is a TIFF of {}-bit {}, which do not say what is black and what is white; save it "
          "with 8 or 16 unsigned bits, or give the values as HDF5 data",
          bits,
          type == SAMPLEFORMAT_IEEEFP ? "floats"
          : type == SAMPLEFORMAT_INT  ? "signed integers"
                                      : "integers");
  const int64_t space = field<uint16_t>(tiff, TIFFTAG_PHOTOMETRIC);
  const bool grey = space == PHOTOMETRIC_MINISWHITE || space == PHOTOMETRIC_MINISBLACK;
  if (bits >= 8 && (grey || space == PHOTOMETRIC_RGB)) {
    read_plain(tiff, grey ? 1 : 3, bits, bitmap);
  } else {
    read_converted(tiff, grey, bitmap);
  }
  return bitmap;
}

}  // namespace cortado::data
