// Finds a list's shape: its separator, where its records start, and which column holds the paths.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "data/formats/folders.hpp"
#include "data/formats/lists/csv.hpp"

namespace cortado::data {

struct ListTable {
  std::string list;  // its path, for messages
  char separator = ',';
  std::vector<std::string> header;  // empty, or as wide as the table
  std::vector<Row> rows;            // the records alone
  size_t width = 0, path_column = 0;
};

// Whether a path, as the list has it, leads to a file.
using Exists = std::function<bool(const std::string& path)>;

// The rows point into `text`.
ListTable find_table(const std::string& list, std::string_view text, const Exists& exists,
                     const FileKind& kind);

// For a list that needs no labels: it may have a path alone on each line.
ListTable find_table_of_paths(const std::string& list, std::string_view text, const Exists& exists,
                              const FileKind& kind);

// Whether two columns divide the rows into the same classes.
bool columns_agree(const ListTable& table, size_t first, size_t second);

// A message that quotes the row.
std::string row_fault(const std::string& list, const Row& row, std::string_view cause);

// Whether it has only digits, and the signs and marks that go with them.
bool looks_numeric(std::string_view cell);

// A heading in lower case and without punctuation, so that "Class.ID" is "classid".
std::string word_of(const std::string& heading);
bool is_label_word(const std::string& word);
bool is_path_word(const std::string& word);

using Columns = std::vector<size_t>;

// Keeps the columns that pass the test, if any does.
template <class Test>
bool prefer(Columns& columns, const Test& test) {
  if (std::ranges::none_of(columns, test)) return false;
  std::erase_if(columns, [&](size_t column) { return !test(column); });
  return true;
}

}  // namespace cortado::data
