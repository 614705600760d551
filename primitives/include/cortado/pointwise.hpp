// Formulas evaluated over tensors: activations, dropout, add and scale, conversion of layout and
// type, and sums of any of those. The CPU evaluates a formula in vector blocks; the GPU compiles
// it into a kernel of its own.
#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "cortado/expression.hpp"

namespace cortado {

struct Assignment {
  Tensor y;
  Expression formula;
};

// y = formula, for each of the outputs, in one pass. All outputs have the same sizes, and any type
// and strides; integers are rounded to nearest and saturate. A formula may read an output through
// the very same view, and sees its old value.
struct Pointwise {
  std::vector<Assignment> outputs;

  static const Operation& operation();
};

// A Pointwise of one output. `assign(y, x)` converts layout and type.
Pointwise assign(const Tensor& y, const Expression& formula);

enum class Reduction { sum, max };

// y = alpha * reduction(formula) + beta * y, over the axes where y has size 1. The formula's sizes
// are the broadcast of its tensors' and y's. A y of one element may have any rank.
struct Reduce {
  Tensor y;
  Expression formula;
  Reduction reduction = Reduction::sum;
  float alpha = 1;
  float beta = 0;

  static const Operation& operation();
};

// Assignments and reductions in one pass, which reads each input once. The outputs and the
// reductions' formulas all have the same sizes, and so have the reductions' results. A formula may
// read an output as in a Pointwise. A graph makes these from Pointwise and Reduce nodes.
struct Region {
  static constexpr size_t kMostReductions = 4;

  std::vector<Assignment> outputs;
  std::vector<Reduce> reductions;

  static const Operation& operation();
};

// Finds bad labels and non-finite losses without making the host wait. A value passes if it is
// finite and low <= value < high, or equals `ignore`. If one fails and status[0] is 0, status
// becomes {tag, step, the lowest failing logical index, the bits of that value as a float}.
struct CheckRange {
  Tensor values;
  Tensor step;    // i32, one element
  Tensor status;  // i32 [4]
  int64_t tag = 1;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  std::optional<int64_t> ignore;

  static const Operation& operation();
};

}  // namespace cortado
