// The text of Formula layers.
#pragma once

#include <vector>

#include "cortado/expression.hpp"
#include "framework/config/text.hpp"

namespace cortado::framework {

// x0, x1 and so on stand for the bottoms, and x for the first. Throws with the column of a mistake.
Expression parse_formula_of(const std::vector<Tensor>& bottoms, const std::string& text);

// Throws for the first bad formula in a config, while its own line is still known.
void check_formulas(const std::vector<Entry>& entries);

}  // namespace cortado::framework
