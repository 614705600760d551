// On a GPU that the cost models were not fitted to, the steps that matter are chosen by timing.
//
// Only products are timed: convolutions, matrix products, attention and recurrent layers. They
// have the most candidates, and no update of the weights holds one, so ranks that time their steps
// apart still keep equal weights.
#pragma once

#include <map>
#include <string>

#include "graph/program.hpp"
#include "plan/choice.hpp"

namespace cortado {

// A problem that takes much of the program's time, and its candidates that the estimates cannot
// tell apart.
struct Contest {
  std::string key;  // contest_key() of the nodes that have this problem
  Problem problem;
  std::vector<Option> rivals;  // the lowest estimate first
};

std::string contest_key(const Program& program, const Node& node);

// The longest first. It needs no GPU.
std::vector<Contest> list_contests(Program& program);

// The winners by key, from the cache or by timing. Empty unless the device is such a GPU, and the
// options and the environment allow it.
using Winners = std::map<std::string, Choice>;
Winners time_what_matters(Program& program);

}  // namespace cortado
