// Predicted masks as files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/model.hpp"

namespace cortado::framework {

// Writes PNGs with a palette into a folder, laid out as the images are below the folder that they
// share. A pixel's index is its label or, if the classes are named by the values of their masks,
// that value.
class MaskFiles {
 public:
  // Throws if one would replace a file that is not an earlier prediction, such as a true mask.
  MaskFiles(const std::string& folder, const std::vector<Image>& images);

  // Returns the file's path.
  std::string write(const Prediction& found) const;

 private:
  std::map<std::string, std::string> paths_;  // by image
};

}  // namespace cortado::framework
