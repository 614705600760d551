// What a caller knows of a source's labels. The source itself shows whatever is left out.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/classes.hpp"

namespace cortado::data {

struct Labelling {
  std::optional<Task> task;
  std::vector<std::string> columns;  // of a list, by their headings
  // The tags or columns of numbers that each record is to have, in this order.
  std::vector<std::string> targets;
  std::optional<int> ignored_value;  // in masks; -1 for none
  // Put before each path of a list. Without it, the files are also looked for beside the list.
  std::optional<std::string> root;
};

}  // namespace cortado::data
