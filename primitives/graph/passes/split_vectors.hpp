// A training step's flat vectors, the gradients and the 16-bit weights, are needed a piece at a
// time.
#pragma once

#include "graph/program.hpp"

namespace cortado {

// Gives each piece of such a vector, if it is virtual, a buffer and a lifetime of its own. No
// result changes. The one node that covers the whole vector is split to match:
//
//   a conversion that fills it   makes each piece just before the piece is first read
//   an Update that reads it      takes each piece as soon as nothing else needs it or its weights
void split_vectors(Program& program);

}  // namespace cortado
