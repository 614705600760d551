// The formulas of a fused convolution have one more leaf: the value that its kernel hands them.
#pragma once

#include "cortado/expression.hpp"

namespace cortado {

const Expression& given();
inline bool is_given(const Expression& formula) { return formula.function() == Function::given; }
// The formula with `value` in place of given().
Expression applied(const Expression& formula, const Expression& value);

}  // namespace cortado
