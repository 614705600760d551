// The pieces of a problem's line, to and from text. The parsers throw Error.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cortado/expression.hpp"

namespace cortado {

std::string join(const Dims& values, char separator);
// No pieces for empty text.
std::vector<std::string> split(std::string_view text, char separator);

int64_t parse_integer(std::string_view text);
float parse_float(std::string_view text);
Dims parse_dims(std::string_view text, char separator);
Tensor parse_tensor(std::string_view text);

// Such as "max(add(in0,in1),0)", where in0 is inputs[0].
std::string print_formula(const Expression& formula, const std::vector<Tensor>& inputs);
Expression parse_formula(std::string_view text, const std::vector<Tensor>& inputs);
// As formulas spell it: "add".
const char* function_name(Function function);

}  // namespace cortado
