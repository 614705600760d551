// Formulas as people write them, by recursive descent. From the loosest to the tightest: a
// comparison, + and -, * and /, a sign, and ^ or **, which goes from the right.
#include <algorithm>
#include <cctype>
#include <charconv>
#include <numbers>

#include "cortado/formula.hpp"
#include "cortado/require.hpp"
#include "formula/canonical.hpp"

namespace cortado::formula {
namespace {

using Arguments = std::vector<Expression>;

// A gradient's text grows with the square of its formula's, and is compiled into a kernel.
constexpr int kMostOperations = 300;

struct Callable {
  size_t arguments = 1;
  Expression (*make)(const Arguments&) = nullptr;
};

template <Expression (*kFunction)(const Expression&)>
constexpr Callable kUnary = {1, [](const Arguments& a) { return kFunction(a[0]); }};
template <Expression (*kFunction)(const Expression&, const Expression&)>
constexpr Callable kBinary = {2, [](const Arguments& a) { return kFunction(a[0], a[1]); }};

Expression relu(const Expression& x) { return max(x, 0); }
Expression sin(const Expression& x) { return cos(x - std::numbers::pi / 2); }
Expression softplus(const Expression& x) {
  return select(x > 0, x + log1p(exp(-x)), log1p(exp(x)));
}

// A square is a product, which is quicker and exact.
Expression raised(const Expression& base, const Expression& exponent) {
  return exponent.same_as(2) ? base * base : pow(base, exponent);
}

const std::map<std::string, Callable, std::less<>> kFunctions = {
    {"abs", kUnary<abs>},
    {"cos", kUnary<cos>},
    {"erf", kUnary<erf>},
    {"exp", kUnary<exp>},
    {"expm1", kUnary<expm1>},
    {"floor", kUnary<floor>},
    {"log", kUnary<log>},
    {"log1p", kUnary<log1p>},
    {"relu", kUnary<relu>},
    {"rsqrt", kUnary<rsqrt>},
    {"sigmoid", kUnary<sigmoid>},
    {"sin", kUnary<sin>},
    {"softplus", kUnary<softplus>},
    {"sqrt", kUnary<sqrt>},
    {"tanh", kUnary<tanh>},
    {"max", kBinary<max>},
    {"min", kBinary<min>},
    {"pow", kBinary<raised>},
    {"clip", {3, [](const Arguments& a) { return min(max(a[0], a[1]), a[2]); }}},
    {"select", {3, [](const Arguments& a) { return select(a[0], a[1], a[2]); }}}};

template <class Map>
std::string names_in(const Map& map) {
  std::string text;
  for (const auto& entry : map) text += (text.empty() ? "" : ", ") + entry.first;
  return text;
}

// Counts the formula as a tree, and stops once the budget is spent.
bool fits(const Expression& e, int& budget) {
  if (!e.arguments().empty() && --budget < 0) return false;
  return std::ranges::all_of(e.arguments(),
                             [&](const Expression& argument) { return fits(argument, budget); });
}

class InfixParser {
 public:
  InfixParser(std::string_view text, const std::map<std::string, Expression>& names)
      : text_(text), names_(names) {}

  Expression whole() {
    Expression result = comparison();
    if (next() != '\0' || at_ < text_.size())
      refuse(at_, next() == ')'   ? "this ) closes nothing"
                  : next() == '=' ? "a comparison is written =="
                  : next() == '?' ? "a choice is written select(condition, a, b)"
                  : next() == '&' || next() == '|'
                      ? "conditions are joined with * for and, and max() for or"
                  : next() == '%' ? "a remainder is written a - b * floor(a / b)"
                                  : "an operator such as * is missing here");
    int budget = kMostOperations;
    if (!fits(result, budget)) refuse_length();
    return result;
  }

 private:
  [[noreturn]] static void refuse(size_t at, const std::string& why) { throw Mistake(at, why); }
  [[noreturn]] void refuse_length() const {
    refuse(at_, fmt::format("a formula may have {} operations; split it", kMostOperations));
  }

