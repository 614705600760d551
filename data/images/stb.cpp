// The one copy of stb's code, with only the formats that images.cpp uses.
#include <cstring>

namespace {

// For an empty chunk of a PNG, stb copies no bytes to a null pointer, which memcpy forbids.
[[maybe_unused]] void copy_bytes(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

}  // namespace

#define memcpy copy_bytes  // NOLINT(readability-identifier-naming)
#ifndef __clang_analyzer__
#define STB_IMAGE_IMPLEMENTATION
#define STB_IMAGE_WRITE_IMPLEMENTATION
#endif
#define STBI_ONLY_PNG
#define STBI_ONLY_BMP
#define STBI_ONLY_GIF
#define STBI_ONLY_PNM
#define STBI_NO_LINEAR
#define STBI_NO_STDIO
#define STBI_WRITE_NO_STDIO
#include <stb_image.h>
#include <stb_image_write.h>
