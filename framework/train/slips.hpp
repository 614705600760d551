// Configs that are valid, as in Caffe, but train in a way that is seldom meant.
#pragma once

#include "framework/train/run.hpp"

namespace cortado::framework {

// For the first step, once any weights have been loaded. Warns of each slip, and throws for one
// that cannot train at all.
void check_for_slips(Run& run);

}  // namespace cortado::framework
