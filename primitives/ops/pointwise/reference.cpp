// Formulas by their definition, in double precision.
#include <algorithm>
#include <cmath>
#include <map>

#include "formula/loop_nest.hpp"
#include "formula/random.hpp"
#include "formula/walks.hpp"
#include "ops/common/axis_split.hpp"
#include "ops/pointwise/region.hpp"

namespace cortado {
namespace {

double apply(Function function, double a, double b, double c) {
  switch (function) {
    case Function::negate: return -a;
    case Function::abs: return std::abs(a);
    case Function::exp: return std::exp(a);
    case Function::expm1: return std::expm1(a);
    case Function::log: return std::log(a);
    case Function::log1p: return std::log1p(a);
    case Function::sqrt: return std::sqrt(a);
    case Function::rsqrt: return 1 / std::sqrt(a);
    case Function::tanh: return std::tanh(a);
    case Function::sigmoid: return 1 / (1 + std::exp(-a));
    case Function::erf: return std::erf(a);
    case Function::cos: return std::cos(a);
    case Function::floor: return std::floor(a);
    case Function::add: return a + b;
    case Function::subtract: return a - b;
    case Function::multiply: return a * b;
    case Function::divide: return a / b;
    case Function::min: return std::isunordered(a, b) ? NAN : std::min(a, b);
    case Function::max: return std::isunordered(a, b) ? NAN : std::max(a, b);
    case Function::pow: return std::pow(a, b);
    case Function::less: return a < b ? 1 : 0;
    case Function::less_equal: return a <= b ? 1 : 0;
    case Function::equal: return a == b ? 1 : 0;
    default: return a != 0 ? b : c;
  }
}

// The packed index in a tensor of `narrow` sizes of what broadcasts to element i of `sizes`.
int64_t broadcast_index(int64_t i, const Dims& sizes, const Dims& narrow) {
  if (narrow.size() != sizes.size()) return 0;
  int64_t index = 0;
  int64_t stride = 1;
  for (size_t axis = sizes.size(); axis-- > 0; i /= sizes[axis]) {
    if (narrow[axis] != 1) index += i % sizes[axis] * stride;
    stride *= narrow[axis];
  }
  return index;
}

// Evaluates formulas a whole array at a time.
class Interpreter {
 public:
  Interpreter(Dims sizes, Values& values) : sizes_(std::move(sizes)), values_(values) {}

  const std::vector<double>& evaluate(const Expression& e) {
    const auto [entry, fresh] = known_.try_emplace(identity(e), product(sizes_));
    if (fresh) compute(e, entry->second);
    return entry->second;
  }

 private:
  void compute(const Expression& e, std::vector<double>& y) {
    const int64_t count = std::ssize(y);
    if (count == 0) return;
    if (e.function() == Function::constant) {
      y.assign(count, e.constant());
    } else if (e.function() == Function::tensor) {
      const std::vector<double>& x = values_[e.tensor()];
      for (int64_t i = 0; i < count; ++i) y[i] = x[broadcast_index(i, sizes_, e.tensor().sizes)];
    } else if (e.function() == Function::index) {
      const AxisSplit s(sizes_, e.number());
      for (int64_t i = 0; i < count; ++i) y[i] = (i / s.inner) % s.length;
    } else if (e.function() == Function::uniform) {
      uint32_t key[4] = {};
      for (int i = 0; i < 4; ++i)
        key[i] = static_cast<int32_t>(values_[e.arguments()[0].tensor()][i]);
      const uint64_t origin = pointwise::random_origin(key, e.number(), AxisSplit(sizes_, 0).inner);
      for (int64_t i = 0; i < count; ++i) y[i] = pointwise::random_at(origin, i);
    } else {
      const std::vector<Expression>& arguments = e.arguments();
      const std::vector<double>& a = evaluate(arguments[0]);
      const std::vector<double>& b = arguments.size() > 1 ? evaluate(arguments[1]) : a;
      const std::vector<double>& c = arguments.size() > 2 ? evaluate(arguments[2]) : a;
      for (int64_t i = 0; i < count; ++i) y[i] = apply(e.function(), a[i], b[i], c[i]);
    }
  }

  Dims sizes_;
  Values& values_;
  std::map<const void*, std::vector<double>> known_;  // by node
};

}  // namespace

void pointwise_reference(const Pointwise& p, Values& values) {
  Interpreter interpreter(p.outputs[0].y.sizes, values);
  // Every formula sees the old values of the outputs.
  for (const Assignment& output : p.outputs) interpreter.evaluate(output.formula);
  for (const Assignment& output : p.outputs)
    values[output.y] = interpreter.evaluate(output.formula);
}

void reduce_reference(const Reduce& p, Values& values) {
  const Dims sizes = pointwise::formula_sizes(p);
  Interpreter interpreter(sizes, values);
  const std::vector<double>& terms = interpreter.evaluate(p.formula);
  const bool sum = p.reduction == Reduction::sum;
  std::vector<double>& y = values[p.y];
  std::vector<double> totals(y.size(), sum ? 0 : -HUGE_VAL);
  for (size_t i = 0; i < terms.size(); ++i) {
    double& total = totals[broadcast_index(i, sizes, p.y.sizes)];
    total = apply(sum ? Function::add : Function::max, total, terms[i], 0);
  }
  for (size_t i = 0; i < y.size(); ++i) {
    y[i] = p.alpha * totals[i] + (p.beta == 0 ? 0 : p.beta * y[i]);
  }
}

void region_reference(const Region& p, Values& values) {
  for (const Reduce& reduce : p.reductions) reduce_reference(reduce, values);
  if (!p.outputs.empty()) pointwise_reference({p.outputs}, values);
}

}  // namespace cortado
