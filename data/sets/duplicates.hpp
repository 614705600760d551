// Finds the files that hold the same bytes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace cortado::data {

// For each file, the index of the first that has its content, which may be its own. Only files of
// one size are read. An empty path, or a file that cannot be read, is like no other.
std::vector<int64_t> first_copies(const std::vector<std::string>& paths);

// A line for each of the test's files that training has too.
std::vector<std::string> shared_photos(const std::vector<std::string>& training,
                                       const std::vector<std::string>& test);

}  // namespace cortado::data
