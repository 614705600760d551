// A filler that is left out, or has no type, gives zeros, as in Caffe. That is seldom meant.
#pragma once

#include "framework/net.hpp"

namespace cortado::framework {

// For the start of training, once any weights have been loaded. Warns of each layer whose filler
// has a distribution's fields but no type, and once of all whose weights are zeros for want of one.
void warn_of_untyped_fillers(Net& net);

}  // namespace cortado::framework
