// The chain rule, from the root of a formula down to one of its tensors.
#include <algorithm>
#include <numbers>

#include "cortado/formula.hpp"
#include "formula/walks.hpp"

namespace cortado::formula {
namespace {

using Gradient = std::optional<Expression>;

Gradient sum(const Gradient& a, const Gradient& b) { return a && b ? *a + *b : a ? a : b; }

// A branch that is not taken does no harm, even where its own gradient is NaN.
Gradient choice(const Expression& condition, const Gradient& a, const Gradient& b) {
  if (!a && !b) return std::nullopt;
  return select(condition, a.value_or(0), b.value_or(0));
}

Expression power(const Expression& base, float exponent) {
  if (exponent == 0) return 1;
  return exponent == 1 ? base : pow(base, exponent);
}

class Chain {
 public:
  explicit Chain(const Tensor& x) : x_(x) {}

  // `value` equals `e` wherever the result is used, and may be a tensor that holds it.
  Gradient through(const Expression& e, const Expression& g, const Expression& value) const {
    if (!reads_x(e)) return std::nullopt;
    if (e.arguments().empty()) return g;
    const Expression &a = e.arguments().front(), &b = e.arguments().back();
    switch (e.function()) {
      case Function::negate: return through(a, -g);
      case Function::abs: return through(a, g * ((a > 0) - (a < 0)));
      case Function::exp: return through(a, g * value);
      case Function::expm1: return through(a, g * exp(a));
      case Function::log: return through(a, g / a);
      case Function::log1p: return through(a, g / (1 + a));
      case Function::sqrt: return through(a, g * 0.5 / value);
      case Function::rsqrt: return through(a, g * -0.5 * value * value * value);
      case Function::tanh: return through(a, g * (1 - value * value));
      case Function::sigmoid: return through(a, g * value * (1 - value));
      case Function::erf: return through(a, g * (2 * std::numbers::inv_sqrtpi) * exp(-a * a));
      case Function::cos: return through(a, g * cos(a + std::numbers::pi / 2));
      case Function::add: return sum(through(a, g), through(b, g));
      case Function::subtract: return sum(through(a, g), through(b, -g));
      case Function::multiply: return sum(scaled(a, g, b), scaled(b, g, a));
      case Function::divide: return sum(through(a, g / b), through(b, -g * value / b));
      case Function::pow: return through_power(a, b, g, value);
      case Function::min:
      case Function::max: return through_bound(e, g, value);
      case Function::select: return through_select(e, g, value);
      default: return std::nullopt;  // steps and random numbers
    }
  }

 private:
  Gradient through(const Expression& e, const Expression& g) const { return through(e, g, e); }

  bool reads_x(const Expression& e) const {
    const std::vector<Tensor> tensors = e.tensors();
    return std::ranges::find(tensors, x_) != tensors.end();
  }

  Gradient scaled(const Expression& e, const Expression& g, const Expression& factor) const {
    return is_number(factor, 0) ? std::nullopt : through(e, g * factor);
  }

  Gradient through_power(const Expression& a, const Expression& b, const Expression& g,
                         const Expression& value) const {
    if (is_number(b, 0)) return std::nullopt;
    if (is_constant(b)) return through(a, g * b * power(a, b.constant() - 1));
    return sum(through(a, g * b * pow(a, b - 1)),
               through(b, select(equal(a, 0), 0, g * value * log(a))));
  }

  // The result shows whether a constant bound was reached, so ReLU needs nothing else.
  Gradient through_bound(const Expression& e, const Expression& g, const Expression& value) const {
    const Expression &a = e.arguments()[0], &b = e.arguments()[1];
    const bool largest = e.function() == Function::max;
    if (!is_constant(a) && !is_constant(b))
      return choice(largest ? a >= b : a <= b, through(a, g, value), through(b, g, value));
    const Expression &bound = is_constant(a) ? a : b, &other = is_constant(a) ? b : a;
    return choice(largest ? value <= bound : value >= bound, std::nullopt,
                  through(other, g, value));
  }

  Gradient through_select(const Expression& e, const Expression& g, const Expression& value) const {
    const std::vector<Expression>& parts = e.arguments();
    const bool by_sign =
        parts[0].same_as(x_ > 0) && has_sign_of_x(parts[1]) && has_sign_of_x(parts[2]);
    return choice(by_sign && value.tensor() ? value > 0 : parts[0], through(parts[1], g, value),
                  through(parts[2], g, value));
  }

  // As a leaky ReLU's two branches have.
  bool has_sign_of_x(const Expression& e) const {
    if (e.function() != Function::multiply) return e.tensor() == x_;
    const auto scales = [&](const Expression& factor, const Expression& rest) {
      return is_constant(factor) && factor.constant() > 0 && has_sign_of_x(rest);
    };
    return scales(e.arguments()[0], e.arguments()[1]) || scales(e.arguments()[1], e.arguments()[0]);
  }

  const Tensor& x_;
};

}  // namespace

std::optional<Expression> derivative(const Expression& formula, const Tensor& x,
                                     const Expression& dy, const Tensor& y) {
  const Chain chain(x);
  Gradient from_inputs = chain.through(formula, dy, formula);
  if (!from_inputs || !y) return from_inputs;
  Gradient from_result = chain.through(formula, dy, y);
  return from_result && from_result->tensors().size() <= from_inputs->tensors().size()
             ? from_result
             : from_inputs;
}

}  // namespace cortado::formula
