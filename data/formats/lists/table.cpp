#include "data/formats/lists/table.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <numeric>
#include <span>
#include <tuple>

#include "cortado/require.hpp"
#include "data/unicode.hpp"

namespace cortado::data {
namespace {

using Cells = std::vector<std::string>;

// Caffe's form, in which a path may hold anything.
constexpr char kLastBlank = '\0';

std::vector<Row> split(std::string_view text, char separator) {
  if (separator != kLastBlank) return parse_csv(text, separator);
  std::vector<Row> rows;
  for (int number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find('\n'), text.size() - 1) + 1;
    const std::string_view line = trimmed(text.substr(0, end));
    text.remove_prefix(end);
    if (line.empty()) continue;
    const size_t gap = line.find_last_of(" \t");
    rows.push_back({number, line, {std::string(trimmed(line.substr(0, gap)))}});
    if (gap != std::string_view::npos) rows.back().cells.emplace_back(line.substr(gap + 1));
  }
  return rows;
}

bool names_a_file(const Row& row, const FileKind& kind) {
  return std::ranges::any_of(row.cells, [&](const auto& cell) { return kind.has_extension(cell); });
}

// Anywhere in the text, as in a record that was parted wrongly.
bool mentions_a_file(std::string_view text, const FileKind& kind) {
  for (size_t dot = 0; (dot = text.find('.', dot + 1)) != std::string_view::npos;) {
    const size_t end = text.find_first_of(" \t\n,;|\"", dot);
    const bool has_stem = text[dot - 1] != ' ' && text[dot - 1] != '*';
    if (has_stem && kind.has_extension(text.substr(dot, end - dot))) return true;
  }
  return false;
}

// The one that best parts files' names from the rest, or else parts the most rows.
char choose_separator(std::string_view text, const FileKind& kind) {
  constexpr size_t kSampleBytes = size_t{256} << 10;
  if (text.size() > kSampleBytes) text = text.substr(0, text.rfind('\n', kSampleBytes));
  char best = kLastBlank;
  std::pair<int, int> best_score;
  for (const char separator : {'\t', ';', ',', '|', kLastBlank, ' '}) {
    std::pair<int, int> score;
    for (const Row& row : split(text, separator)) {
      if (row.cells.size() < 2) continue;
      names_a_file(row, kind) ? ++score.first : ++score.second;
    }
    // Titles and headers must not outvote the records.
    if (score.first > 0) score.second = 0;
    if (score > best_score) std::tie(best, best_score) = std::tie(separator, score);
  }
  return best;
}

class TableFinder {
 public:
  TableFinder(const std::string& list, std::vector<Row> rows, const Exists& exists,
              const FileKind& kind)
      : list_(list), exists_(exists), kind_(kind), rows_(std::move(rows)) {}

  ListTable find(char separator) {
    take_header();
    width_ = std::max(header_.size(), rows_[0].cells.size());
    const size_t path = path_column();
    for (const Row& row : rows_) {
      for (const std::string& cell : row.cells) {
        if (cell.find('\n') != std::string::npos && mentions_a_file(cell, kind_)) {
          refuse(row, "a quote is not closed");
        }
      }
      if (row.cells.size() > width_) {
        refuse(row,
               "it has more columns than the rows above; put quotes around a cell that holds the "
               "separator");
      }
    }
    return {list_, separator, std::move(header_), std::move(rows_), width_, path};
  }

 private:
  [[noreturn]] void refuse(const Row& row, const std::string& cause) const {
    throw Error(row_fault(list_, row, cause));
  }

  bool exists(std::string path) const {
    std::ranges::replace(path, '\\', '/');
    return exists_(path);
  }

  // For a row whose file has no extension of the kind.
  bool may_be_record(const Row& row) const {
    const Cells& cells = row.cells;
    if (std::ranges::any_of(cells, [&](const auto& cell) { return exists(cell); })) return true;
    const auto is_heading = [](const std::string& cell) {
      return cell.find_first_of("/\\0123456789") == std::string::npos &&
             (is_label_word(word_of(cell)) || is_path_word(word_of(cell)));
    };
    const auto is_value = [](const std::string& cell) {
      return looks_numeric(cell) || cell.find_first_of("/\\") != std::string::npos;
    };
    // pandas heads columns that have no names with 0, 1 and so on.
    const auto is_column_number = [](const std::string& cell) {
      return cell.empty() || (cell.size() == 1 && looks_numeric(cell));
    };
    if (cells.size() < 2 || cells[0].starts_with('#')) return false;
    if (std::ranges::all_of(cells, is_column_number)) return false;
    if (looks_numeric(cells.back())) return true;
    return std::ranges::any_of(cells, is_value) && std::ranges::none_of(cells, is_heading);
  }

