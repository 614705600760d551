#include "apps/cortado/study/output.hpp"

#include <algorithm>

#include "data/files.hpp"
#include "data/outputs.hpp"
#include "data/require.hpp"

namespace cortado::app {

void require_outputs(std::initializer_list<std::string> paths) {
  for (const std::string& path : paths) {
    if (path.empty() || path == "-") continue;
    data::declare_output(path);
    data::require_writable(path);
  }
  data::require(std::ranges::count(paths, "-") <= 1, "two outputs would go to -; name one anew");
}

void write_output(const std::string& path, const std::string& text) {
  if (path == "-") {
    fmt::print("{}", text);
    data::require(std::fflush(stdout) == 0, "cannot write to the standard output");
  } else if (!path.empty()) {
    data::write_file(path, text);
  }
}

void print_unless_taken(const std::string& text, std::initializer_list<std::string> paths) {
  if (std::ranges::count(paths, "-") == 0) write_output("-", text);
}

std::string table(const std::vector<Row>& rows) {
  const size_t columns = rows[0].size();
  std::vector<size_t> widths(columns, 3);
  std::vector<bool> numeric(columns, true);
  for (size_t column = 0; column < columns; ++column) {
    for (size_t i = 0; i < rows.size(); ++i) {
      const std::string& cell = rows[i][column];
      widths[column] = std::max(widths[column], cell.size());
      if (i > 0 && cell.find_first_of("+-0123456789") != 0 && !cell.empty())
        numeric[column] = false;
    }
  }
  std::string text, rule;
  for (size_t column = 0; column < columns; ++column)
    rule += "|" + std::string(widths[column] + 1, '-') + (numeric[column] ? ":" : "-");
  for (const Row& row : rows) {
    for (size_t column = 0; column < columns; ++column) {
      text += numeric[column] ? fmt::format("| {:>{}} ", row[column], widths[column])
                              : fmt::format("| {:<{}} ", row[column], widths[column]);
    }
    text += "|\n";
    if (&row == rows.data()) text += rule + "|\n";
  }
  return text;
}

}  // namespace cortado::app
