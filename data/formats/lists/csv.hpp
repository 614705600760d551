// Delimited text as rows of cells, through libcsv.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace cortado::data {

struct Row {
  int line = 0;           // where it starts, from 1
  std::string_view text;  // that line
  std::vector<std::string> cells;

  // Empty past the row's end.
  const std::string& cell(size_t column) const {
    static const std::string none;
    return column < cells.size() ? cells[column] : none;
  }
};

// Lines end in "\n". Cells lose their quotes and the blanks around them, rows lose the empty cells
// at their end, and empty rows are left out. With the separator ' ', a run of blanks is one.
std::vector<Row> parse_csv(std::string_view text, char separator);

// With a plain space for each tab, no-break space and thin space.
std::string with_plain_blanks(std::string_view text);

// Without the blanks around it, no-break spaces among them.
std::string_view trimmed(std::string_view text);

}  // namespace cortado::data