  // Drops the titles, the header, its repeats, comments and totals.
  void take_header() {
    auto first = std::ranges::find_if(rows_, [&](auto& row) { return names_a_file(row, kind_); });
    if (first == rows_.end()) {
      first = std::ranges::find_if(rows_, [&](auto& row) { return may_be_record(row); });
      if (first == rows_.end()) {
        refuse(rows_.back(), "no row has a label and a path with its extension");
      }
    }
    while (first != rows_.begin() && may_be_record(first[-1])) --first;
    if (first != rows_.begin() && first[-1].cells.size() >= 2) header_ = first[-1].cells;
    for (const Row& row : std::span(rows_.begin(), first)) {
      if (!row.text.starts_with('#') && mentions_a_file(row.text, kind_)) {
        refuse(row, "it names a file, but its columns are not parted like those of the rows below");
      }
    }
    rows_.erase(rows_.begin(), first);
    const Row* last = &rows_.back();
    std::erase_if(rows_, [&](const Row& row) {
      const std::string start = word_of(row.cells[0]);
      const bool total = (start == "total" || start == "sum") && &row == last &&
                         !names_a_file(row, kind_) && !exists(row.cells[0]);
      return row.cells == header_ || total || (row.text.starts_with("# ") && !exists(row.cells[0]));
    });
    require(!rows_.empty(), "{} lists no {}", list_, kind_.plural);
    // R's write.table gives its row names no heading.
    const Cells& cells = rows_[0].cells;
    if (!header_.empty() && cells.size() == header_.size() + 1 && looks_numeric(cells[0])) {
      header_.insert(header_.begin(), "");
    }
    if (header_.size() < cells.size()) header_.clear();
  }

  std::string word(size_t column) const { return header_.empty() ? "?" : word_of(header_[column]); }

  size_t path_column() const {
    const Row& row = rows_[0];
    Columns columns(width_);
    std::iota(columns.begin(), columns.end(), 0);
    if (columns.size() > 1) {
      const bool named =
          prefer(columns, [&](size_t c) { return kind_.has_extension(row.cell(c)); });
      const bool found = prefer(columns, [&](size_t c) { return exists(row.cell(c)); });
      prefer(columns, [&](size_t c) { return is_path_word(word(c)); });
      prefer(columns, [&](size_t c) { return word(c) == "path"; });
      if (columns.size() > 1 && (named || found || width_ > 2)) {
        refuse(row, "cannot tell which column holds the paths; name it \"path\" in a header");
      }
    }
    return columns[0];
  }

  const std::string& list_;
  const Exists& exists_;
  const FileKind& kind_;
  std::vector<Row> rows_;
  Cells header_;  // empty, or as wide as the table
  size_t width_ = 0;
};

}  // namespace

bool looks_numeric(std::string_view cell) {
  const std::string plain = with_plain_blanks(cell);
  cell = plain;
  if (cell.starts_with('-') || cell.starts_with('+')) cell.remove_prefix(1);
  for (const char* exponent : {"e+", "E+", "e-", "E-"}) cell = cell.substr(0, cell.find(exponent));
  return cell.find_first_of("0123456789") != std::string_view::npos &&
         cell.find_first_not_of("0123456789.,;' ") == std::string_view::npos;
}

std::string word_of(const std::string& heading) {
  std::string word = to_lower_ascii(heading);
  std::erase_if(word, [](uint8_t letter) { return letter < 128 && std::isalnum(letter) == 0; });
  return word;
}

bool is_label_word(const std::string& word) {
  for (const std::string stem : {"label", "class", "target", "category", "species", "y"}) {
    for (const char* end : {"", "s", "es", "id", "idx", "index", "name", "no", "num", "number"}) {
      if (word == stem + end) return true;
    }
  }
  return false;
}

bool is_path_word(const std::string& word) {
  return std::ranges::any_of(std::array{"path", "file", "image", "img"},
                             [&](const char* stem) { return word.starts_with(stem); });
}

std::string row_fault(const std::string& list, const Row& row, std::string_view cause) {
  return fmt::format("{}:{}: \"{:.200}\": {}", list, row.line, row.text, cause);
}

ListTable find_table(const std::string& list, std::string_view text, const Exists& exists,
                     const FileKind& kind) {
  const char separator = within(list, [&] { return choose_separator(text, kind); });
  std::vector<Row> rows = within(list, [&] { return split(text, separator); });
  require(!rows.empty(), "{} lists no {}", list, kind.plural);
  return TableFinder(list, std::move(rows), exists, kind).find(separator);
}

ListTable find_table_of_paths(const std::string& list, std::string_view text, const Exists& exists,
                              const FileKind& kind) {
  constexpr char kNoSeparator = '\x1f';
  std::vector<Row> lines = within(list, [&] { return parse_csv(text, kNoSeparator); });
  const auto is_file = [&](const Row& line) { return exists(line.cells[0]); };
  if (std::ranges::none_of(lines, is_file)) return find_table(list, text, exists, kind);
  const auto is_record = [&](const Row& line) {
    return mentions_a_file(line.text, kind) || is_file(line);
  };
  lines.erase(lines.begin(), std::ranges::find_if(lines, is_record));
  return {.list = list, .rows = std::move(lines), .width = 1};
}

bool columns_agree(const ListTable& table, size_t first, size_t second) {
  std::map<std::string_view, std::string_view> forth, back;
  return std::ranges::all_of(table.rows, [&](const Row& row) {
    const std::string_view a = row.cell(first), b = row.cell(second);
    return forth.emplace(a, b).first->second == b && back.emplace(b, a).first->second == a;
  });
}

}  // namespace cortado::data
