// Work that depends on frozen tensors alone, such as folding batch norm into a filter, leaves the
// program and runs once. Its results stay at the top of the arena. The rest of the arena is free
// while it runs, so it keeps its own intermediate tensors there.
#pragma once

#include "graph/passes/schedule.hpp"

namespace cortado {

struct Schedules {
  Schedule once;
  // Its offsets and its arena's size are those of both.
  Schedule each_run;
};

class FrozenWork {
 public:
  FrozenWork() = default;
  // Takes the work out of `program`, to which its results are external from then on.
  explicit FrozenWork(Program& program);

  // What the results take.
  size_t bytes() const { return bytes_; }
  // Joins it to the schedule of what was left.
  Schedules with(Schedule rest) const;

 private:
  Schedule schedule_;
  std::map<uint64_t, Placement> results_;  // by buffer, with offsets from the first of them
  size_t bytes_ = 0;
};

}  // namespace cortado
