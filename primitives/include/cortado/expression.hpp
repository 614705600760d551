// Formulas over tensors, such as `relu(x * scale + shift)`. Building one computes nothing: hand it
// to Pointwise or Reduce (pointwise.hpp).
//
// Arithmetic is FP32 whatever the tensors' types. Tensors in one formula have one rank, and an
// axis of size 1 broadcasts; a tensor of one element broadcasts at any rank. Comparisons give 1 or
// 0. NaN propagates through min, max and the activations.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "cortado/problem.hpp"

namespace cortado {

enum class Function {
  // Leaves
  constant,
  tensor,
  index,
  given,  // in a fused convolution alone: the value that its kernel hands to the formula
  // One argument
  uniform,
  negate,
  abs,
  exp,
  expm1,
  log,
  log1p,
  sqrt,
  rsqrt,
  tanh,
  sigmoid,
  erf,
  cos,
  floor,
  // Two arguments
  add,
  subtract,
  multiply,
  divide,
  min,
  max,
  pow,
  less,
  less_equal,
  equal,
  // Three arguments
  select,
};

// An immutable tree; copies share their nodes.
class Expression {
 public:
  // NOLINTBEGIN(google-explicit-constructor): numbers and tensors are formulas
  Expression(double constant = 0);
  Expression(const Tensor& tensor);
  // NOLINTEND(google-explicit-constructor)
  // `number` is the axis of `index` or the salt of `uniform`.
  Expression(Function function, std::vector<Expression> arguments, int64_t number = 0);

  Function function() const;
  const std::vector<Expression>& arguments() const;
  float constant() const;
  const Tensor& tensor() const;
  int64_t number() const;

  // The distinct tensors that it reads, in order of first use.
  std::vector<Tensor> tensors() const;
  // A copy with each tensor replaced by what `replacement` returns for it.
  Expression substitute(const std::function<Expression(const Tensor&)>& replacement) const;
  // True if both are the same formula over the same views.
  bool same_as(const Expression& other) const;

 private:
  struct Term;
  std::shared_ptr<const Term> term_;
};

Expression operator-(const Expression& a);
Expression operator+(const Expression& a, const Expression& b);
Expression operator-(const Expression& a, const Expression& b);
Expression operator*(const Expression& a, const Expression& b);
Expression operator/(const Expression& a, const Expression& b);
Expression operator<(const Expression& a, const Expression& b);
Expression operator>(const Expression& a, const Expression& b);
Expression operator<=(const Expression& a, const Expression& b);
Expression operator>=(const Expression& a, const Expression& b);

// Apart from `cortado`, so that these names do not hide <cmath>'s.
namespace formula {

Expression equal(const Expression& a, const Expression& b);
// condition != 0 ? a : b. A NaN in the branch not taken does no harm.
Expression select(const Expression& condition, const Expression& a, const Expression& b);
Expression min(const Expression& a, const Expression& b);
Expression max(const Expression& a, const Expression& b);
Expression pow(const Expression& a, const Expression& b);
Expression abs(const Expression& a);
Expression exp(const Expression& a);
Expression expm1(const Expression& a);
Expression log(const Expression& a);
Expression log1p(const Expression& a);
Expression sqrt(const Expression& a);
Expression rsqrt(const Expression& a);
Expression tanh(const Expression& a);
Expression sigmoid(const Expression& a);
Expression erf(const Expression& a);
Expression cos(const Expression& a);
Expression floor(const Expression& a);

// The element's coordinate along an axis. `equal(index(1), labels)` is a one-hot encoding.
Expression index(int axis);

// A random number in [0, 1) that depends only on the key, the salt and the element's logical
// position, so that every device and layout agrees and a backward pass can draw it again.
// `key` is i32 [4]: two words of seed, a pass number, and the place of this batch's first sample
// in the global batch (axis 0 counts samples).
Expression uniform(const Tensor& key, int64_t salt);

// The forms that the graph recognises and folds into convolutions, matrix products and batch norm.
Expression activate(Activation activation, const Expression& x);
// The gradient of x, from the activation's output y.
Expression activation_gradient(Activation activation, const Expression& y, const Expression& dy);

}  // namespace formula
}  // namespace cortado
