// BMP, through stb_image, or GraphicsMagick if it is run-length encoded. The format has eight kinds
// of header, and each library misreads some. So both get the pixels under a new one.
#include <stb_image.h>

#include <algorithm>
#include <array>
#include <bit>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"

namespace cortado::data {
namespace {

enum Coding { kPlain, kRuns8, kRuns4, kMasks, kJpeg, kPng, kMasksWithAlpha };
constexpr int64_t kFileHeader = 14, kVersion3 = 40, kVersion4 = 108;

struct Bmp {
  int64_t width = 0, height = 0;  // the height is negative if the top row comes first
  int64_t bits = 0, coding = kPlain;
  std::array<uint32_t, 4> masks = {};  // red, green, blue and alpha
  std::string palette;                 // four bytes a colour
  std::string_view pixels;
};

Bmp parse_header(std::string_view file) {
  const auto number = [&](size_t at, size_t bytes) {
    require(at + bytes <= file.size(), "the BMP is cut short");
    uint32_t value = 0;
    while (bytes-- > 0) value = value << 8 | static_cast<uint8_t>(file[at + bytes]);
    return int64_t{static_cast<int32_t>(value)};
  };
  const int64_t start = number(10, 4), size = number(kFileHeader, 4);
  require(size >= 12 && start >= kFileHeader + size, "the BMP's header is damaged");
  require(start < std::ssize(file), "the BMP is cut short");
  const bool oldest = size == 12;  // which has shorter sizes and colours
  const size_t field = oldest ? 2 : 4, colour = oldest ? 3 : 4;
  Bmp bmp{.width = number(18, field),
          .height = number(18 + field, field),
          .bits = number(20 + 2 * field, 2),
          .coding = size >= 20 ? number(30, 4) : 0,
          .pixels = file.substr(start)};
  if (bmp.coding == kMasks || bmp.coding == kMasksWithAlpha) {
    const int count = size >= 56 || bmp.coding == kMasksWithAlpha ? 4 : 3;
    for (int i = 0; i < count; ++i) bmp.masks[i] = number(kFileHeader + kVersion3 + 4 * i, 4);
    bmp.coding = kMasks;
  } else if (bmp.coding == kPlain && (bmp.bits == 16 || bmp.bits == 32)) {
    bmp.masks = {0xff0000, 0xff00, 0xff};
    if (bmp.bits == 16) bmp.masks = {0x7c00, 0x3e0, 0x1f};
    bmp.coding = kMasks;
  }
  if (bmp.bits <= 8) {
    bmp.palette.resize(4 << bmp.bits);
    const std::string_view table = file.substr(0, start).substr(kFileHeader + size);
    for (size_t i = 0; i < std::min(table.size() / colour, bmp.palette.size() / 4); ++i) {
      table.copy(&bmp.palette[4 * i], 3, colour * i);
    }
    require(bmp.bits == 0 || table.size() >= colour, "the BMP is damaged: it has no palette");
  }
  return bmp;
}

std::string with_new_header(const Bmp& bmp) {
  const int64_t size = bmp.coding == kMasks ? kVersion4 : kVersion3;
  const int64_t start = kFileHeader + size + std::ssize(bmp.palette);
  std::string file = "BM";
  const auto add = [&](std::initializer_list<int64_t> words) {
    for (const int64_t word : words) file.append(reinterpret_cast<const char*>(&word), 4);
  };
  add({0, 0, start, size, bmp.width, bmp.height, bmp.bits << 16 | 1, bmp.coding, 0, 0, 0, 0, 0});
  for (uint32_t mask : bmp.masks) {
    while (std::popcount(mask) > 8) mask &= mask - 1;  // stb takes a channel's top 8 bits at most
    add({mask});
  }
  file.resize(kFileHeader + size);
  return file.append(bmp.palette).append(bmp.pixels);
}

// Neither library takes indices of 2 bits.
std::string with_byte_indices(const Bmp& bmp, int64_t stride) {
  const int64_t height = std::abs(bmp.height), new_stride = (bmp.width + 3) / 4 * 4;
  std::string rows(height * new_stride, '\0');
  for (int64_t i = 0; i < height; ++i) {
    for (int64_t j = 0; j < bmp.width; ++j) {
      rows[i * new_stride + j] = bmp.pixels[i * stride + j / 4] >> (6 - j % 4 * 2) & 3;
    }
  }
  return rows;
}

void read_rows(Bmp bmp, Bitmap& bitmap) {
  const int64_t stride = (bmp.width * bmp.bits + 31) / 32 * 4;
  // stb makes up what a file lacks. The last row may lack its padding.
  require(std::ssize(bmp.pixels) >= (bitmap.height - 1) * stride + (bmp.width * bmp.bits + 7) / 8,
          "the BMP is cut short");
  bmp.pixels = bmp.pixels.substr(0, bitmap.height * stride);
  const std::string widened = bmp.bits == 2 ? with_byte_indices(bmp, stride) : "";
  if (bmp.bits == 2) {
    bmp.bits = 8;
    bmp.pixels = widened;
  }
  const std::string file = with_new_header(bmp);
  bitmap.channels = bmp.masks[3] != 0 ? 4 : 3;
  int width = 0, height = 0, stored = 0;
  const std::unique_ptr<uint8_t, void (*)(void*)> pixels(
      stbi_load_from_memory(reinterpret_cast<const uint8_t*>(file.data()),
                            static_cast<int>(file.size()), &width, &height, &stored,
                            bitmap.channels),
      stbi_image_free);
  if (!pixels) fail("the BMP is damaged: {}", stbi_failure_reason());
  bitmap.pixels.assign(pixels.get(), pixels.get() + bitmap.height * bitmap.width * bitmap.channels);
  if (!bitmap.has_alpha()) return;
  // Some programs declare alpha and leave it 0.
  for (size_t at = 3; at < bitmap.pixels.size(); at += 4) {
    if (bitmap.pixels[at] != 0) return;
  }
  for (size_t at = 3; at < bitmap.pixels.size(); at += 4) bitmap.pixels[at] = 255;
}

void read_runs(Bmp bmp, Bitmap& bitmap) {
  // A file may end its image early, but the library wants an end for each row.
  std::string runs(bmp.pixels);
  if (runs.size() % 2 == 0 && runs.ends_with(std::string_view("\0\1", 2)))
    runs.insert(runs.size() - 2, 2 * bitmap.height, 0);
  bmp.pixels = runs;
  decode_bmp_runs(with_new_header(bmp), bitmap);
}

}  // namespace

Bitmap decode_bmp(std::string_view file) {
  const Bmp bmp = parse_header(file);
  Bitmap bitmap{.height = std::abs(bmp.height), .width = bmp.width};
  require_image_size(bitmap.height, bitmap.width);
  const auto is = [&](Coding coding, std::initializer_list<int> depths) {
    return bmp.coding == coding && std::ranges::count(depths, bmp.bits) > 0;
  };
  if (is(kJpeg, {0})) return decode_jpeg(bmp.pixels, 0, {});
  if (is(kPng, {0})) return decode_png(bmp.pixels);
  if (is(kRuns8, {8}) || is(kRuns4, {4})) {
    read_runs(bmp, bitmap);
  } else {
    require(is(kPlain, {1, 2, 4, 8, 24}) || is(kMasks, {16, 32}),
            "it is a BMP of {} bits with compression {}, which cannot be read; convert it to PNG",
            bmp.bits, bmp.coding);
    read_rows(bmp, bitmap);
  }
  return bitmap;
}

}  // namespace cortado::data
