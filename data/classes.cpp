#include "data/classes.hpp"

#include <algorithm>
#include <set>

#include "data/unicode.hpp"

namespace cortado::data {
namespace {

using Folders = std::map<int, std::string>;

// The folder whose name ends at the first slash from `at` on. Empty if there is none.
std::string_view folder_at(std::string_view path, size_t at) {
  const size_t end = path.find('/', at);
  if (end == std::string_view::npos) return {};
  path = path.substr(0, end);
  return path.substr(path.rfind('/') + 1);
}

template <class Choose>
Folders pair_up(const LabelledPaths& files, const Choose& folder_of) {
  std::map<int, std::string_view> seen;
  for (const auto& [path, label] : files) {
    const std::string_view folder = folder_of(path);
    if (folder.empty() || seen.emplace(label, folder).first->second != folder) return {};
  }
  Folders folders;
  std::set<std::string> names;
  for (const auto& [label, folder] : seen) names.insert(folders[label] = to_nfc(folder));
  return names.size() == folders.size() && folders.size() > 1 ? folders : Folders();
}

}  // namespace

std::map<int, std::string> folders_by_label(const LabelledPaths& files) {
  if (files.empty()) return {};
  std::string_view shared = files[0].first;
  for (const auto& [path, label] : files) {
    shared = shared.substr(0, std::ranges::mismatch(shared, path).in1 - shared.begin());
  }
  const Folders outer =
      pair_up(files, [&](std::string_view path) { return folder_at(path, shared.size()); });
  if (!outer.empty()) return outer;
  return pair_up(files, [](std::string_view path) { return folder_at(path, path.rfind('/')); });
}

}  // namespace cortado::data
