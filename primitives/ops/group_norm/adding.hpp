// Layer norm with the residual sum beside it. Only the graph makes these, and only when an engine
// accepts them.
#pragma once

#include "cortado/group_norm.hpp"

namespace cortado {

// sum = norm.x + addend, and then the norm of that, as it is stored.
struct AddingNormForward {
  GroupNormForward norm;
  Tensor addend;
  Tensor sum;

  static const Operation& operation();
};

// norm.dx = the norm's gradient + addend
struct AddingNormBackward {
  GroupNormBackward norm;
  Tensor addend;

  static const Operation& operation();
};

}  // namespace cortado
