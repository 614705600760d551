// Offsets in the arena.
#pragma once

#include "cortado/graph.hpp"

namespace cortado {

// Gives each placement an offset such that two that are live at once do not meet: largest first,
// each at the lowest offset where it fits. Returns the bytes needed.
size_t pack(std::vector<Placement>& placements);

}  // namespace cortado
