// Tells which columns of a list hold its labels, and of what kind they are.
#pragma once

#include "data/formats/labelling.hpp"
#include "data/formats/lists/table.hpp"

namespace cortado::data {

struct LabelColumns {
  Task task = Task::classes;
  Columns columns;
  bool flags = false;  // each column is a tag; else the one column lists them
};

// Throws if that cannot be told.
LabelColumns find_label_columns(const ListTable& table, const Labelling& labelling,
                                const FileKind& kind);

}  // namespace cortado::data
