#include "apps/cortado/output.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/outputs.hpp"
#include "framework/quoting.hpp"

namespace cortado::app {

void require_outputs(std::initializer_list<std::string> paths) {
  for (const std::string& path : paths) {
    if (path.empty() || path == "-") continue;
    data::declare_output(path);
    data::require_writable(path);
  }
  require(std::ranges::count(paths, "-") <= 1, "two outputs would go to -; name one anew");
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size()) flush_stdout();
}

void flush_stdout() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    fail("cannot write to the standard output: {}", std::strerror(errno));
}

void write_output(const std::string& path, const data::Produce& produce) {
  if (path == "-") {
    produce(print);
    flush_stdout();
  } else if (!path.empty()) {
    data::write_file(path, produce);
  }
}

void write_output(const std::string& path, const std::string& text) {
  write_output(path, [&](const auto& write) { write(text); });
}

void print_unless_taken(const std::string& text, std::initializer_list<std::string> paths) {
  if (std::ranges::count(paths, "-") == 0) write_output("-", text);
}

std::string table(std::vector<Row> rows) {
  for (Row& row : rows) std::ranges::transform(row, row.begin(), framework::printable);
  const size_t columns = rows[0].size();
  std::vector<size_t> widths(columns, 3);
  std::vector<bool> numeric(columns, true);
  for (size_t column = 0; column < columns; ++column) {
    for (size_t i = 0; i < rows.size(); ++i) {
      const std::string& cell = rows[i][column];
      widths[column] = std::max(widths[column], cell.size());
      const size_t digit = cell.find_first_not_of("+-");
      if (i > 0 && digit != std::string::npos && cell.find_first_of("0123456789") != digit)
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
