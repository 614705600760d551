// An activation as two numbers, so that inner loops need no branch for it.
#pragma once

#include <limits>

#include "runtime/numeric.hpp"

namespace cortado {

// A bound that does not apply is NaN, which fails every comparison.
struct ActivationBounds {
  float low = std::numeric_limits<float>::quiet_NaN();
  float high = std::numeric_limits<float>::quiet_NaN();

  ActivationBounds() = default;
  explicit ActivationBounds(Activation activation) {
    if (activation != Activation::none) low = 0;
    if (activation == Activation::relu6) high = 6;
  }

  CORTADO_HOST_DEVICE float apply(float value) const {
    value = value < low ? low : value;
    return value > high ? high : value;
  }
  // Whether a gradient passes where the output is y.
  CORTADO_HOST_DEVICE bool passes(float y) const { return !(y <= low) && !(y >= high); }
};

}  // namespace cortado
