#include "data/formats/lists/lists.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/lists/cells.hpp"
#include "data/formats/lists/label_columns.hpp"
#include "data/formats/lists/row_parts.hpp"
#include "data/formats/mistaken_files.hpp"
#include "data/outputs.hpp"
#include "data/unicode.hpp"

namespace cortado::data {
namespace {

// Finds the files that a list names.
class Locator {
 public:
  Locator(const std::filesystem::path& list, const Labelling& labelling, const FileKind& kind)
      : kind_(kind), roots_{labelling.root.value_or("")} {
    if (labelling.root) return;
    const std::string beside = list.has_parent_path() ? list.parent_path() / "" : "";
    const std::string stem = list.stem();
    for (const std::string& folder :
         std::vector<std::string>{"", stem + "/", stem + "_images/",
                                  stem.substr(0, stem.find('_')) + "/", "images/", "train/"})
      roots_.push_back(beside + folder);
  }

  bool exists(const std::string& path) const {
    return std::ranges::any_of(roots_, [&](const auto& root) { return is_file(at(root, path)); });
  }

  // Keeps the first of the roots that the most rows have their files in. The file of every row is
  // an input, whether or not it gets read.
  void settle(const ListTable& table) {
    constexpr size_t kRows = 32;
    const auto files_in = [&](const std::string& root) {
      int count = 0;
      for (size_t i = 0; i < table.rows.size(); i += table.rows.size() / kRows + 1)
        count += is_file(at(root, table.rows[i].cell(table.path_column)));
      return count;
    };
    roots_ = {std::ranges::max(roots_, {}, files_in)};
    for (const Row& row : table.rows) {
      const std::string& cell = row.cell(table.path_column);
      if (!cell.empty()) require_not_output(at(roots_[0], cell));
    }
  }

  std::string locate(const std::string& path) const {
    require(path_exists(roots_[0] + path) || (path.find(":\\") != 1 && !path.starts_with("\\\\")),
            "the path starts at a Windows drive or server; make the paths relative");
    return at(roots_[0], path);
  }

 private:
  static bool is_file(const std::string& path) {
    std::error_code ignored;
    return std::filesystem::is_regular_file(path, ignored);
  }

  // A list may have backslashes, and may leave the extensions out.
  std::string at(const std::string& root, std::string path) const {
    if (path.find('\\') != std::string::npos && !path_exists(root + path))
      std::ranges::replace(path, '\\', '/');
    path = root + path;
    if (kind_.has_extension(path) || path_exists(path)) return path;
    for (const char* extension : {".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".tif"}) {
      if (path_exists(path + extension)) return path + extension;
    }
    return path;
  }

  const FileKind& kind_;
  std::vector<std::string> roots_;
};

int parse_label(const std::string& cell) {
  const std::optional<int> label = whole_number(cell);
  require(label.has_value(), "a label must be one whole number, or a class's name");
  const size_t mark = cell.find_first_of(".,");
  require(label == 0 || mark == std::string::npos || cell.size() - mark != 4,
          "the label's mark may be for decimals or for thousands; write it without one");
  return *label;
}

// The names of classes or tags, which get their labels once all are known.
class NameBook {
 public:
  void add(const std::string& name) {
    if (labels_.contains(name)) return;
    require(!marks_missing(name), "its label is missing; fill it in, or remove the row");
    require(name.find('\n') == std::string::npos, "a quote is not closed");
    require(is_utf8(name), "the class's name is not UTF-8; save the list as \"CSV UTF-8\"");
    const std::string& other =
        spellings_.emplace(to_lower_ascii(name.substr(0, name.find_last_not_of('.') + 1)), name)
            .first->second;
    require(other == name || name.size() == 1,
            "the classes \"{}\" and \"{}\" differ only in case or a period; spell them alike, or "
            "further apart",
            other, name);
    labels_[name] = 0;
  }

  std::vector<std::string> close() {
    std::vector<std::string> names;
    for (auto& [name, label] : labels_) {
      label = static_cast<int>(names.size());
      names.push_back(name);
    }
    return names;
  }

  size_t size() const { return labels_.size(); }
  bool has(const std::string& name) const { return labels_.contains(name); }
  int label(const std::string& name) const { return labels_.at(name); }

 private:
  std::map<std::string, int> labels_;
  std::map<std::string, std::string> spellings_;
};

class ListReader {
 public:
  ListReader(ListTable table, LabelColumns labels, const Locator& locator)
      : table_(std::move(table)), labels_(std::move(labels)), locator_(locator) {}

  LabelledFiles read() {
    listed_.task = labels_.task;
    keep_rows([&](const Row& row) {
      require(!row.cell(table_.path_column).empty(), "expected a path and a label");
    });
    if (labels_.task == Task::classes) {
      read_classes();
    } else if (labels_.task == Task::numbers) {
      read_numbers();
    } else {
      labels_.flags ? read_flags() : read_tags();
    }
    return std::move(listed_);
  }

