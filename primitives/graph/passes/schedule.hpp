// When each step runs and where its tensors live.
#pragma once

#include <unordered_map>

#include "graph/passes/timing.hpp"

namespace cortado {

struct Schedule {
  std::vector<Step> steps;
  // For each step on the second stream: the step before which the main stream waits for it. That
  // may be the first step of the next part, or one past the end.
  std::vector<int> joins;
  std::vector<Placement> placements;
  std::unordered_map<uint64_t, size_t> offsets;  // of the virtual buffers
  std::vector<size_t> workspace_offsets;         // by step
  size_t arena_bytes = 0;
};

// Chooses engines and streams, and packs the arena.
Schedule make_schedule(Program& program, const Winners& winners);

}  // namespace cortado
