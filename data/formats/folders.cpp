#include "data/formats/folders.hpp"

#include <algorithm>
#include <filesystem>
#include <map>

#include "cortado/require.hpp"
#include "data/outputs.hpp"
#include "data/unicode.hpp"
#include "data/warnings.hpp"

namespace cortado::data {
namespace {

namespace fs = std::filesystem;

bool is_one_of(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, to_lower_ascii(name)) != names.end();
}

bool is_system_record(const std::string& name) {
  return name.starts_with("._") || name.ends_with(":Zone.Identifier") ||
         is_one_of(name, {".ds_store", "__macosx", "icon\r", "thumbs.db", "ehthumbs.db",
                          "desktop.ini", ".directory", ".gitkeep", ".gitignore"});
}

// What file servers and disks add: thumbnails, deleted files and old versions.
bool is_system_folder(const std::string& name) {
  return is_one_of(name, {"@eadir", "@__thumb", "@tmp", "@transcode", "@recycle", "#recycle",
                          "#snapshot", "@recently-snapshot", "$recycle.bin", "recycler",
                          "system volume information", "lost+found", "__pycache__", "_vti_cnf"});
}

// These could be classes too, so they count only beside the files that they would show.
bool is_thumbnail_folder(const fs::path& path) {
  return is_one_of(path.filename(), {"thumbs", "_thumbs", "thumbnails", "_thumbnails"});
}

class Search {
 public:
  struct Listing {
    std::vector<std::string> files, folders, others;  // paths
  };

  explicit Search(const FileKind& kind) : kind_(kind) {}

  Listing list(const std::string& folder) {
    require_not_output(folder);
    Listing listing;
    std::error_code error, ignored;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      const std::string path = entry->path(), name = entry->path().filename();
      if (is_system_record(name)) continue;
      if (name.starts_with('.')) {
        listing.others.push_back(path);
      } else if (entry->is_directory(ignored)) {
        is_system_folder(name) ? leave_out("folders of thumbnails or deleted files", path)
                               : listing.folders.push_back(path);
      } else {
        require(entry->exists(ignored) || entry->path().has_extension(),
                "{} is a link that leads nowhere; mend or remove it", path);
        const bool wanted = kind_.has_extension(name) ||
                            (entry->is_regular_file(ignored) && kind_.has_content(path));
        if (wanted && entry->is_symlink(ignored)) require_not_output(path);
        (wanted ? listing.files : listing.others).push_back(path);
      }
    }
    require(!error, "cannot read the folder {}: {}", folder, error.message());
    std::ranges::sort(listing.folders);
    return listing;
  }

  // `visited` keeps a link to a folder above from being followed.
  void gather(const std::string& folder, std::set<std::string>& visited,
              std::vector<std::string>& files) {
    std::error_code ignored;
    if (!visited.insert(fs::weakly_canonical(folder, ignored)).second) return;
    const Listing listing = list(folder);
    files.insert(files.end(), listing.files.begin(), listing.files.end());
    for (const fs::path path : listing.others) {
      const bool hidden = path.filename().string().starts_with('.');
      leave_out(hidden ? "hidden files or folders" : "files that are not readable " + kind_.plural,
                path);
    }
    for (const std::string& inner : listing.folders) {
      if (!listing.files.empty() && is_thumbnail_folder(inner)) {
        leave_out("folders of thumbnails or deleted files", inner);
      } else {
        gather(inner, visited, files);
      }
    }
  }

  void leave_out(const std::string& what, const fs::path& path) {
    Tally& tally = left_out_[what];
    ++tally.count;
    std::string& example = tally.examples[to_lower_ascii(path.extension().string())];
    if (example.empty() || path.string() < example) example = path;
  }

  void report(const std::string& folder) const {
    constexpr int kMostExamples = 5;
    std::string text;
    for (const auto& [what, tally] : left_out_) {
      text += fmt::format("{} {} ({}), such as", text.empty() ? "" : ";", what, tally.count);
      int shown = 0;
      for (const auto& [extension, path] : tally.examples) {
        if (shown++ < kMostExamples) text += (shown > 1 ? ", " : " ") + path;
      }
    }
    if (!text.empty()) warn(fmt::format("Left out of {}:{}", folder, text));
  }

 private:
  struct Tally {
    int64_t count = 0;
    std::map<std::string, std::string> examples;  // a path for each extension
  };

  const FileKind& kind_;
  std::map<std::string, Tally> left_out_;
};

}  // namespace

bool FileKind::has_extension(std::string_view name) const {
  const size_t dot = name.rfind('.');
  return dot != std::string_view::npos && extensions.contains(to_lower_ascii(name.substr(dot)));
}

std::string find_entry(const std::string& folder, const std::vector<std::string>& names) {
  std::set<std::pair<int64_t, std::string>> found;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const auto name = std::ranges::find(names, to_lower_ascii(entry->path().filename().string()));
    if (name != names.end()) found.emplace(name - names.begin(), entry->path());
  }
  return found.empty() ? "" : found.begin()->second;
}

void require_no_faults(const std::vector<std::string>& faults) {
  constexpr size_t kMostShown = 100;
  if (faults.empty()) return;
  if (faults.size() == 1) throw Error(faults[0]);
  for (size_t i = 0; i < std::min(faults.size(), kMostShown); ++i) warn(faults[i]);
  fail("the data has {} faults, and the log names {}. The first: {}", faults.size(),
       faults.size() > kMostShown ? fmt::format("{} of them", kMostShown) : "each", faults[0]);
}

std::vector<std::string> find_files(const std::string& folder, const FileKind& kind) {
  Search search(kind);
  std::set<std::string> visited;
  std::vector<std::string> files;
  search.gather(folder, visited, files);
  search.report(folder);
  std::ranges::sort(files);
  return files;
}

LabelledFiles find_labelled_files(const std::string& folder, const FileKind& kind) {
  Search search(kind);
  const Search::Listing top = search.list(folder);
  require(!top.folders.empty(),
          "{} is not a database and holds no folders; put each class's {} in a folder that has the "
          "class's name",
          folder, kind.plural);
  for (const std::string& path : top.files) {
    search.leave_out(kind.plural + " that lie in no class's folder", path);
  }

  std::error_code ignored;
  LabelledFiles found;
  std::map<std::string, std::vector<std::string>> classes;
  for (const std::string& path : top.folders) {
    std::vector<std::string>& files = classes[to_nfc(fs::path(path).filename().string())];
    std::set<std::string> visited = {fs::weakly_canonical(folder, ignored)};
    search.gather(path, visited, files);
    if (!files.empty()) continue;
    found.faults.push_back(
        fmt::format("{} holds no {}; remove it, or it would count as a class", path, kind.plural));
  }
  search.report(folder);

  for (auto& [name, files] : classes) {
    std::ranges::sort(files);
    const auto label = static_cast<int>(found.class_names.size());
    for (std::string& file : files) found.files.push_back({std::move(file), label});
    found.class_names.push_back(name);
  }
  return found;
}

}  // namespace cortado::data
