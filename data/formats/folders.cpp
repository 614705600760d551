#include "data/formats/folders.hpp"

#include <algorithm>
#include <filesystem>
#include <map>

#include "data/outputs.hpp"
#include "data/require.hpp"

namespace cortado::data {
namespace {

namespace fs = std::filesystem;

bool is_of_kind(const fs::path& path, const FileKind& kind) {
  std::string extension = path.extension();
  for (char& letter : extension) letter = letter >= 'A' && letter <= 'Z' ? letter + 32 : letter;
  return kind.extensions.contains(extension);
}

struct Listing {
  std::vector<std::string> files, folders;  // paths; the folders are sorted
};

Listing list_folder(const std::string& folder, const FileKind& kind) {
  require_not_output(folder);
  Listing listing;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with('.') || name == "__MACOSX") continue;
    if (entry->is_directory(ignored)) {
      listing.folders.push_back(entry->path());
    } else if (is_of_kind(name, kind)) {
      listing.files.push_back(entry->path());
    }
  }
  require(!error, "cannot read the folder {}: {}", folder, error.message());
  std::sort(listing.folders.begin(), listing.folders.end());
  return listing;
}

// `visited` keeps a link to a folder above from being followed for ever.
void gather(const std::string& folder, const FileKind& kind, std::set<std::string>& visited,
            std::vector<std::string>& files) {
  std::error_code ignored;
  if (!visited.insert(fs::weakly_canonical(folder, ignored)).second) return;
  Listing listing = list_folder(folder, kind);
  std::move(listing.files.begin(), listing.files.end(), std::back_inserter(files));
  for (const std::string& inner : listing.folders) gather(inner, kind, visited, files);
}

}  // namespace

std::vector<std::string> find_files(const std::string& folder, const FileKind& kind) {
  std::set<std::string> visited;
  std::vector<std::string> files;
  gather(folder, kind, visited, files);
  std::sort(files.begin(), files.end());
  return files;
}

std::vector<LabelledFile> find_labelled_files(const std::string& folder, const FileKind& kind,
                                              std::vector<std::string>& class_names) {
  const std::vector<std::string> folders = list_folder(folder, kind).folders;
  require(!folders.empty(),
          "{} is not a database and holds no folders; put each class's {} in a folder that has the "
          "class's name",
          folder, kind.plural);
  if (class_names.empty()) {
    for (const std::string& path : folders) class_names.push_back(fs::path(path).filename());
  }
  std::map<std::string, int> labels;
  for (int i = 0; i < std::ssize(class_names); ++i) labels.emplace(class_names[i], i);

  std::vector<LabelledFile> labelled;
  for (const std::string& path : folders) {
    const auto label = labels.find(fs::path(path).filename());
    require(label != labels.end(),
            "{} is not one of the {} classes that the net is trained on; rename or remove it", path,
            class_names.size());
    std::vector<std::string> files = find_files(path, kind);
    require(!files.empty(), "{} holds no {}; remove it, or it would count as a class", path,
            kind.plural);
    for (std::string& file : files) labelled.push_back({std::move(file), label->second});
  }
  return labelled;
}

}  // namespace cortado::data
