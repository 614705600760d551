// The data sets that keep each image in a file of its own: lists and folders.
#pragma once

#include "data/formats/dataset.hpp"
#include "data/formats/folders.hpp"
#include "data/formats/labelling.hpp"

namespace cortado::data {

// The files below a folder that have an image's extension or content. See find_files().
std::vector<std::string> find_images(const std::string& folder);
// The same for the files that a list names, with labels or without.
std::vector<std::string> listed_images(const std::string& list);
// Whether it ends in .csv, .tsv or .txt.
bool has_list_name(const std::string& path);
// Whether this is a folder, and not a database.
bool is_image_folder(const std::string& path);

// What a list, a folder of class folders, or a folder of images and masks holds. It throws only if
// the source makes no sense as a whole; else see the result's faults.
LabelledFiles find_labelled_images(const std::string& source, const Labelling& labelling = {});
// A list of one class a file, whose paths come back without `root`. Throws if it has faults.
LabelledFiles read_image_list(const std::string& list, const std::string& root = "");

// Throws if they have faults. A file that is damaged throws when it is read.
std::unique_ptr<Dataset> open_images(LabelledFiles images, const Decoding& decoding);

}  // namespace cortado::data
