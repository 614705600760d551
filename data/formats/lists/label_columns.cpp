#include "data/formats/lists/label_columns.hpp"

#include <map>
#include <set>

#include "cortado/require.hpp"
#include "data/formats/lists/cells.hpp"

namespace cortado::data {
namespace {

using Words = std::set<std::string>;

// The names that pandas and R give to row numbers, and those of other columns that hold no label.
bool is_bookkeeping(const std::string& word) {
  static const Words words = {"", "index", "row", "fold", "split", "set"};
  return words.contains(word) || word.starts_with("unnamed");
}

// These may be numbers to regress, but are never classes.
bool is_measure(const std::string& word) {
  static const Words words = {"x", "width", "height", "weight"};
  return words.contains(word);
}

bool is_quantity(const std::string& word) {
  static const Words words = {"age",   "amount", "angle", "cost", "count",
                              "price", "score",  "value", "year"};
  return words.contains(word) || is_measure(word);
}

bool is_tag_word(const std::string& word) {
  static const Words words = {"tag", "tags", "genres", "keywords", "attributes"};
  return words.contains(word);
}

class ColumnFinder {
 public:
  ColumnFinder(const ListTable& table, const Labelling& labelling)
      : table_(table), rows_(table.rows), asked_(labelling.task) {}

  LabelColumns named(const std::vector<std::string>& headings) const {
    Columns columns;
    for (const std::string& heading : headings) {
      Columns found = all();
      const bool known = prefer(found, [&](size_t c) { return word(c) == word_of(heading); });
      require(known, "{} has no column \"{}\"; name one as its header does", table_.list, heading);
      prefer(found, [&](size_t c) { return table_.header[c] == heading; });
      columns.push_back(found[0]);
    }
    return with_task(columns);
  }

