// Lists of files and their labels: Caffe's, and CSV as spreadsheets, pandas and R write it.
// docs/reference/files.md has the rules.
#pragma once

#include <string>

#include "data/formats/folders.hpp"

namespace cortado::data {

// The paths come back without `root`, which is put before one to see whether its file exists.
// Names of classes are in NFC, and sorted bytewise. Throws if the list is empty or ambiguous.
LabelledFiles read_list(const std::string& list, const std::string& root, const FileKind& kind);

}  // namespace cortado::data
