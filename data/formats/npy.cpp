#include "data/formats/npy.hpp"

#include <cerrno>
#include <cstring>
#include <fstream>

#include "cortado/require.hpp"
#include "data/files.hpp"

namespace cortado::data {
namespace {

// Of one length for every shape, so that it can be written last.
std::string npy_header(int64_t rows, const Dims& sizes) {
  constexpr size_t kText = 246;  // with the 10 bytes before it, a multiple of 64
  std::string text = fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({},", rows);
  for (const int64_t size : sizes) text += fmt::format(" {},", size);
  text += ")}";
  require(text.size() < kText, "{} has too many axes for a .npy file", to_string(sizes));
  text.resize(kText - 1, ' ');
  return std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(kText) + '\0' + text + '\n';
}

}  // namespace

void write_npy(const std::string& path, const std::function<void(const AddRow&)>& produce) {
  replace_file(path, [&](const std::string& aside) {
    std::ofstream file(aside, std::ios::binary);
    const auto check = [&] {
      if (!file) fail("cannot write {}: {}", path, std::strerror(errno));
    };
    int64_t rows = 0;
    Dims row_sizes;
    file << npy_header(rows, row_sizes);
    check();
    produce([&](const Dims& sizes, std::span<const float> values) {
      if (rows++ == 0) row_sizes = sizes;
      require(sizes == row_sizes, "{}: a row is {}, but the first is {}", path, to_string(sizes),
              to_string(row_sizes));
      file.write(reinterpret_cast<const char*>(values.data()),
                 static_cast<std::streamsize>(values.size_bytes()));
      check();
    });
    file.seekp(0) << npy_header(rows, row_sizes);
    file.close();
    check();
  });
}

}  // namespace cortado::data
