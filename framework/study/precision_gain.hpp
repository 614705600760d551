// What a config that names no precision would gain from `auto`.
#pragma once

#include "framework/net/core.hpp"

namespace cortado::framework {

// Logs one line if the net runs in TF32 only because nothing named a precision. The figures are the
// cost model's, for this net's step in both precisions. No data is read and nothing runs.
void log_gain_of_auto(const NetCore& net);

}  // namespace cortado::framework
