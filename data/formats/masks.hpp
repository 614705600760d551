// Folders that hold images/ beside masks/. docs/reference/tasks.md has the rules.
#pragma once

#include <optional>
#include <string>

#include "data/formats/folders.hpp"
#include "data/formats/labelling.hpp"

namespace cortado::data {

struct MaskFolders {
  std::string images, masks;
  std::string top;  // the folder that holds both
};

// `source` holds the two, or is a part such as images/train beside masks/train.
std::optional<MaskFolders> find_mask_folders(const std::string& source);

// Pairs the images with their masks, and reads every mask to learn its values. Without a file of
// names, the classes are named by those values.
LabelledFiles find_masked_images(const MaskFolders& folders, const Labelling& labelling,
                                 const FileKind& kind);

}  // namespace cortado::data
