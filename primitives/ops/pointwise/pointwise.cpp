// Pointwise, Reduce, Region and CheckRange: fields, checks and references.
#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "formula/loop_nest.hpp"
#include "formula/random.hpp"
#include "ops/common/axis_split.hpp"
#include "ops/pointwise/engines.hpp"
#include "ops/pointwise/region.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "plan/text.hpp"
#include "runtime/build_config.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

// A line names the first output y and its formula f; the others are y1 and f1, and so on.
void pointwise_fields(Pointwise& p, Fields& f) {
  f.in_place(Fields::kAny, Fields::kAny);
  if (f.visits_settings()) {
    constexpr int64_t kMost = 1024;
    int64_t count = std::max<int64_t>(std::ssize(p.outputs), 1);
    f.setting("outputs", count);
    require(count >= 1 && count <= kMost, "outputs is {}, but must be from 1 to {}", count, kMost);
    p.outputs.resize(count);
  }
  for (size_t i = 0; i < p.outputs.size(); ++i) {
    const std::string suffix = i == 0 ? "" : std::to_string(i);
    f.output("y" + suffix, p.outputs[i].y);
    f.formula("f" + suffix, p.outputs[i].formula);
  }
}

void reduce_fields(Reduce& p, Fields& f) {
  f.output("y", p.y, p.beta);
  f.formula("f", p.formula);
  f.in_place(Fields::kAny, Fields::kAny);
  f.setting("reduction", p.reduction, {"sum", "max"});
  f.setting("alpha", p.alpha);
  f.setting("beta", p.beta);
}

void check_range_fields(CheckRange& p, Fields& f) {
  f.input("values", p.values);
  f.input("step", p.step);
  f.update("status", p.status);
  f.setting("tag", p.tag);
  f.setting("low", p.low);
  f.setting("high", p.high);
  f.setting("ignore", p.ignore);
}

// Another view of an output's memory would be read after some of it was overwritten.
void require_same_view(const Tensor& y, const Expression& formula) {
  for (const Tensor& x : formula.tensors()) {
    if (!may_overlap(x, y) || (x.count() == 1 && y.count() == 1)) continue;
    bool same = x.type == y.type && x.offset == y.offset && x.sizes == y.sizes;
    for (int axis = 0; same && axis < y.rank(); ++axis) {
      same = y.sizes[axis] == 1 || x.strides[axis] == y.strides[axis];
    }
    require(same, "the output {} is read through another view, {}; give it a buffer of its own",
            to_string(y), to_string(x));
  }
}

void validate_pointwise(const Pointwise& p) {
  require(!p.outputs.empty(), "there is no output");
  for (const Assignment& output : p.outputs) {
    require(static_cast<bool>(output.y), "an output is absent");
    require(output.y.sizes == p.outputs[0].y.sizes,
            "the outputs are {} and {}, but must have the same sizes",
            to_string(p.outputs[0].y.sizes), to_string(output.y.sizes));
    for (const Assignment& other : p.outputs) require_same_view(output.y, other.formula);
  }
  const pointwise::LoopNest checked(p);
}

void validate_reduce(const Reduce& p) {
  require(static_cast<bool>(p.y), "y is absent");
  require_same_view(p.y, p.formula);
  const pointwise::LoopNest checked(p);
}

void validate_region(const Region& p) {
  require(!p.outputs.empty() || !p.reductions.empty(), "there is no output and no reduction");
  require(p.reductions.size() <= Region::kMostReductions, "there are {} reductions; the most is {}",
          p.reductions.size(), Region::kMostReductions);
  if (!p.outputs.empty()) validate_pointwise({p.outputs});
  const Dims sizes = pointwise::formula_sizes(p);
  for (const Reduce& reduce : p.reductions) {
    validate_reduce(reduce);
    require(pointwise::formula_sizes(reduce) == sizes,
            "a reduction runs over {}, but the region over {}",
            to_string(pointwise::formula_sizes(reduce)), to_string(sizes));
    require(reduce.y.sizes == p.reductions[0].y.sizes,
            "the reductions' results are {} and {}, but must have the same sizes",
            to_string(p.reductions[0].y.sizes), to_string(reduce.y.sizes));
    for (const Assignment& output : p.outputs) require_same_view(output.y, reduce.formula);
    for_each_formula(p, [&](const Expression& formula) {
      for (const Tensor& x : formula.tensors()) {
        require(!may_overlap(x, reduce.y),
                "a formula reads {}, which a reduction writes; give that a buffer of its own",
                to_string(x));
      }
    });
  }
}

void validate_check_range(const CheckRange& p) {
  require(static_cast<bool>(p.values), "values is absent");
  require_scalar("step", p.step, DataType::i32);
  require_tensor("status", p.status, DataType::i32, {4});
  require(p.tag != 0 && p.tag >= INT32_MIN && p.tag <= INT32_MAX,
          "tag is {}, but must be a 32-bit number other than 0, which means no failure", p.tag);
}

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
    const auto [entry, fresh] = known_.try_emplace(&e.arguments(), product(sizes_));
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

