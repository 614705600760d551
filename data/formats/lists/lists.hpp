// Lists of files and their labels: Caffe's, and CSV as spreadsheets, pandas and R write it.
// docs/reference/files.md has the rules.
#pragma once

#include <string>

#include "data/formats/folders.hpp"
#include "data/formats/labelling.hpp"

namespace cortado::data {

// The paths come back with their root. Names of classes and of listed tags are in NFC, and sorted
// bytewise. Throws if the list is empty or ambiguous; a row that is wrong becomes a fault.
LabelledFiles read_list(const std::string& list, const Labelling& labelling, const FileKind& kind);
// Each of its files once, whatever their labels and parts, which it need not have.
std::vector<std::string> listed_paths(const std::string& list, const FileKind& kind);

}  // namespace cortado::data
