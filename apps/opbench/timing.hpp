// Timing one call, as replays of a CUDA graph that goes round several copies of the operands.
#pragma once

#include <functional>

#include "cortado/device.hpp"

namespace cortado::opbench {

// Queues one call on this copy of the operands.
using Call = std::function<void(int copy, Stream& stream)>;

// One call, launch overhead included.
double time_once(const Call& call, Stream& stream);
// The median over a few milliseconds. The call must have run before, so that its code is loaded.
double time_replays(const Call& call, int copies, Stream& stream);

}  // namespace cortado::opbench
