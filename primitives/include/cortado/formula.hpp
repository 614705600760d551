// Formulas from text, and their gradients.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "cortado/expression.hpp"

namespace cortado::formula {

// Reads infix text, such as "x * sigmoid(1.702 * x)". docs/reference/layers.md lists the operators
// and functions. Throws with the column of a mistake.
Expression parse(std::string_view text, const std::map<std::string, Expression>& names);

// dy times the formula's slope in the tensor x, element by element; nothing if that is 0
// everywhere. Where x broadcasts, the caller sums it. abs has the slope 0 at 0, and so has a min or
// a max with a constant, at that constant. Other ties go to the first argument.
//
// If `y` holds the formula's value, the result reads that instead wherever it spares an input,
// which then need not be kept.
std::optional<Expression> derivative(const Expression& formula, const Tensor& x,
                                     const Expression& dy, const Tensor& y = {});

}  // namespace cortado::formula
