// Trading time for memory.
#pragma once

#include "graph/program.hpp"

namespace cortado {

// Brings the bytes that are live at any one step down to `limit`, or as near as it can. A tensor
// with a long wait between two uses, such as an activation between the forward and the backward
// pass, is freed, and the node that made it runs again. No result changes by a bit.
// Returns whether it reached the limit.
bool recompute_to_fit(Program& program, size_t limit);
// The same, with only such recomputations as cost a pass or two over what they free.
void recompute_cheaply(Program& program, size_t limit);

// The most bytes that are live at any one step.
size_t peak_live_bytes(Program& program);

}  // namespace cortado
