// Formulas as nested calls: "select(less(uniform(in1,7),0.5),0,multiply(in0,2))". The last argument
// of `index` and `uniform` is their number.
#include <algorithm>

#include "cortado/require.hpp"
#include "formula/given.hpp"
#include "plan/text.hpp"

namespace cortado {
namespace {

constexpr const char* kNames[] = {
    "constant", "tensor", "index",      "given",    "uniform",  "negate", "abs",     "exp",
    "expm1",    "log",    "log1p",      "sqrt",     "rsqrt",    "tanh",   "sigmoid", "erf",
    "cos",      "floor",  "add",        "subtract", "multiply", "divide", "min",     "max",
    "pow",      "less",   "less_equal", "equal",    "select"};
static_assert(std::size(kNames) == static_cast<size_t>(Function::select) + 1);

constexpr int kMaxDepth = 500;

bool has_number(Function function) {
  return function == Function::index || function == Function::uniform;
}

class FormulaParser {
 public:
  FormulaParser(std::string_view text, const std::vector<Tensor>& inputs)
      : text_(text), rest_(text), inputs_(inputs) {}

  Expression whole() {
    Expression formula = expression(0);
    require(rest_.empty(), "the formula '{}' has '{}' left over", text_, rest_);
    return formula;
  }

 private:
  std::string_view word() {
    const std::string_view found = rest_.substr(0, rest_.find_first_of("(),"));
    rest_.remove_prefix(found.size());
    return found;
  }

  bool skip(char mark) {
    const bool there = rest_.starts_with(mark);
    rest_.remove_prefix(there ? 1 : 0);
    return there;
  }

  Expression leaf(std::string_view name) const {
    if (name == "given") return given();
    if (!name.starts_with("in") || name == "inf") return parse_float(name);
    const int64_t input = parse_integer(name.substr(2));
    require(input >= 0 && input < std::ssize(inputs_), "the formula reads {}, which is not given",
            name);
    return inputs_[input];
  }

  Expression expression(int depth) {
    require(depth < kMaxDepth, "a formula may nest {} calls at most", kMaxDepth);
    const std::string_view name = word();
    if (!skip('(')) return leaf(name);
    const auto* found = std::ranges::find(kNames, name);
    require(found != std::end(kNames), "formulas have no function '{}'", name);
    const auto function = static_cast<Function>(found - std::begin(kNames));
    std::vector<Expression> arguments;
    while (function != Function::index) {
      arguments.push_back(expression(depth + 1));
      if (!skip(',') || has_number(function)) break;
    }
    const int64_t number = has_number(function) ? parse_integer(word()) : 0;
    require(skip(')'), "the formula '{}' lacks a ')'", text_);
    return {function, std::move(arguments), number};
  }

  std::string_view text_;
  std::string_view rest_;
  const std::vector<Tensor>& inputs_;
};

}  // namespace

const char* function_name(Function function) { return kNames[static_cast<int>(function)]; }

std::string print_formula(const Expression& formula, const std::vector<Tensor>& inputs) {
  if (formula.function() == Function::constant) return fmt::format("{}", formula.constant());
  if (formula.function() == Function::given) return "given";
  if (formula.function() == Function::tensor) {
    return fmt::format("in{}", std::ranges::find(inputs, formula.tensor()) - inputs.begin());
  }
  std::string text = std::string(function_name(formula.function())) + "(";
  for (const Expression& argument : formula.arguments())
    text += print_formula(argument, inputs) + ",";
  if (has_number(formula.function())) text += std::to_string(formula.number()) + ",";
  text.back() = ')';
  return text;
}

Expression parse_formula(std::string_view text, const std::vector<Tensor>& inputs) {
  return FormulaParser(text, inputs).whole();
}

}  // namespace cortado
