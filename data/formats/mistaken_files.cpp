#include "data/formats/mistaken_files.hpp"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <cctype>

#include "data/files.hpp"

namespace cortado::data {
namespace {

using namespace std::string_view_literals;

// All that is looked at.
constexpr size_t kStartBytes = size_t{64} << 10;

constexpr const char* kFromTorch =
    "a file of PyTorch's torch.save, or another pickle, which only Python can read; save the "
    "weights with safetensors.torch.save_file(model.state_dict(), \"model.safetensors\")";
constexpr const char* kCopyWeights =
    ", which cannot be read; save its weights as .safetensors, under the names of the net's layers";

struct Signature {
  size_t at;
  std::string_view bytes;
  const char* meaning;
};

constexpr Signature kSignatures[] = {
    {0, "version https://git-lfs",
     "a Git LFS pointer, not the file itself; install git-lfs and run \"git lfs pull\" in its "
     "repository"},
    {0, "/annex/objects/", "a git-annex pointer, not the file itself; run \"git annex get\" on it"},
    {0, "\x80\x02", kFromTorch},
    {0, "\x80\x03", kFromTorch},
    {0, "\x80\x04\x95", kFromTorch},
    {0, "\x80\x05\x95", kFromTorch},
    {0, "\x93NUMPY", "a NumPy array; save weights as .safetensors, and data as HDF5"},
    {0, "\x1f\x8b\x08", "compressed with gzip; unpack it"},
    {0, "BZh9", "compressed with bzip2; unpack it"},
    {0, "\3757zXZ", "compressed with xz; unpack it"},
    {0, "\x28\xb5\x2f\xfd", "compressed with zstd; unpack it"},
    {0, "7z\xbc\xaf", "a 7-Zip archive; unpack it"},
    {0, "Rar!\x1a", "a RAR archive; unpack it"},
    {257, "ustar", "a tar archive; unpack it"},
    {0, "\xd0\xcf\x11\xe0", "a spreadsheet or another Office document; save a list as CSV"},
    {0, "\0\5\x16\7"sv, "macOS's record of another file's attributes; use the file without \"._\""},
    {0, "L\0\0\0\1\x14\2\0"sv, "a Windows shortcut; use the file that it points to"},
};

bool holds(std::string_view bytes, std::string_view part) {
  return bytes.find(part) != std::string_view::npos;
}

// A zip archive names each member before its bytes.
std::string zip_content(std::string_view start) {
  if (holds(start, "data.pkl") || holds(start, "/.data/") || holds(start, "/data/0")) {
    return kFromTorch;
  }
  if (holds(start, "keras_version")) return std::string("a Keras model") + kCopyWeights;
  if (holds(start, "xl/") && holds(start, ".xml")) return "a spreadsheet; save a list as CSV";
  if (holds(start, "opendocument.spreadsheet")) return "a spreadsheet; save a list as CSV";
  if (holds(start, "\x93NUMPY")) {
    return "an archive of NumPy arrays; save weights as .safetensors, and data as HDF5";
  }
  return "a zip archive; unpack it";
}

// A model starts with its version, and soon has its graph. A solver state starts alike, but has no
// field of the graph's number.
bool is_onnx(std::string_view start) {
  using Wire = google::protobuf::internal::WireFormatLite;
  constexpr uint32_t kGraphTag = 7 << 3 | Wire::WIRETYPE_LENGTH_DELIMITED;
  google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(start.data()),
                                            static_cast<int>(start.size()));
  uint32_t tag = in.ReadTag();
  if (tag != 1 << 3) return false;
  while (tag != 0 && tag < kGraphTag && Wire::SkipField(&in, tag)) tag = in.ReadTag();
  return tag == kGraphTag;
}

bool is_web_page(std::string_view start) {
  const size_t first = std::min(start.find_first_not_of(" \t\r\n\xef\xbb\xbf"), start.size());
  std::string text(start.substr(first, 1024));
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return text.starts_with('<') &&
         (holds(text, "<html") || holds(text, "<!doctype html") || holds(text, "<error>"));
}

}  // namespace

std::string mistaken_content(std::string_view bytes) {
  const std::string_view start = bytes.substr(0, kStartBytes);
  const auto has = [&](size_t at, std::string_view part) {
    return at <= start.size() && start.substr(at).starts_with(part);
  };
  if (start.empty()) return "empty, as if cut short; copy or download it again";
  if (start.size() > 8 && start.find_first_not_of('\0') == std::string_view::npos) {
    return "filled with zeros, as an unfinished copy is; copy or download it again";
  }
  if (has(4, "\0\0\0\0{"sv)) return "";  // safetensors, whose first bytes may be any
  for (const Signature& signature : kSignatures) {
    if (has(signature.at, signature.bytes)) return signature.meaning;
  }
  if (has(0, "PK\3\4")) return zip_content(start);
  if (is_web_page(start)) {
    return "a web page, as a failed download leaves; download the file itself, by its raw link";
  }
  if (has(0, "\x89HDF") &&
      (holds(start, "keras_version") || (holds(start, "layers\0"sv) && holds(start, "vars\0"sv)))) {
    return std::string("a Keras model") + kCopyWeights;
  }
  if (has(4, "TFL3")) return std::string("a TensorFlow Lite model") + kCopyWeights;
  if (has(0, "GGUF")) return std::string("a GGUF model") + kCopyWeights;
  if (is_onnx(start)) return std::string("an ONNX model") + kCopyWeights;
  return "";
}

void refuse_mistaken_file(const std::string& path) {
  const std::optional<std::string> start = read_start(path, kStartBytes);
  const std::string meaning = start ? mistaken_content(*start) : "";
  require(meaning.empty(), "{} is {}", path, meaning);
}

}  // namespace cortado::data