void check_range_reference(const CheckRange& p, Values& values) {
  const std::vector<double>& x = values[p.values];
  const auto bad = std::ranges::find_if_not(x, [&](double value) {
    return (std::isfinite(value) && p.low <= value && value < p.high) || value == p.ignore;
  });
  if (bad == x.end() || values[p.status][0] != 0) return;
  const float value = std::isnan(*bad) ? std::numeric_limits<float>::quiet_NaN() : *bad;
  values[p.status] = {static_cast<double>(p.tag), values[p.step][0],
                      static_cast<double>(bad - x.begin()),
                      static_cast<double>(std::bit_cast<int32_t>(value))};
}

}  // namespace

void region_fields(Region& p, Fields& f) {
  const auto resize = [&](const char* name, auto& list) {
    constexpr int64_t kMost = 1024;
    int64_t count = std::ssize(list);
    f.setting(name, count);
    require(count >= 0 && count <= kMost, "{} is {}, but must be from 0 to {}", name, count, kMost);
    list.resize(count);
  };
  if (f.visits_settings()) {
    resize("outputs", p.outputs);
    resize("reductions", p.reductions);
  }
  for (size_t i = 0; i < p.outputs.size(); ++i) {
    f.output(fmt::format("y{}", i + 1), p.outputs[i].y);
    f.formula(fmt::format("f{}", i + 1), p.outputs[i].formula);
  }
  for (size_t i = 0; i < p.reductions.size(); ++i) {
    Reduce& reduce = p.reductions[i];
    f.output(fmt::format("total{}", i + 1), reduce.y, reduce.beta);
    f.formula(fmt::format("term{}", i + 1), reduce.formula);
    if (!f.visits_settings()) continue;
    // A line leaves out what has its default, but knows the defaults of no list.
    std::string alpha = reduce.alpha == 1 ? "" : fmt::format("{}", reduce.alpha);
    std::string beta = reduce.beta == 0 ? "" : fmt::format("{}", reduce.beta);
    std::string kind = reduce.reduction == Reduction::sum ? "" : "max";
    f.text(fmt::format("alpha{}", i + 1), alpha);
    f.text(fmt::format("beta{}", i + 1), beta);
    f.text(fmt::format("reduction{}", i + 1), kind);
    require(kind.empty() || kind == "sum" || kind == "max", "reduction{} is '{}'; give sum or max",
            i + 1, kind);
    reduce.alpha = alpha.empty() ? 1 : parse_float(alpha);
    reduce.beta = beta.empty() ? 0 : parse_float(beta);
    reduce.reduction = kind == "max" ? Reduction::max : Reduction::sum;
  }
}

void region_reference(const Region& p, Values& values) {
  for (const Reduce& reduce : p.reductions) reduce_reference(reduce, values);
  if (!p.outputs.empty()) pointwise_reference({p.outputs}, values);
}

Problem simplest(const Region& region) {
  if (region.reductions.empty()) return Pointwise{region.outputs};
  if (region.outputs.empty() && region.reductions.size() == 1) return region.reductions[0];
  return region;
}

Pointwise assign(const Tensor& y, const Expression& formula) { return {{{y, formula}}}; }

const Operation& Pointwise::operation() {
  static const Operation op =
      define<Pointwise>({.name = "pointwise",
                         .fields = pointwise_fields,
                         .validate = validate_pointwise,
                         .reference = pointwise_reference,
                         .engines = {
                             {"cpu", DeviceKind::cpu, pointwise::cpu_pointwise},
#if CORTADO_WITH_CUDA
                             {"generated", DeviceKind::cuda, pointwise::generated_pointwise},
#endif
                         }});
  return op;
}

const Operation& Reduce::operation() {
  static const Operation op =
      define<Reduce>({.name = "reduce",
                      .fields = reduce_fields,
                      .validate = validate_reduce,
                      .reference = reduce_reference,
                      .engines = {
                          {"cpu", DeviceKind::cpu, pointwise::cpu_reduce},
#if CORTADO_WITH_CUDA
                          {"generated", DeviceKind::cuda, pointwise::generated_reduce},
#endif
                      }});
  return op;
}

const Operation& Region::operation() {
  static const Operation op =
      define<Region>({.name = "region",
                      .fields =
                          [](Region& p, Fields& f) {
                            f.in_place(Fields::kAny, Fields::kAny);
                            region_fields(p, f);
                          },
                      .validate = validate_region,
                      .reference = region_reference,
                      .engines = {
                          {"cpu", DeviceKind::cpu, pointwise::cpu_region},
#if CORTADO_WITH_CUDA
                          {"generated", DeviceKind::cuda, pointwise::generated_region},
#endif
                      }});
  return op;
}

const Operation& CheckRange::operation() {
  static const Operation op =
      define<CheckRange>({.name = "check_range",
                          .fields = check_range_fields,
                          .validate = validate_check_range,
                          .reference = check_range_reference,
                          .engines = {
                              {"cpu", DeviceKind::cpu, pointwise::cpu_check_range},
#if CORTADO_WITH_CUDA
                              {"general", DeviceKind::cuda, pointwise::general_check_range},
#endif
                          }});
  return op;
}

}  // namespace cortado