  char next() {
    while (at_ < text_.size() && std::isspace(static_cast<unsigned char>(text_[at_])) != 0) ++at_;
    return at_ < text_.size() ? text_[at_] : '\0';
  }

  bool take(std::string_view mark) {
    next();
    if (!text_.substr(at_).starts_with(mark)) return false;
    at_ += mark.size();
    if (++marks_ > 4 * kMostOperations) refuse_length();  // this bounds the recursion too
    return true;
  }

  void close(size_t opened) {
    if (!take(")")) refuse(at_, fmt::format("the ( at column {} needs its ) here", opened + 1));
  }

  Expression comparison() {
    Expression a = sum();
    const auto compared = [&](Expression result) {
      if (next() == '<' || next() == '>')
        refuse(at_, "comparisons do not chain; multiply them, as in (0 < x) * (x < 1)");
      return result;
    };
    if (take("<=")) return compared(a <= sum());
    if (take(">=")) return compared(a >= sum());
    if (take("==")) return compared(equal(a, sum()));
    if (take("!=")) return compared(1 - equal(a, sum()));
    if (take("<")) return compared(a < sum());
    if (take(">")) return compared(a > sum());
    return a;
  }

  Expression sum() {
    for (Expression a = product();;) {
      if (take("+")) {
        a = a + product();
      } else if (take("-")) {
        a = a - product();
      } else {
        return a;
      }
    }
  }

  Expression product() {
    for (Expression a = signed_power();;) {
      if (take("*")) {
        a = a * signed_power();
      } else if (take("/")) {
        a = a / signed_power();
      } else {
        return a;
      }
    }
  }

  Expression signed_power() {
    if (take("+")) return signed_power();
    if (take("-")) {
      const Expression a = signed_power();
      return a.function() == Function::constant ? Expression(-a.constant()) : -a;
    }
    const Expression base = operand();
    return take("^") || take("**") ? raised(base, signed_power()) : base;
  }

  Expression operand() {
    const auto first = static_cast<unsigned char>(next());
    const size_t start = at_;
    if (take("(")) {
      Expression inner = comparison();
      close(start);
      return inner;
    }
    if (std::isdigit(first) != 0 || first == '.') return number();
    while (at_ < text_.size() &&
           (std::isalnum(static_cast<unsigned char>(text_[at_])) != 0 || text_[at_] == '_'))
      ++at_;
    const std::string name(text_.substr(start, at_ - start));
    if (name.empty())
      refuse(start, start == text_.size() ? "it ends where a value should follow"
                                          : "a number, a name or ( should stand here");
    if (next() == '(') return call(name, start);
    if (names_.contains(name)) return names_.at(name);
    if (name == "pi") return std::numbers::pi;
    refuse(start, kFunctions.contains(name) ? name + " needs its arguments in ( )"
                                            : fmt::format("there is no \"{}\"; the names are {}",
                                                          name, names_in(names_)));
  }

  Expression number() {
    float value = 0;
    const auto [end, error] = std::from_chars(&text_[at_], text_.data() + text_.size(), value);
    if (error != std::errc()) refuse(at_, "this is no number that FP32 holds");
    at_ = end - text_.data();
    return value;
  }

  Expression call(const std::string& name, size_t start) {
    const auto found = kFunctions.find(name);
    if (found == kFunctions.end())
      refuse(start,
             fmt::format("there is no function \"{}\"; there are {}", name, names_in(kFunctions)));
    const size_t opened = at_;
    take("(");
    Arguments arguments = {comparison()};
    while (take(",")) arguments.push_back(comparison());
    close(opened);
    if (arguments.size() != found->second.arguments)
      refuse(start, fmt::format("{} takes {} arguments, not {}", name, found->second.arguments,
                                arguments.size()));
    return found->second.make(arguments);
  }

  std::string_view text_;
  const std::map<std::string, Expression>& names_;
  size_t at_ = 0;
  int marks_ = 0;
};

}  // namespace

Expression parse(std::string_view text, const std::map<std::string, Expression>& names) {
  return canonical(InfixParser(text, names).whole());
}

}  // namespace cortado::formula
