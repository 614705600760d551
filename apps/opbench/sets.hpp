// The named sets of problems.
#pragma once

#include <string>
#include <vector>

#include "cortado/problem.hpp"

namespace cortado::opbench {

// One problem to measure.
struct Entry {
  std::string set;
  std::string name;
  std::string line;
  int count = 1;             // how many of the net's layers have this shape
  bool first_layer = false;  // it reads the net's input
};

struct SetOptions {
  DataType type = DataType::bf16;
  Math math = Math::exact;
  int64_t batch = 0;  // 0 for the set's own
  // Of the random set.
  uint64_t seed = 1;
  int layers = 100;
};

std::vector<std::string> set_names();
// Every pass of every layer, except that a net's first layer has no data gradient.
std::vector<Entry> list_set(const std::string& name, const SetOptions& options);

// In sequence_sets.cpp.
std::vector<Entry> attention_set(const SetOptions& options);
std::vector<Entry> rnn_set(const SetOptions& options);
std::vector<Entry> norm_set(const SetOptions& options);
std::vector<Entry> softmax_set(const SetOptions& options);
std::vector<Entry> matmul_set(const SetOptions& options);

}  // namespace cortado::opbench
