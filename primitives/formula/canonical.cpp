#include "formula/canonical.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <tuple>
#include <unordered_set>

#include "formula/walks.hpp"

namespace cortado {
namespace {

using Expressions = std::vector<Expression>;

bool commutes(Function function) {
  return function == Function::add || function == Function::multiply || function == Function::min ||
         function == Function::max || function == Function::equal;
}

auto order_of(const Expression& e) {
  const Tensor& tensor = e.tensor();
  return std::tuple(is_constant(e) ? 2
                    : tensor       ? 1
                                   : 0,
                    tensor ? -tensor.count() : 0, tensor.buffer, tensor.offset);
}

// Only what every device rounds alike.
std::optional<float> folded(Function function, const Expressions& arguments) {
  if (!std::ranges::all_of(arguments, is_constant)) return std::nullopt;
  const float a = arguments.front().constant(), b = arguments.back().constant();
  if (std::isnan(a) || std::isnan(b)) return std::nullopt;
  switch (function) {
    case Function::negate: return -a;
    case Function::abs: return std::abs(a);
    case Function::sqrt: return std::sqrt(a);
    case Function::add: return a + b;
    case Function::subtract: return a - b;
    case Function::multiply: return a * b;
    case Function::divide: return a / b;
    case Function::min: return std::min(a, b);
    case Function::max: return std::max(a, b);
    case Function::less: return a < b;
    case Function::less_equal: return a <= b;
    case Function::equal: return a == b;
    default: return std::nullopt;
  }
}

// Its arguments are canonical already.
Expression simplified(Function function, Expressions arguments, int64_t number) {
  if (const std::optional<float> value = folded(function, arguments)) return *value;
  if (commutes(function) && order_of(arguments[1]) < order_of(arguments[0]))
    std::swap(arguments[0], arguments[1]);
  const Expression &a = arguments.front(), &b = arguments.back();
  if ((function == Function::add || function == Function::subtract) && is_number(b, 0)) return a;
  if ((function == Function::multiply || function == Function::divide ||
       function == Function::pow) &&
      is_number(b, 1))
    return a;
  if (function == Function::negate && a.function() == Function::negate) return a.arguments()[0];
  if (function == Function::select && is_constant(a)) return arguments[a.constant() != 0 ? 1 : 2];
  if (function == Function::max && is_constant(b) && a.function() == Function::min) {
    const Expression& high = a.arguments()[1];
    if (is_constant(high) && b.constant() <= high.constant())
      return formula::min(formula::max(a.arguments()[0], b), high);
  }
  return {function, std::move(arguments), number};
}

}  // namespace

Expression canonical(const Expression& formula) {
  return rebuilt(formula, std::identity(), simplified);
}

bool depends_on_position(const Expression& formula) {
  std::unordered_set<const void*> seen;
  const auto walk = [&](const auto& self, const Expression& e) -> bool {
    if (e.function() == Function::index || e.function() == Function::uniform) return true;
    return seen.insert(identity(e)).second &&
           std::ranges::any_of(e.arguments(),
                               [&](const Expression& argument) { return self(self, argument); });
  };
  return walk(walk, formula);
}

}  // namespace cortado
