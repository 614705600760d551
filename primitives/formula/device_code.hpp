// A formula's instructions as CUDA statements, for every kernel that is compiled at run time.
//
// A thread evaluates the formula many times, and some leaves, such as a channel's mean, are the
// same each time. What depends on those alone is computed once and held in registers.
#pragma once

#include <functional>
#include <string>

#include "formula/loop_nest.hpp"

namespace cortado::pointwise {

struct Leaf {
  std::string text;  // an expression of type float
  bool fixed = false;
};

struct DeviceCode {
  std::string members;   // of a struct called Held
  std::string prepare;   // statements that read the fixed leaves and return a Held
  std::string evaluate;  // statements that read `held` and the other leaves, and fill y[]
  int held = 0;
  double instructions = 0;  // that `evaluate` issues, roughly
};

// `leaf` spells instruction i, if that is a leaf. With `brief`, exp, sigmoid and erf take the short
// forms of cuda/formula_math.cuh, whose error is far below a 16-bit rounding.
DeviceCode write_code(const LoopNest& nest, bool brief, const std::function<Leaf(size_t i)>& leaf);

}  // namespace cortado::pointwise
