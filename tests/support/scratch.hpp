// Temporary files, and checks of error messages.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>

#include "cortado/error.hpp"

namespace cortado::test {

// A new folder that is the working directory while this lives.
class ScratchFolder {
 public:
  ScratchFolder() {
    if (mkdtemp(path_.data()) == nullptr) throw Error("cannot make " + path_);
    std::filesystem::current_path(path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::filesystem::current_path(previous_);
    std::filesystem::remove_all(path_);
  }

 private:
  std::filesystem::path previous_ = std::filesystem::current_path();
  std::string path_ = std::filesystem::temp_directory_path() / "cortado-test-XXXXXX";
};

// Returns the path.
inline std::string put_file(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

// An IDX file of bytes.
inline std::string idx_bytes(std::initializer_list<int> sizes, const std::string& values) {
  std::string bytes = {0, 0, 8, static_cast<char>(sizes.size())};
  for (const int size : sizes)
    bytes += {0, 0, static_cast<char>(size >> 8), static_cast<char>(size)};
  return bytes + values;
}

// Writes "images" and "labels": noisy 8x8 images of 3 classes, each with a bright row of its own.
inline void put_toy_images(int count) {
  std::string pixels, labels;
  unsigned noise = 1;
  for (int i = 0; i < count; ++i) {
    labels += static_cast<char>(i % 3);
    for (int at = 0; at < 64; ++at) {
      noise = noise * 1664525 + 1013904223;
      pixels += static_cast<char>((at / 8 == 1 + 2 * (i % 3) ? 190 : 0) + (noise >> 26));
    }
  }
  put_file("images", idx_bytes({count, 8, 8}, pixels));
  put_file("labels", idx_bytes({count}, labels));
}

inline void expect_holds(const std::string& text, const std::string& words) {
  EXPECT_NE(text.find(words), std::string::npos) << "expected \"" << words << "\" in: " << text;
}

inline void expect_error(const std::function<void()>& action, const std::string& words) {
  try {
    action();
    ADD_FAILURE() << "no error, where one should say: " << words;
  } catch (const Error& error) {
    expect_holds(error.what(), words);
  }
}

}  // namespace cortado::test