  LabelColumns find(const FileKind& kind) const {
    Columns columns = all();
    std::erase_if(columns, [&](size_t c) {
      const std::string& first = rows_[0].cell(c);
      const bool numbers_rows = word(c) == "x" && c == 0 && (counts_rows(c) || !has(all(), "y"));
      return c == table_.path_column || kind.has_extension(first) || numbers_rows ||
             (is_bookkeeping(word(c)) && (c == 0 || !word(c).empty() || first.empty()));
    });
    if (columns.empty()) refuse("expected a path and a label, but no column holds labels");
    if (asked_ == Task::numbers) prefer(columns, [&](size_t c) { return is_numeric(c); });
    if (asked_ != Task::classes && asked_ != Task::numbers && !has(columns, "label") &&
        prefer(columns, [&](size_t c) { return is_tag_word(word(c)); }))
      return with_task(columns);

    const bool point = has(columns, "x") && has(columns, "y") && asked_ != Task::classes;
    if (prefer(columns,
               [&](size_t c) { return is_label_word(word(c)) && !(point && word(c) == "y"); })) {
      prefer(columns, [&](size_t c) { return word(c) == "label"; });
      // A class's number beside its name.
      if (columns.size() == 2 && columns_agree(table_, columns[0], columns[1]))
        prefer(columns, [&](size_t c) { return looks_numeric(rows_[0].cell(c)); });
      if (columns.size() > 1 && !asked_) refuse_ambiguous();
      return with_task(columns);
    }
    prefer(columns, [&](size_t c) { return !identifies_rows(c); });
    prefer(columns, [&](size_t c) { return !is_remark(c); });
    // An image's own size is no target.
    if (has(columns, "width") && has(columns, "height") && !point)
      prefer(columns, [&](size_t c) { return word(c) != "width" && word(c) != "height"; });
    if (columns.size() > 1 && asked_ != Task::classes && are_flags(columns))
      return with_task(columns);

    Columns plain = columns;
    if (!point) prefer(plain, [&](size_t c) { return !is_measure(word(c)); });
    Columns filled = plain;
    prefer(filled, [&](size_t c) { return !rows_[0].cell(c).empty(); });
    const LabelColumns found = with_task(are_numeric(plain) ? plain : filled);
    if (found.task == Task::classes && is_measure(word(found.columns[0])))
      refuse("expected a path and a label, but no column holds labels");
    return found.task == Task::numbers && are_numeric(columns)
               ? LabelColumns{Task::numbers, columns}
               : found;
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const {
    throw Error(row_fault(table_.list, rows_[0], cause));
  }
  [[noreturn]] void refuse_ambiguous() const {
    refuse(
        "cannot tell which column holds the labels; name it, and no other, \"label\" in a header, "
        "or choose it with fit's -column or a `column` of source_param");
  }

  Columns all() const {
    Columns columns;
    for (size_t c = 0; c < table_.width; ++c) columns.push_back(c);
    return columns;
  }
  std::string word(size_t c) const {
    return table_.header.empty() ? "?" : word_of(table_.header[c]);
  }
  bool has(const Columns& columns, const char* wanted) const {
    return std::ranges::any_of(columns, [&](size_t c) { return word(c) == wanted; });
  }
  // Whether most of the column's cells that are not empty pass the test. The rest are then slips.
  template <class Test>
  bool mostly(size_t c, const Test& test) const {
    int64_t lead = 0;
    for (const Row& row : rows_) {
      if (!row.cell(c).empty()) lead += test(row.cell(c)) ? 1 : -1;
    }
    return lead > 0;
  }
  template <class Test>
  int64_t count(size_t c, const Test& test) const {
    return std::ranges::count_if(rows_, [&](const Row& row) { return test(row.cell(c)); });
  }

  bool is_numeric(size_t c) const {
    return mostly(c, [](const std::string& cell) { return looks_numeric(amount_in(cell).number); });
  }
  bool are_numeric(const Columns& columns) const {
    return std::ranges::all_of(columns, [&](size_t c) { return is_numeric(c); });
  }
  // Whether so few odd cells are slips, to be named as such, rather than signs of another task.
  bool are_slips(int64_t odd, size_t columns = 1) const {
    constexpr int64_t kFewestCells = 10, kCellsForOne = 50;
    const int64_t cells = std::ssize(rows_) * static_cast<int64_t>(columns);
    return odd <= (cells < kFewestCells ? 0 : 1 + cells / kCellsForOne);
  }
  bool has_fractions(size_t c) const {
    return !are_slips(count(c, [](const std::string& amount) {
      const std::string cell = amount_in(amount).number;
      return looks_numeric(cell) && cell.find_first_of(".,") != std::string::npos &&
             !whole_number(cell);
    }));
  }
  bool are_flags(const Columns& columns) const {
    int64_t odd = 0, filled = 0;
    for (const size_t c : columns) {
      odd += count(c, [](const std::string& cell) {
        return !cell.empty() && !marks_missing(cell) && !flag_in(cell).has_value();
      });
      filled += count(c, [](const std::string& cell) { return flag_in(cell).has_value(); }) > 0;
    }
    // A column that nobody filled in does not make tags of a column of classes.
    return filled > 1 && are_slips(odd, columns.size());
  }
  // Notes, or one word on every row.
  bool is_remark(size_t c) const {
    static const Words words = {"comment", "comments", "description", "note",
                                "notes",   "source",   "url"};
    const std::string& first = rows_[0].cell(c);
    const bool constant =
        rows_.size() > 2 && count(c, [&](const std::string& cell) { return cell != first; }) == 0;
    return words.contains(word(c)) ||
           (constant && !first.empty() && !looks_numeric(first) && !flag_in(first).has_value());
  }

  bool counts_rows(size_t c) const {
    const size_t start = rows_[0].cell(c) == "1";
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (rows_[i].cell(c) != std::to_string(start + i)) return false;
    }
    return true;
  }
  bool identifies_rows(size_t c) const {
    if (word(c) == "id" || is_path_word(word(c)))
      return columns_agree(table_, c, table_.path_column);
    return c == 0 && counts_rows(c);
  }

