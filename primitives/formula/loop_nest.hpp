// A Pointwise, a Reduce or a Region as its engines see it: straight-line code inside a nest of
// loops.
#pragma once

#include <cstdint>
#include <vector>

#include "cortado/pointwise.hpp"

namespace cortado::pointwise {

// Something that moves with the loops: a tensor, or (with no tensor) a counter whose value is its
// own offset. Counters give index() its coordinate and uniform() its logical position.
struct Cursor {
  Tensor tensor;
  Dims strides;  // one a loop; 0 where it broadcasts
};

struct Instruction {
  Function function = Function::constant;
  std::vector<int> arguments;  // earlier instructions
  float constant = 0;
  int cursor = -1;  // for tensor, index and uniform
  Tensor key;       // for uniform
  int64_t salt = 0;
};

struct LoopNest {
  // No two instructions compute the same thing.
  std::vector<Instruction> code;
  // Output i is cursors[i], and takes the value of instruction results[i]. Reductions come last.
  std::vector<int> results;
  std::vector<Cursor> cursors;

  // The loops, outermost first: the `kept` ones, then those that reductions run over. Each group is
  // in memory order and merged where every cursor allows, and has at least two loops: leading ones
  // of size 1 make up the number.
  Dims sizes;
  int kept = 0;
  // The loop that vectors run along: the last of one of the two groups.
  int vector_loop = 0;
  int64_t sample_size = 1;  // the elements in one step of logical axis 0

  // These throw if the formulas do not fit the outputs.
  explicit LoopNest(const Pointwise& problem);
  explicit LoopNest(const Reduce& problem) : LoopNest(Region{.reductions = {problem}}) {}
  // With no reduction, its second group has the loops along which the small operands stay the same,
  // if that lets a thread hold them in registers.
  explicit LoopNest(const Region& problem);
  // The code of a convolution's formulas. The loops are the logical axes, and no cursor is an
  // output.
  LoopNest(const Dims& domain, const std::vector<Expression>& formulas);

  int loops() const { return static_cast<int>(sizes.size()); }
  int64_t kept_count() const { return product({sizes.begin(), sizes.begin() + kept}); }
  int64_t reduced_count() const { return product({sizes.begin() + kept, sizes.end()}); }
};

// The sizes that the formulas are evaluated over.
Dims formula_sizes(const Reduce& problem);
Dims formula_sizes(const Region& problem);

}  // namespace cortado::pointwise
