#include "data/images/own_pictures.hpp"

#include <zlib.h>

#include "data/files.hpp"
#include "data/images/images.hpp"
#include "data/images/signatures.hpp"

namespace cortado::data {
namespace {

constexpr const char* kOwnComment = "Drawn by Cortado";

std::string high_byte_first(size_t number, int bytes) {
  std::string text;
  while (bytes-- > 0) text += static_cast<char>(number >> (8 * bytes));
  return text;
}

}  // namespace

std::string encode_own_picture(const Record& picture, const std::string& format) {
  // Each format must start with a header of its own: JFIF's segment, or the chunk IHDR.
  constexpr size_t kJpegHeader = 20, kPngHeader = 33;
  std::string file = encode_image(picture, format);
  const std::string comment = kOwnComment;
  if (format != "png")
    return file.insert(kJpegHeader, "\xff\xfe" + high_byte_first(comment.size() + 2, 2) + comment);
  const std::string data = std::string("Comment") + '\0' + comment, chunk = "tEXt" + data;
  const uLong checksum = crc32_z(0, reinterpret_cast<const Bytef*>(chunk.data()), chunk.size());
  return file.insert(kPngHeader,
                     high_byte_first(data.size(), 4) + chunk + high_byte_first(checksum, 4));
}

bool is_foreign_image(const std::string& path) {
  const std::string start = read_start(path, 2 * kSignatureBytes).value_or("");
  return image_format(start) && start.find(kOwnComment) == std::string::npos;
}

}  // namespace cortado::data
