// Finds the sources in a data set as people lay it out: in parts for training and validation, and
// with lists beside the images.
#pragma once

#include "data/formats/folders.hpp"
#include "data/formats/labelling.hpp"

namespace cortado::data {

// Each is a list or a folder, or empty. A set with no parts is all for training.
struct PartPaths {
  std::string training, validation, test;
};
PartPaths find_parts(const std::string& path);

// Folders of classes beside the one for training, if no other part was found by its name.
std::vector<std::string> unread_folders(const std::string& path);

struct Part {
  std::string source;
  LabelledFiles images;
};
// A list in a folder labels its images. Throws if it and class folders tell different things.
Part read_part(const std::string& path, const Labelling& labelling);

// What to score when a whole set is named: its validation or test part, or the list in it.
std::string source_to_score(const std::string& path);
// The same for its training part.
std::string source_to_train_on(const std::string& path);

}  // namespace cortado::data
