// GIF, through stb_image.
#include <stb_image.h>

#include <algorithm>
#include <climits>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"

namespace cortado::data {
namespace {

// stb takes the bytes past a file's end for zeros. Through callbacks, its asking for them shows.
struct Source {
  std::string_view rest;
  bool overrun = false;
};

int read_bytes(void* from, char* to, int count) {
  Source& source = *static_cast<Source*>(from);
  source.overrun |= source.rest.empty();
  const size_t copied = source.rest.copy(to, count);
  source.rest.remove_prefix(copied);
  return static_cast<int>(copied);
}

void skip_bytes(void* from, int count) {
  std::string_view& rest = static_cast<Source*>(from)->rest;
  rest.remove_prefix(std::min<size_t>(count, rest.size()));
}

int is_at_end(void* from) { return static_cast<Source*>(from)->rest.empty(); }

}  // namespace

Bitmap decode_gif(std::string_view file) {
  const int size = static_cast<int>(std::min<size_t>(file.size(), INT_MAX));
  int width = 0, height = 0, stored = 0;
  require(stbi_info_from_memory(reinterpret_cast<const uint8_t*>(file.data()), size, &width,
                                &height, &stored) != 0,
          "the GIF is damaged");
  require_image_size(height, width);
  // stb fills the whole canvas before it reads a pixel. LZW never packs this many in a byte.
  constexpr int64_t kMostPixelsPerByte = 4096;
  require(int64_t{height} * width <= kMostPixelsPerByte * size, "the GIF is cut short");

  Source source{file};
  const stbi_io_callbacks callbacks = {read_bytes, skip_bytes, is_at_end};
  const std::unique_ptr<uint8_t, void (*)(void*)> pixels(
      stbi_load_from_callbacks(&callbacks, &source, &width, &height, &stored, 4), stbi_image_free);
  require(!source.overrun, "the GIF is cut short");
  if (!pixels) fail("the GIF is damaged: {}", stbi_failure_reason());
  return {.height = height,
          .width = width,
          .channels = 4,
          .pixels = {pixels.get(), pixels.get() + int64_t{4} * height * width}};
}

}  // namespace cortado::data
