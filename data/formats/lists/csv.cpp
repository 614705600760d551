#include "data/formats/lists/csv.hpp"

#include <csv.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "cortado/require.hpp"

namespace cortado::data {
namespace {

struct Parsing {
  char separator;
  std::vector<Row> rows;
  Row row;
};

void add_cell(void* bytes, size_t size, void* to) {
  Parsing& parsing = *static_cast<Parsing*>(to);
  const std::string_view cell = trimmed({static_cast<const char*>(bytes), size});
  if (!cell.empty() || parsing.separator != ' ') parsing.row.cells.emplace_back(cell);
}

void end_row(int /*terminator*/, void* to) {
  Parsing& parsing = *static_cast<Parsing*>(to);
  Row row = std::exchange(parsing.row, {});
  while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
  if (!row.cells.empty()) parsing.rows.push_back(std::move(row));
}

}  // namespace

std::vector<Row> parse_csv(std::string_view text, char separator) {
  csv_parser parser;
  csv_init(&parser, CSV_REPALL_NL);
  const std::unique_ptr<csv_parser, void (*)(csv_parser*)> cleanup(&parser, csv_free);
  csv_set_delim(&parser, separator);
  Parsing parsing{separator};
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    text.remove_prefix(line.size());
    if (parsing.row.line == 0) parsing.row = {number, trimmed(line)};
    const size_t parsed = csv_parse(&parser, line.data(), line.size(), add_cell, end_row, &parsing);
    require(parsed == line.size(), "line {}: {}", number, csv_strerror(csv_error(&parser)));
  }
  csv_fini(&parser, add_cell, end_row, &parsing);
  return std::move(parsing.rows);
}

std::string with_plain_blanks(std::string_view text) {
  std::string plain(text);
  for (const std::string_view blank : {"\t", "\u00a0", "\u2009", "\u202f"}) {
    for (size_t at = 0; (at = plain.find(blank, at)) != std::string::npos;)
      plain.replace(at, blank.size(), " ");
  }
  return plain;
}

std::string_view trimmed(std::string_view text) {
  for (size_t before = 0; text.size() != before;) {
    before = text.size();
    for (const std::string_view blank : {" ", "\t", "\n", "\xc2\xa0"}) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

}  // namespace cortado::data
