// A list's column that puts each row into training, validation or the test.
#pragma once

#include "data/formats/labelling.hpp"
#include "data/formats/lists/table.hpp"

namespace cortado::data {

class RowParts {
 public:
  // Takes that column out of the table, if there is one and it is not asked for as labels.
  RowParts(ListTable& table, const Labelling& labelling);

  bool found() const { return !parts_.empty(); }
  // A copy with only the rows that the column puts in this part. Validation takes the test's if it
  // has none of its own.
  ListTable rows_of(const ListTable& table, ListPart part) const;

  std::vector<std::string> faults;  // the rows whose part cannot be told

 private:
  std::vector<std::optional<ListPart>> parts_;  // by row
};

// A column that is not read, and has so few values that it may be meant to part the rows.
struct UnreadParts {
  std::string message;  // names the column and the cure
  bool likely = false;  // its heading or one of its values says so
};
// `labels` are the columns that are read. A likely one comes first.
std::optional<UnreadParts> find_unread_parts(const ListTable& table, const Columns& labels);

}  // namespace cortado::data
