#include "data/formats/lists/row_parts.hpp"

#include <fmt/format.h>

#include <map>
#include <set>

#include "data/formats/lists/cells.hpp"

namespace cortado::data {
namespace {

std::optional<ListPart> part_named(const std::string& word) {
  using enum ListPart;
  static const std::map<std::string, ListPart> parts = {
      {"train", training},      {"training", training}, {"trainval", training},
      {"val", validation},      {"valid", validation},  {"validation", validation},
      {"dev", validation},      {"eval", validation},   {"publictest", validation},
      {"validate", validation}, {"test", test},         {"testing", test},
      {"privatetest", test},    {"holdout", test}};
  const auto found = parts.find(word);
  return found != parts.end() ? std::optional(found->second) : std::nullopt;
}

// Also by its start, as in train_set, or in the many languages that share these stems.
std::optional<ListPart> part_in_cell(const std::string& word) {
  for (const char* stem : {"train", "valid", "test"}) {
    if (word.starts_with(stem)) return part_named(stem);
  }
  return part_named(word);
}

// A cell names its part, or says yes or no under a heading such as is_valid.
std::vector<std::optional<ListPart>> parts_in(const ListTable& table, size_t column,
                                              const std::string& heading) {
  const std::optional<ListPart> flagged =
      heading.starts_with("is") ? part_named(heading.substr(2)) : std::nullopt;
  const ListPart others = flagged == ListPart::training ? ListPart::validation : ListPart::training;
  std::vector<std::optional<ListPart>> parts;
  for (const Row& row : table.rows) {
    const std::optional<bool> flag = flagged ? flag_in(row.cell(column)) : std::nullopt;
    parts.push_back(!flag.has_value() ? part_in_cell(word_of(row.cell(column)))
                    : *flag           ? flagged
                                      : others);
  }
  return parts;
}

// One word alone parts nothing, and a train may be one of many classes.
bool divides(const std::vector<std::optional<ListPart>>& parts) {
  std::set<std::optional<ListPart>> kinds(parts.begin(), parts.end());
  kinds.erase(std::nullopt);
  return kinds.size() > 1 &&
         2 * std::ranges::count(parts, std::optional<ListPart>()) < std::ssize(parts);
}

std::string column_name(const ListTable& table, size_t column) {
  return table.header.empty() || table.header[column].empty()
             ? fmt::format("column {}", column + 1)
             : fmt::format("the column \"{}\"", table.header[column]);
}

struct Spelling {
  std::string cell;
  int64_t rows = 0;
};

// The commonest first. Empty if there are more than a set has parts.
std::vector<Spelling> few_values(const ListTable& table, size_t column) {
  constexpr size_t kMostParts = 3;
  std::map<std::string, Spelling> by_word;
  for (const Row& row : table.rows) {
    ++by_word.try_emplace(word_of(row.cell(column)), Spelling{row.cell(column)}).first->second.rows;
    if (by_word.size() > kMostParts) return {};
  }
  std::vector<Spelling> values;
  for (const auto& [word, value] : by_word) values.push_back(value);
  std::ranges::stable_sort(values, std::greater(), &Spelling::rows);
  return values;
}

// Training has the most rows. So a train among vehicles, or most rows being valid, tells nothing.
bool speaks_of_parts(const std::string& heading, const std::vector<Spelling>& values) {
  return heading.ends_with("split") || heading == "partition" || heading == "subset" ||
         std::ranges::any_of(values, [&](const Spelling& value) {
           const std::optional<ListPart> part = part_in_cell(word_of(value.cell));
           return part && (part == ListPart::training) == (value.rows == values[0].rows);
         });
}

void remove_column(ListTable& table, size_t column) {
  const auto remove = [&](std::vector<std::string>& cells) {
    if (column < cells.size()) cells.erase(cells.begin() + static_cast<ptrdiff_t>(column));
  };
  remove(table.header);
  for (Row& row : table.rows) remove(row.cells);
  --table.width;
  if (table.path_column > column) --table.path_column;
}

}  // namespace

RowParts::RowParts(ListTable& table, const Labelling& labelling) {
  constexpr size_t kPathLabelAndPart = 3;
  for (size_t column = 0; column < table.width && table.width >= kPathLabelAndPart; ++column) {
    const std::string heading = table.header.empty() ? "" : word_of(table.header[column]);
    if (column == table.path_column || is_label_word(heading) ||
        std::ranges::count(labelling.columns, heading, word_of) > 0)
      continue;
    std::vector<std::optional<ListPart>> parts = parts_in(table, column, heading);
    if (!divides(parts)) continue;
    parts_ = std::move(parts);
    for (size_t i = 0; i < parts_.size() && labelling.part != ListPart::all; ++i) {
      if (!parts_[i])
        faults.push_back(
            row_fault(table.list, table.rows[i],
                      fmt::format("its part in {} is unknown; write train, val or test",
                                  column_name(table, column))));
    }
    remove_column(table, column);
    return;
  }
}

ListTable RowParts::rows_of(const ListTable& table, ListPart part) const {
  if (part == ListPart::validation && std::ranges::count(parts_, part) == 0) part = ListPart::test;
  ListTable chosen{table.list, table.separator, table.header, {}, table.width, table.path_column};
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (parts_[i] == part) chosen.rows.push_back(table.rows[i]);
  }
  return chosen;
}

std::optional<UnreadParts> find_unread_parts(const ListTable& table, const Columns& labels) {
  std::optional<UnreadParts> found;
  for (size_t column = 0; column < table.width; ++column) {
    if (column == table.path_column || std::ranges::count(labels, column) > 0) continue;
    const std::vector<Spelling> values = few_values(table, column);
    if (values.size() < 2 || columns_agree(table, column, labels[0])) continue;
    const bool likely =
        speaks_of_parts(table.header.empty() ? "" : word_of(table.header[column]), values);
    if (found && !likely) continue;
    std::vector<std::string> cells(values.size());
    std::ranges::transform(values, cells.begin(), &Spelling::cell);
    found = {
        fmt::format("{}: {} holds \"{}\". If it parts the images for training and testing, write "
                    "train, val or test in it; if not, remove it",
                    table.list, column_name(table, column), fmt::join(cells, "\", \"")),
        likely};
    if (likely) break;
  }
  return found;
}

}  // namespace cortado::data
