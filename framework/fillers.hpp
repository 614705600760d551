// The first values of parameters.
#pragma once

#include <cstdint>
#include <vector>

#include "cortado/tensor.hpp"
#include "framework/proto/filler.pb.h"

namespace cortado::framework {

// Values in row-major order, which depend on nothing but the arguments.
std::vector<float> fill(const proto::FillerParameter& filler, const Dims& sizes, uint64_t key);

proto::FillerParameter constant_filler(float value);

}  // namespace cortado::framework
