// The first values of parameters.
#pragma once

#include <cstdint>
#include <vector>

#include "cortado/tensor.hpp"
#include "framework/proto/filler.pb.h"

namespace cortado::framework {

// Internal. Most fillers draw each value on its own, as offset + factor * (a standard draw).
struct Distribution {
  enum class Kind { constant, uniform, normal };  // uniform is over [0, 1)
  Kind kind = Kind::constant;
  float offset = 0;
  float factor = 0;
  // False for the fillers that then do more: sparse, positive_unitball and bilinear.
  bool complete = true;
};

// Internal. Throws if the filler is unknown or does not suit these sizes.
Distribution distribution_of(const proto::FillerParameter& filler, const Dims& sizes);

// Values in row-major order, which depend on nothing but the arguments.
std::vector<float> fill(const proto::FillerParameter& filler, const Dims& sizes, uint64_t key);

proto::FillerParameter constant_filler(float value);

}  // namespace cortado::framework
