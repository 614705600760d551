// Finding the files of a data set in folders. One warning counts all that is left out, apart from
// the records that operating systems keep, such as .DS_Store.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "data/classes.hpp"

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

// The path of what the folder holds under the first of these lower-case names, in any letter case.
// Empty if there is nothing.
std::string find_entry(const std::string& folder, const std::vector<std::string>& names);

struct LabelledFile {
  std::string path;
  int label = 0;
};

struct LabelledFiles {
  std::vector<LabelledFile> files;
  std::vector<std::string> class_names;  // by label; empty if the labels were given as numbers
  Task task = Task::classes;
  // By file, for the other tasks.
  std::vector<std::vector<int>> tags;  // its labels, or those that its mask holds
  std::vector<std::vector<float>> numbers;
  std::vector<std::string> masks;  // paths
  // By a mask's value: its label, which is kIgnoredLabel for `ignored_value`.
  std::map<int, int> mask_labels;
  int ignored_value = -1;
  // Of a list: whether a column parts its rows, and whether any with labels are then kept out of
  // training.
  bool parted = false, has_validation = false;
  std::string doubt;  // names a column that is not read, but might be meant to part them
  // All that is wrong with the data, a line each; and apart from that, the files that are missing
  // or cannot be read.
  std::vector<std::string> faults, damaged;
};

// Throws if there are any. Several are each named in a warning first.
void require_no_faults(const std::vector<std::string>& faults);

// For a folder that holds a folder for each class. The names are in NFC, and sorted bytewise.
LabelledFiles find_labelled_files(const std::string& folder, const FileKind& kind);

}  // namespace cortado::data
