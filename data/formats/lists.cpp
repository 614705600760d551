#include "data/formats/lists.hpp"

#include <algorithm>
#include <charconv>
#include <climits>
#include <cmath>
#include <map>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/list_table.hpp"
#include "data/formats/mistaken_files.hpp"
#include "data/unicode.hpp"

namespace cortado::data {
namespace {

// Also as a column of floats is written, such as 3.0, 3,0 or 1e+05.
int parse_label(std::string cell) {
  std::ranges::replace(cell, ',', '.');
  const size_t mark = cell.find('.');
  double value = 0;
  const char* end = cell.data() + cell.size();
  const auto parsed = std::from_chars(cell.data() + cell.starts_with('+'), end, value);
  require(parsed.ec == std::errc() && parsed.ptr == end && value == std::floor(value) &&
              std::abs(value) <= INT_MAX,
          "a label must be one whole number, or a class's name");
  require(value == 0 || mark == std::string::npos || cell.size() - mark != 4,
          "the label's mark may be for decimals or for thousands; write it without one");
  return static_cast<int>(value);
}

void check_name(const std::string& name) {
  static const std::set<std::string> missing = {"NA",  "N/A",  "n/a",  "<NA>", "NaN",
                                                "nan", "NULL", "null", "?"};
  const bool formula_error =
      name.starts_with('#') && name.find_first_of("!?/") != std::string::npos;
  require(!missing.contains(name) && !formula_error,
          "its label is missing; fill it in, or remove the row");
  require(name.find('\n') == std::string::npos, "a quote is not closed");
  require(is_utf8(name), "the class's name is not UTF-8; save the list as \"CSV UTF-8\"");
}

std::string local_path(std::string path, const std::string& root) {
  if (path.find('\\') == std::string::npos || path_exists(root + path)) return path;
  require(path.find(":\\") != 1 && !path.starts_with("\\\\"),
          "the path starts at a Windows drive or server; make the paths relative");
  std::ranges::replace(path, '\\', '/');
  return path;
}

class ListReader {
 public:
  ListReader(const std::string& list, ListTable table) : list_(list), table_(std::move(table)) {}

  LabelledFiles read(const std::string& root) const {
    const std::map<std::string, int> labels = class_labels();
    LabelledFiles listed;
    for (const auto& [name, label] : labels) listed.class_names.push_back(name);
    for (const Row& row : table_.rows) {
      at(row, [&] {
        listed.files.push_back(
            {local_path(row.cells[table_.path_column], root),
             labels.empty() ? parse_label(label_of(row)) : labels.at(to_nfc(label_of(row)))});
      });
    }
    return listed;
  }

 private:
  const std::string& label_of(const Row& row) const { return row.cells[table_.label_column]; }

  template <class Action>
  void at(const Row& row, const Action& action) const {
    try {
      action();
    } catch (const Error& error) {
      fail("{}:{}: \"{:.200}\": {}", list_, row.line, row.text, error.what());
    }
  }

  // Empty if the labels are numbers.
  std::map<std::string, int> class_labels() const {
    std::map<std::string, int> labels;
    std::map<std::string, std::string> spellings;
    std::vector<const Row*> numbered, named;
    for (const Row& row : table_.rows) {
      const bool number = looks_numeric(label_of(row));
      (number ? numbered : named).push_back(&row);
      const std::string name = number ? "" : to_nfc(label_of(row));
      if (number || !labels.emplace(name, 0).second) continue;
      at(row, [&] {
        check_name(name);
        const std::string& other =
            spellings.emplace(to_lower_ascii(name.substr(0, name.find_last_not_of('.') + 1)), name)
                .first->second;
        require(other == name || name.size() == 1,
                "the classes \"{}\" and \"{}\" differ only in case or a period; spell them alike, "
                "or further apart",
                other, name);
      });
    }
    if (named.empty()) return {};
    // Digits and letters make one set of classes, but a word or two among numbers are slips.
    constexpr size_t kFewestNamesBesideNumbers = 3;
    if (!numbered.empty() && labels.size() < kFewestNamesBesideNumbers) {
      at(*(numbered.size() < named.size() ? numbered : named)[0], [] {
        fail("the labels mix numbers and names; give every class a number, or every class a name");
      });
    }
    for (const Row* row : numbered) labels.emplace(label_of(*row), 0);
    int next = 0;
    for (auto& [name, label] : labels) label = next++;
    return labels;
  }

  const std::string& list_;
  ListTable table_;
};

}  // namespace

LabelledFiles read_list(const std::string& list, const std::string& root, const FileKind& kind) {
  const std::string text = naming_mistakes(list, [&] { return read_text(list); });
  const auto read = [&] { return ListReader(list, find_table(list, text, root, kind)).read(root); };
  return naming_mistakes(list, read);
}

}  // namespace cortado::data
