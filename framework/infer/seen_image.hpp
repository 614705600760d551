// An image as a net saw it.
#pragma once

#include "framework/net/core.hpp"

namespace cortado::framework {

// Sample n of the first top of a Data or ImageData layer, with the mean and the scale undone. Of
// any number of channels but three, it has the first.
data::Record seen_image(const NetCore& net, int layer, const Array& top, int64_t n);

}  // namespace cortado::framework
