#include "data/sets/duplicates.hpp"

#include <fmt/core.h>

#include <filesystem>
#include <map>
#include <numeric>
#include <optional>

#include "data/files.hpp"
#include "data/parallel.hpp"

namespace cortado::data {

std::vector<int64_t> first_copies(const std::vector<std::string>& paths) {
  using Mark = std::optional<uint64_t>;
  const auto size_of_file = [](const std::string& path) {
    std::error_code error;
    const uint64_t size = std::filesystem::file_size(path, error);
    return error ? Mark() : size;
  };
  const auto hash_of = [](size_t most_bytes) {
    return [most_bytes](const std::string& path) {
      const std::optional<std::string> bytes = read_start(path, most_bytes);
      return bytes ? std::hash<std::string>()(*bytes) : Mark();
    };
  };
  constexpr size_t kFirstBytes = 4096, kAllBytes = size_t{2} << 30;
  const std::function<Mark(const std::string&)> tests[] = {size_of_file, hash_of(kFirstBytes),
                                                           hash_of(kAllBytes)};

  // Each test costs more than the last, and parts the groups that are left.
  std::vector<int64_t> first(paths.size(), 0), suspects(paths.size());
  std::iota(suspects.begin(), suspects.end(), 0);
  for (const auto& test : tests) {
    std::vector<Mark> marks(suspects.size());
    for_each_index(std::ssize(suspects), [&](int64_t i) { marks[i] = test(paths[suspects[i]]); });
    std::map<std::pair<int64_t, uint64_t>, int64_t> leaders;
    std::vector<bool> has_copy(paths.size());
    for (size_t i = 0; i < suspects.size(); ++i) {
      const int64_t file = suspects[i];
      first[file] =
          marks[i] ? leaders.emplace(std::pair(first[file], *marks[i]), file).first->second : file;
      if (first[file] != file) has_copy[first[file]] = true;
    }
    std::erase_if(suspects, [&](int64_t file) { return !has_copy[first[file]]; });
  }
  return first;
}

std::vector<std::string> shared_photos(const std::vector<std::string>& training,
                                       const std::vector<std::string>& test) {
  std::vector<std::string> all = training, faults;
  all.insert(all.end(), test.begin(), test.end());
  const std::vector<int64_t> first = first_copies(all);
  for (size_t i = training.size(); i < all.size(); ++i) {
    if (first[i] >= std::ssize(training)) continue;
    const std::string& other = all[first[i]];
    faults.push_back(other == all[i]
                         ? other + " is in both sets; remove it from one"
                         : fmt::format("{} is the same photo as {} in the training set; remove one",
                                       all[i], other));
  }
  return faults;
}

}  // namespace cortado::data
