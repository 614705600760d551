// Finding the files of a data set in folders. Hidden files and folders are left out.
#pragma once

#include <set>
#include <string>
#include <vector>

namespace cortado::data {

struct FileKind {
  std::string plural;                // for messages
  std::set<std::string> extensions;  // in lower case, with the dot
};

// The files of this kind below a folder, sorted bytewise.
std::vector<std::string> find_files(const std::string& folder, const FileKind& kind);

struct LabelledFile {
  std::string path;
  int label = 0;
};

// For a folder that holds a folder for each class. A label is its folder's place among
// `class_names`. If those are empty they become the folders' names, sorted bytewise.
std::vector<LabelledFile> find_labelled_files(const std::string& folder, const FileKind& kind,
                                              std::vector<std::string>& class_names);

}  // namespace cortado::data