 private:
  const std::string& label_of(const Row& row) const { return row.cell(labels_.columns[0]); }
  std::string path_of(const Row& row) const {
    return locator_.locate(row.cell(table_.path_column));
  }

  // A row that `action` throws for becomes a fault, and is left out from then on.
  template <class Action>
  void keep_rows(const Action& action) {
    std::vector<Row> kept;
    for (Row& row : table_.rows) {
      try {
        action(row);
        kept.push_back(std::move(row));
      } catch (const Error& error) {
        listed_.faults.push_back(row_fault(table_.list, row, error.what()));
      }
    }
    table_.rows = std::move(kept);
  }

  void read_classes() {
    NameBook names;
    size_t numbered = 0;
    keep_rows([&](const Row& row) {
      require(!label_of(row).empty(), "expected a path and a label");
      looks_numeric(label_of(row)) ? void(++numbered) : names.add(to_nfc(label_of(row)));
    });
    // Digits and letters make one set of classes, but a word or two among numbers are slips.
    constexpr size_t kFewestNamesBesideNumbers = 3;
    const bool mixed = numbered > 0 && names.size() > 0 && names.size() < kFewestNamesBesideNumbers;
    const bool by_name = mixed ? 2 * numbered < table_.rows.size() : names.size() > 0;
    keep_rows([&](const Row& row) {
      const bool number = looks_numeric(label_of(row));
      require(!mixed || number != by_name,
              "the labels mix numbers and names; give every class a number, or every class a name");
      if (number && by_name) names.add(label_of(row));
    });
    if (by_name) listed_.class_names = names.close();
    keep_rows([&](const Row& row) {
      const int label = by_name ? names.label(to_nfc(label_of(row))) : parse_label(label_of(row));
      listed_.files.push_back({path_of(row), label});
    });
  }

  // Without a header, the columns go by their places.
  void name_columns() {
    for (const size_t column : labels_.columns) {
      const std::string name = table_.header.empty() ? std::to_string(listed_.class_names.size())
                                                     : to_nfc(table_.header[column]);
      require(is_utf8(name), "{}: its header is not UTF-8; save it as \"CSV UTF-8\"", table_.list);
      require(!name.empty() && std::ranges::count(listed_.class_names, name) == 0,
              "{}: column {} needs a heading of its own", table_.list, column + 1);
      listed_.class_names.push_back(name);
    }
  }

  void read_numbers() {
    name_columns();
    const NumberReader reader(table_, labels_.columns);
    keep_rows([&](const Row& row) {
      std::vector<float> numbers;
      for (const size_t column : labels_.columns) numbers.push_back(reader.read(row, column));
      listed_.files.push_back({path_of(row)});
      listed_.numbers.push_back(std::move(numbers));
    });
  }

  // An empty cell means no, unless other cells say so in words.
  void read_flags() {
    name_columns();
    const bool says_no = std::ranges::any_of(table_.rows, [&](const Row& row) {
      return std::ranges::any_of(labels_.columns,
                                 [&](size_t column) { return flag_in(row.cell(column)) == false; });
    });
    keep_rows([&](const Row& row) {
      std::vector<int> tags;
      for (int tag = 0; tag < std::ssize(labels_.columns); ++tag) {
        const std::string& cell = row.cell(labels_.columns[tag]);
        const std::optional<bool> flag = flag_in(cell);
        require(flag.has_value() || (cell.empty() && !says_no),
                "\"{}\" must be 1 or 0, unless the task is NUMBERS", listed_.class_names[tag]);
        if (flag == true) tags.push_back(tag);
      }
      listed_.files.push_back({path_of(row)});
      listed_.tags.push_back(std::move(tags));
    });
  }

  // The rows of one file are joined.
  void read_tags() {
    const char separator = tag_separator(table_, labels_.columns[0]);
    NameBook names;
    keep_rows([&](const Row& row) {
      for (const std::string& tag : tags_in(label_of(row), separator)) names.add(tag);
    });
    keep_rows([&](const Row& row) {
      for (const std::string& tag : tags_in(label_of(row), separator)) {
        const std::vector<std::string> words = tags_in(tag, ' ');
        require(words.size() == 1 ||
                    !std::ranges::all_of(words, [&](auto& word) { return names.has(word); }),
                "\"{}\" seems to be several tags; part them with '{}', as other rows do", tag,
                separator);
      }
    });
    listed_.class_names = names.close();
    std::map<std::string, size_t> places;
    keep_rows([&](const Row& row) {
      const auto [place, is_new] = places.emplace(path_of(row), places.size());
      if (is_new) {
        listed_.files.push_back({place->first});
        listed_.tags.emplace_back();
      }
      std::vector<int>& tags = listed_.tags[place->second];
      for (const std::string& tag : tags_in(label_of(row), separator)) {
        if (std::ranges::count(tags, names.label(tag)) == 0) tags.push_back(names.label(tag));
      }
    });
  }

