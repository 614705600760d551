// One spelling for each of the ways that a formula can be written.
#pragma once

#include "cortado/expression.hpp"

namespace cortado {

// Folds constants, drops factors of 1 and terms of 0, and orders commutative operands: formulas
// before tensors, larger tensors before smaller, and numbers last. A clamp has its max inside.
Expression canonical(const Expression& formula);

bool depends_on_position(const Expression& formula);

}  // namespace cortado
