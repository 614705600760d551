// The rate policies.
#pragma once

#include <cstdint>

#include "framework/proto/solver.pb.h"

namespace cortado::framework {

// The rate of iteration t. `drops` is the multistep policy's state: how often it has lowered the
// rate so far, which each call raises by at most one.
float learning_rate(const proto::SolverParameter& settings, int64_t t, int& drops);

}  // namespace cortado::framework