  ListTable table_;
  const LabelColumns labels_;
  const Locator& locator_;
  LabelledFiles listed_;
};

// Gives every record the wanted targets in their order. A set may lack a tag, but no number.
void arrange_targets(const std::string& list, const std::vector<std::string>& wanted, bool by_place,
                     LabelledFiles& listed) {
  std::vector<std::string> own = std::exchange(listed.class_names, wanted);
  if (by_place && own.size() == wanted.size()) return;
  std::map<std::string, int> labels;
  for (int i = 0; i < std::ssize(wanted); ++i) labels.emplace(to_nfc(wanted[i]), i);
  for (std::string& name : own) {
    if (labels.contains(name)) continue;
    const auto alike = std::ranges::find(wanted, to_lower_ascii(name), to_lower_ascii);
    if (alike != wanted.end()) name = to_nfc(*alike);
  }
  if (listed.task == Task::numbers) {
    std::vector<size_t> places;
    for (const std::string& name : wanted) {
      places.push_back(std::ranges::find(own, to_nfc(name)) - own.begin());
      require(places.back() < own.size(), "{} has no column \"{}\", which the net is trained on",
              list, name);
    }
    for (std::vector<float>& numbers : listed.numbers) {
      const std::vector<float> given = std::exchange(numbers, {});
      for (const size_t place : places) numbers.push_back(given[place]);
    }
    return;
  }
  for (const std::string& name : own) {
    if (labels.contains(name)) continue;
    listed.faults.push_back(fmt::format(
        "{}: \"{}\" is not one of the {} tags that the net is trained on; rename or remove it",
        list, name, wanted.size()));
  }
  for (std::vector<int>& tags : listed.tags) {
    std::erase_if(tags, [&](int tag) { return !labels.contains(own[tag]); });
    for (int& tag : tags) tag = labels.at(own[tag]);
  }
}

bool has_labels(const ListTable& table, const Columns& columns) {
  return std::ranges::any_of(table.rows, [&](const Row& row) {
    return std::ranges::any_of(columns, [&](size_t column) {
      return !row.cell(column).empty() && !marks_missing(row.cell(column));
    });
  });
}

void name_by_numbers(LabelledFiles& listed) {
  if (listed.task != Task::classes || !listed.class_names.empty()) return;
  NameBook names;
  for (const LabelledFile& file : listed.files) names.add(std::to_string(file.label));
  listed.class_names = names.close();
  for (LabelledFile& file : listed.files) file.label = names.label(std::to_string(file.label));
}

}  // namespace

LabelledFiles read_list(const std::string& list, const Labelling& labelling, const FileKind& kind) {
  LabelledFiles listed = naming_mistakes(list, [&] {
    const std::string text = read_text(list);
    Locator locator(list, labelling, kind);
    const auto exists = [&](const std::string& path) { return locator.exists(path); };
    ListTable table = find_table(list, text, exists, kind);
    locator.settle(table);
    const RowParts parts(table, labelling);
    // Training's rows tell the labels' columns for all, since a test's may be few, or left empty.
    const ListTable training = parts.rows_of(table, ListPart::training);
    const LabelColumns labels =
        find_label_columns(training.rows.empty() ? table : training, labelling, kind);
    const bool has_validation =
        has_labels(parts.rows_of(table, ListPart::validation), labels.columns);
    std::optional<UnreadParts> unread;
    if (labelling.part != ListPart::all) {
      if (parts.found()) {
        table = parts.rows_of(table, labelling.part);
      } else {
        unread = find_unread_parts(table, labels.columns);
      }
    }
    require(!table.rows.empty(),
            "{} has no rows for {}; add some, or set `part: ALL` in source_param", list,
            labelling.part == ListPart::training ? "training" : "a test");
    const bool by_place = table.header.empty() && (labels.flags || labels.task == Task::numbers);
    LabelledFiles read = ListReader(std::move(table), labels, locator).read();
    read.parted = parts.found();
    read.has_validation = has_validation;
    read.faults.insert(read.faults.end(), parts.faults.begin(), parts.faults.end());
    if (unread) (unread->likely ? read.faults.emplace_back() : read.doubt) = unread->message;
    if (labelling.numbers_are_names) name_by_numbers(read);
    if (read.task != Task::classes && !labelling.targets.empty())
      arrange_targets(list, labelling.targets, by_place, read);
    require(read.task != Task::tags || !read.class_names.empty(), "{} lists no tags", list);
    return read;
  });
  if (!listed.faults.empty()) refuse_mistaken_file(list);
  return listed;
}

std::vector<std::string> listed_paths(const std::string& list, const FileKind& kind) {
  return naming_mistakes(list, [&] {
    const std::string text = read_text(list);
    Locator locator(list, {}, kind);
    const auto exists = [&](const std::string& path) { return locator.exists(path); };
    const ListTable table = find_table_of_paths(list, text, exists, kind);
    locator.settle(table);
    std::vector<std::string> paths;
    std::set<std::string> seen;
    for (const Row& row : table.rows) {
      const std::string& cell = row.cell(table.path_column);
      if (!cell.empty() && seen.insert(cell).second)
        paths.push_back(within(list, [&] { return locator.locate(cell); }));
    }
    return paths;
  });
}

}  // namespace cortado::data
