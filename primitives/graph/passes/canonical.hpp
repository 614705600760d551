// Brings a graph into the one form that the fusion rules know, so that how it was spelt does not
// decide what fuses. No result changes, but for the rounding of a 16-bit value that is now stored.
//
//   recorded:   c = matmul(...)  [N T, K]      y = max(0, r + c as [N, T, K])
//   canonical:  c = matmul(...)  [N T, K]      t = c + r as [N T, K]      y as [N T, K] = max(t, 0)
#pragma once

#include "graph/program.hpp"

namespace cortado {

void make_canonical(Program& program);

// Gives each stage of an epilogue in this formula a formula of its own. It runs among the rules
// that take such stages, since its input may be a product's result only once they have taken
// earlier ones. What no epilogue takes is merged again later.
bool split_stages(Program& program, Node& node);

}  // namespace cortado
