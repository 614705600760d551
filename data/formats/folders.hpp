// Finding the files of a data set in folders. One warning counts all that is left out, apart from
// the records that operating systems keep, such as .DS_Store.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace cortado::data {

struct FileKind {
  std::string plural;                // for messages
  std::set<std::string> extensions;  // in lower case, with the dot
  // Asked of a file with any other extension, or none.
  bool (*has_content)(const std::string& path);

  bool has_extension(std::string_view name) const;
};

// The files of this kind below a folder, sorted bytewise. Hidden files and folders, thumbnails and
// recycle bins are left out.
std::vector<std::string> find_files(const std::string& folder, const FileKind& kind);

struct LabelledFile {
  std::string path;
  int label = 0;
};

struct LabelledFiles {
  std::vector<LabelledFile> files;
  std::vector<std::string> class_names;  // by label; empty if the labels were given as numbers
};

// For a folder that holds a folder for each class. The names are in NFC, and sorted bytewise.
LabelledFiles find_labelled_files(const std::string& folder, const FileKind& kind);

}  // namespace cortado::data
