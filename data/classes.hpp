// What a data source knows of its classes.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace cortado::data {

// What a sample is labelled with: one class, any number of tags, numbers, or a class a pixel.
enum class Task { classes, tags, numbers, masks };

// The label of a mask's pixels that count for nothing.
constexpr int kIgnoredLabel = 255;

// A source either names its classes or numbers them. It knows nothing of other sources: the net
// lines them all up.
struct Classes {
  // A record's label, or a pixel's, is a place in these. Empty if the source gives numbers. For
  // tags and numbers, they name a record's targets.
  std::vector<std::string> names;
  // For a source that gives numbers: by label, the name of the folder that its files came from.
  // Empty unless the paths show that each label has a folder of its own.
  std::map<int, std::string> folders;
};

using LabelledPaths = std::vector<std::pair<std::string_view, int>>;

// For Classes::folders, in NFC. They are the folders at which the paths part, or else the
// innermost. It takes two labels to show anything.
std::map<int, std::string> folders_by_label(const LabelledPaths& files);

}  // namespace cortado::data
