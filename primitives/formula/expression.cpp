#include "cortado/expression.hpp"

#include <algorithm>
#include <bit>
#include <set>

#include "cortado/require.hpp"
#include "formula/walks.hpp"
#include "plan/text.hpp"

namespace cortado {

struct Expression::Term {
  Function function = Function::constant;
  std::vector<Expression> arguments;
  float constant = 0;
  Tensor tensor;
  int64_t number = 0;
};

namespace {

size_t arity(Function function) {
  if (function <= Function::given) return 0;
  if (function < Function::add) return 1;
  return function < Function::select ? 2 : 3;
}

}  // namespace

Expression::Expression(double constant)
    : term_(std::make_shared<Term>(Term{.constant = static_cast<float>(constant)})) {}

Expression::Expression(const Tensor& tensor)
    : term_(std::make_shared<Term>(Term{.function = Function::tensor, .tensor = tensor})) {
  require(static_cast<bool>(tensor), "a formula cannot read an absent tensor");
}

Expression::Expression(Function function, std::vector<Expression> arguments, int64_t number) {
  require(function >= Function::index && function <= Function::select,
          "function {} takes no arguments; build the leaf from its number or tensor",
          static_cast<int>(function));
  require(arguments.size() == arity(function), "{} takes {} arguments, not {}",
          function_name(function), arity(function), arguments.size());
  term_ = std::make_shared<Term>(
      Term{.function = function, .arguments = std::move(arguments), .number = number});
}

Function Expression::function() const { return term_->function; }
const std::vector<Expression>& Expression::arguments() const { return term_->arguments; }
float Expression::constant() const { return term_->constant; }
const Tensor& Expression::tensor() const { return term_->tensor; }
int64_t Expression::number() const { return term_->number; }

std::vector<Tensor> Expression::tensors() const {
  std::vector<Tensor> found;
  std::set<const Term*> seen;
  const auto walk = [&](const auto& self, const Expression& e) -> void {
    if (!seen.insert(e.term_.get()).second) return;
    if (e.tensor() && std::ranges::find(found, e.tensor()) == found.end())
      found.push_back(e.tensor());
    for (const Expression& argument : e.arguments()) self(self, argument);
  };
  walk(walk, *this);
  return found;
}

Expression Expression::substitute(
    const std::function<Expression(const Tensor&)>& replacement) const {
  return rebuilt(*this, [&](const Expression& leaf) {
    return leaf.tensor() ? replacement(leaf.tensor()) : leaf;
  });
}

bool Expression::same_as(const Expression& other) const {
  std::set<std::pair<const Term*, const Term*>> seen;
  const auto same = [&](const auto& self, const Expression& a, const Expression& b) -> bool {
    if (a.term_ == b.term_ || !seen.emplace(a.term_.get(), b.term_.get()).second) return true;
    if (a.function() != b.function() || a.number() != b.number() || a.tensor() != b.tensor() ||
        std::bit_cast<uint32_t>(a.constant()) != std::bit_cast<uint32_t>(b.constant())) {
      return false;
    }
    for (size_t i = 0; i < a.arguments().size(); ++i) {
      if (!self(self, a.arguments()[i], b.arguments()[i])) return false;
    }
    return true;
  };
  return same(same, *this, other);
}

Expression operator-(const Expression& a) { return {Function::negate, {a}}; }
Expression operator+(const Expression& a, const Expression& b) { return {Function::add, {a, b}}; }
Expression operator-(const Expression& a, const Expression& b) {
  return {Function::subtract, {a, b}};
}
Expression operator*(const Expression& a, const Expression& b) {
  return {Function::multiply, {a, b}};
}
Expression operator/(const Expression& a, const Expression& b) {
  return {Function::divide, {a, b}};
}
Expression operator<(const Expression& a, const Expression& b) { return {Function::less, {a, b}}; }
Expression operator>(const Expression& a, const Expression& b) { return b < a; }
Expression operator<=(const Expression& a, const Expression& b) {
  return {Function::less_equal, {a, b}};
}
Expression operator>=(const Expression& a, const Expression& b) { return b <= a; }

namespace formula {

Expression equal(const Expression& a, const Expression& b) { return {Function::equal, {a, b}}; }
Expression select(const Expression& condition, const Expression& a, const Expression& b) {
  return {Function::select, {condition, a, b}};
}
Expression min(const Expression& a, const Expression& b) { return {Function::min, {a, b}}; }
Expression max(const Expression& a, const Expression& b) { return {Function::max, {a, b}}; }
Expression pow(const Expression& a, const Expression& b) { return {Function::pow, {a, b}}; }
Expression abs(const Expression& a) { return {Function::abs, {a}}; }
Expression exp(const Expression& a) { return {Function::exp, {a}}; }
Expression expm1(const Expression& a) { return {Function::expm1, {a}}; }
Expression log(const Expression& a) { return {Function::log, {a}}; }
Expression log1p(const Expression& a) { return {Function::log1p, {a}}; }
Expression sqrt(const Expression& a) { return {Function::sqrt, {a}}; }
Expression rsqrt(const Expression& a) { return {Function::rsqrt, {a}}; }
Expression tanh(const Expression& a) { return {Function::tanh, {a}}; }
Expression sigmoid(const Expression& a) { return {Function::sigmoid, {a}}; }
Expression erf(const Expression& a) { return {Function::erf, {a}}; }
Expression cos(const Expression& a) { return {Function::cos, {a}}; }
Expression floor(const Expression& a) { return {Function::floor, {a}}; }

Expression index(int axis) { return {Function::index, {}, axis}; }
Expression uniform(const Tensor& key, int64_t salt) { return {Function::uniform, {key}, salt}; }

Expression activate(Activation activation, const Expression& x) {
  if (activation == Activation::none) return x;
  return activation == Activation::relu ? max(x, 0) : min(max(x, 0), 6);
}

Expression activation_gradient(Activation activation, const Expression& y, const Expression& dy) {
  if (activation == Activation::none) return dy;
  const Expression positive = select(y <= 0, 0, dy);
  return activation == Activation::relu ? positive : select(y >= 6, 0, positive);
}

}  // namespace formula
}  // namespace cortado
