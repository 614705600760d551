// Reading and writing whole files. Errors name the path and the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cortado::data {

bool path_exists(const std::string& path);

// Throws if the file is larger than `limit` bytes.
std::string read_file(const std::string& path, size_t limit = size_t{2} << 30);
// Up to `count` bytes, to tell a file's kind by. Nothing if it is not a regular, readable file.
std::optional<std::string> read_start(const std::string& path, size_t count);
// The whole file, unpacked if it is gzipped. If `path` is missing, `path`.gz is read.
std::string read_unzipped(const std::string& path);
// Text with any byte-order mark removed and every line end turned into "\n".
std::string read_text(const std::string& path, size_t limit = size_t{2} << 30);

// The CRC-32 of the file's bytes.
uint32_t file_checksum(const std::string& path);

struct Line {
  int number = 0;
  std::string text;
};
// The lines that are not blank, without the blanks around them.
std::vector<Line> read_lines(const std::string& path);

// Has `write` fill a file beside `path`, then flushes and renames it, so that `path` holds either
// its old content or all of the new.
void replace_file(const std::string& path, const std::function<void(const std::string&)>& write);
// The same, for the file that any links lead to. A pipe or a device is simply written to.
void write_file(const std::string& path, std::string_view bytes);
// The same for bytes that `produce` hands over in pieces.
using Produce = std::function<void(const std::function<void(std::string_view)>& write)>;
void write_file(const std::string& path, const Produce& produce);
// Throws unless a file of this name can be made.
void require_writable(const std::string& path);

}  // namespace cortado::data
