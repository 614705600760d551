// A node seen as one pass over a tensor: formulas, and perhaps a convolution that feeds them. The
// rules of formulas.cpp know nodes in this form alone.
#pragma once

#include <optional>

#include "graph/program.hpp"
#include "ops/conv/formulas.hpp"

namespace cortado {

struct FormulaPass {
  // Pointwise, Reduce and Region are such passes. On a GPU so are the steps of batch norm, global
  // average pooling, and convolutions and matrix products, but for their weight gradients.
  static std::optional<FormulaPass> of(const Program& program, const Node& node);
  // The problem that does it, if there is one.
  std::optional<Problem> problem() const;

  // The sizes that the formulas run over.
  Dims domain() const;
  // Whether it is short enough to gain by being one pass, and to compile quickly.
  bool is_modest() const;
  // Whether a formula depends on where its element is.
  bool uses_positions() const;
  // Takes `written`, a view of the same memory, wherever it read `read`, and moves its other
  // operands to match. False if no strides can.
  bool realign(const Tensor& read, const Tensor& written);
  // Its formulas compute these values themselves, where they read them.
  void inline_values(const std::vector<Assignment>& values);

  // After a convolution, what that computes is given().
  Region region;
  // A FusedConvForward or FusedConvBackwardData, whose result and epilogue are left to `region`.
  std::optional<Problem> product;
};

// Whether an operand of the problem may share memory with the tensor.
bool has_operand_over(const Problem& problem, const Tensor& tensor);

// The convolution with `value.formula` as its prologue, if `value.y` is its source and no more.
std::optional<Problem> with_prologue(const Problem& problem, const Assignment& value);

}  // namespace cortado
