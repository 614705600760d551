// A filler as a distribution that a formula can draw from.
#pragma once

#include "framework/fillers.hpp"

namespace cortado::framework {

// Most fillers draw each value on its own, as offset + factor * (a standard draw).
struct Distribution {
  enum class Kind { constant, uniform, normal };  // uniform is over [0, 1)
  Kind kind = Kind::constant;
  float offset = 0;
  float factor = 0;
  // False for the fillers that then do more: sparse, positive_unitball and bilinear.
  bool complete = true;
};

// Throws if the filler is unknown or does not suit these sizes.
Distribution distribution_of(const proto::FillerParameter& filler, const Dims& sizes);

}  // namespace cortado::framework
