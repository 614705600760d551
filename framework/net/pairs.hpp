// Two data layers with equally many samples are often read side by side, as images and their masks
// or targets are. Each draws its own random numbers, though.
#pragma once

#include "framework/net/core.hpp"

namespace cortado::framework {

// Throws if two such layers would differ in their order, crops or flips.
void require_pairs_kept(const NetCore& net);

}  // namespace cortado::framework
