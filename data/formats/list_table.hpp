// Finds a list's shape: its separator, where its records start, and which columns matter.
#pragma once

#include <string>
#include <vector>

#include "data/formats/csv.hpp"
#include "data/formats/folders.hpp"

namespace cortado::data {

struct ListTable {
  std::vector<Row> rows;  // the records alone, each with a cell in both columns
  size_t path_column = 0, label_column = 1;
};

// The rows point into `text`. `list` is for messages.
ListTable find_table(const std::string& list, std::string_view text, const std::string& root,
                     const FileKind& kind);

// Whether it has only digits, and the signs and marks that go with them.
bool looks_numeric(std::string_view cell);

}  // namespace cortado::data
