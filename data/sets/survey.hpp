// Looks a data set over before anything is trained on it.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "data/formats/folders.hpp"
#include "data/formats/labelling.hpp"

namespace cortado::data {

struct SurveyedPart {
  std::string source;  // for a Data or ImageData layer
  int64_t images = 0;
  // By the survey's names: the images of each class, that have each tag, or whose masks hold each
  // class. Empty for numbers.
  std::vector<int64_t> counts;
};

struct Survey {
  Task task = Task::classes;
  SurveyedPart training;
  // The set's validation part, or failing that its test part if that has labels.
  std::optional<SurveyedPart> validation;
  // One for each score that a net needs: the classes, tags or columns.
  std::vector<std::string> names;
  bool numbers_are_names = false;         // a list numbers its classes, but not 0, 1, 2 and so on
  std::vector<double> means, deviations;  // of each column of numbers, in training
  int ignored_value = -1;                 // in the masks' files
  uint64_t fingerprint = 0;               // of all images and labels

  // Of the training images.
  int64_t height = 0, width = 0;  // the medians

  // All that is wrong, a line each, for require_no_faults(). The rest holds only without any.
  std::vector<std::string> faults;
  std::set<std::string> damaged;  // those of them that tell of a file that cannot be read
};

// `path` is a source, or a folder with parts or a list (parts.hpp). Every image is read. Throws if
// no data set is there at all.
Survey survey(const std::string& path, const Labelling& labelling = {});

}  // namespace cortado::data
