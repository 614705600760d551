// Parts of a data set.
#pragma once

#include <map>

#include "data/formats/dataset.hpp"

namespace cortado::data {

std::unique_ptr<Dataset> subset(std::unique_ptr<Dataset> whole, std::vector<int64_t> indices);

// Dataset::file() of each record.
std::vector<std::string> files_of(const Dataset& set);
// The indices of the records, by their Dataset::stratum().
std::map<int, std::vector<int64_t>> records_by_stratum(const Dataset& set);

struct Split {
  std::vector<int64_t> training, held_out;  // indices, in order
};

// Holds out this share of each stratum, but never the whole of a class. Copies of a file stay on
// one side. The result depends only on the set and the seed. Throws if nothing can be held out.
Split hold_out(const Dataset& set, double share, uint64_t seed);

// Of these records, in any order and place: each file's name, size and first bytes, or the first
// pixels of a record that is no file.
uint64_t fingerprint_of(const Dataset& set, const std::vector<int64_t>& indices);

}  // namespace cortado::data
