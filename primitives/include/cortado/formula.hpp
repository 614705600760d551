// Formulas from text, and their gradients.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "cortado/error.hpp"
#include "cortado/expression.hpp"

namespace cortado::formula {

class Mistake : public Error {
 public:
  Mistake(size_t at, const std::string& why)
      : Error("column " + std::to_string(at + 1) + ": " + why), at_(at) {}
  // From the start of the text.
  size_t at() const { return at_; }

 private:
  size_t at_;
};

// Reads infix text, such as "x * sigmoid(1.702 * x)". docs/reference/layers.md lists the operators
// and functions. Throws a Mistake.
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