  // A class's name may hold blanks and commas too. But tags combine, into more cells than words.
  bool lists_tags(size_t c) const {
    if (is_tag_word(word(c))) return true;
    const char separator = tag_separator(table_, c);
    if (separator == ',' && is_numeric(c)) return false;
    std::set<std::string_view> cells;
    std::set<std::string> tags;
    std::map<std::string_view, std::string_view> labels;  // by path
    size_t parts = 0, relabelled = 0;
    for (const Row& row : rows_) {
      const std::string& cell = row.cell(c);
      if (cell.starts_with('[') && cell.ends_with(']')) return true;
      relabelled += labels.emplace(row.cell(table_.path_column), cell).first->second != cell;
      if (cell.empty() || !cells.insert(cell).second) continue;
      for (std::string& tag : tags_in(cell, separator)) {
        tags.insert(std::move(tag));
        ++parts;
      }
    }
    const bool shares_words = parts > tags.size();
    const bool says_so = separator == '|' || separator == ';' || word(c) == "labels";
    // Or each of a file's tags has a row of its own.
    const bool long_form = !is_numeric(c) && relabelled * 10 > labels.size();
    return (parts > cells.size() && cells.size() > tags.size()) || (says_so && shares_words) ||
           long_form;
  }

  // For whole numbers: whether they measure something, rather than number classes.
  bool is_measured(size_t c) const {
    constexpr size_t kFewestValues = 20;
    if (mostly(c, [](const std::string& cell) { return cell.ends_with('%'); })) return true;
    const std::string unit = amount_in(rows_[0].cell(c)).unit;
    const bool has_unit = !unit.empty() && mostly(c, [&](const std::string& cell) {
      return amount_in(cell).unit == unit;
    });
    if (!has_unit && (table_.header.empty() || is_label_word(word(c)) || word(c).ends_with("id")))
      return false;
    std::set<std::string_view> values;
    for (const Row& row : rows_) values.insert(row.cell(c));
    return is_quantity(word(c)) ||
           (values.size() > kFewestValues && 3 * values.size() > rows_.size());
  }

  LabelColumns with_task(const Columns& columns) const {
    const size_t first = columns[0];
    if (columns.size() == 1) {
      const auto is_flag = [](const std::string& cell) { return flag_in(cell).has_value(); };
      if (asked_) {
        const bool lists = is_tag_word(word(first)) || is_label_word(word(first));
        return {*asked_, columns, asked_ == Task::tags && !lists && mostly(first, is_flag)};
      }
      if (lists_tags(first)) return {Task::tags, columns};
      const bool numbers = is_numeric(first) && (has_fractions(first) || is_measured(first));
      return {numbers ? Task::numbers : Task::classes, columns};
    }
    if (asked_ == Task::numbers) return {Task::numbers, columns};
    if (asked_ == Task::classes) refuse_ambiguous();
    if (asked_ == Task::tags || are_flags(columns)) return {Task::tags, columns, /*flags=*/true};
    const bool fractions = std::ranges::any_of(columns, [&](size_t c) { return has_fractions(c); });
    if (!are_numeric(columns) || (table_.header.empty() && !fractions) || has(columns, "id"))
      refuse_ambiguous();
    return {Task::numbers, columns};
  }

  const ListTable& table_;
  const std::vector<Row>& rows_;
  const std::optional<Task> asked_;
};

}  // namespace

LabelColumns find_label_columns(const ListTable& table, const Labelling& labelling,
                                const FileKind& kind) {
  require(labelling.task != Task::masks,
          "{} is a list, but masks come from a folder that holds images/ and masks/", table.list);
  const ColumnFinder finder(table, labelling);
  return labelling.columns.empty() ? finder.find(kind) : finder.named(labelling.columns);
}

}  // namespace cortado::data
