#include "formula/device_code.hpp"

#include <algorithm>
#include <optional>

#include "cortado/require.hpp"

namespace cortado::pointwise {
namespace {

struct Spelling {
  const char* text;  // {0}, {1} and {2} are the arguments
  double instructions = 1;
};

Spelling spelling(Function function, bool brief) {
  if (brief && function == Function::exp) return {"brief_exp({0})", 2};
  if (brief && function == Function::sigmoid) return {"brief_sigmoid({0})", 4};
  if (brief && function == Function::erf) return {"brief_erf({0})", 10};
  switch (function) {
    case Function::negate: return {"-{0}", 0};
    case Function::abs: return {"fabsf({0})", 0};
    case Function::exp: return {"expf({0})", 9};
    case Function::expm1: return {"expm1f({0})", 24};
    case Function::log: return {"logf({0})", 24};
    case Function::log1p: return {"log1pf({0})", 28};
    case Function::sqrt: return {"sqrtf({0})", 9};
    case Function::rsqrt: return {"rsqrtf({0})", 4};
    case Function::tanh: return {"tanhf({0})", 16};
    case Function::sigmoid: return {"1 / (1 + expf(-{0}))", 18};
    case Function::erf: return {"erff({0})", 26};
    case Function::cos: return {"cosf({0})", 30};
    case Function::floor: return {"floorf({0})"};
    // Half of the sums and products pair up into one instruction.
    case Function::add: return {"{0} + {1}", 0.75};
    case Function::subtract: return {"{0} - {1}", 0.75};
    case Function::multiply: return {"{0} * {1}", 0.75};
    case Function::divide: return {"{0} / {1}", 10};
    case Function::min: return {"least({0}, {1})"};
    case Function::max: return {"greatest({0}, {1})"};
    case Function::pow: return {"powf({0}, {1})", 60};
    case Function::less: return {"{0} < {1}"};
    case Function::less_equal: return {"{0} <= {1}"};
    case Function::equal: return {"{0} == {1}"};
    default: return {"{0} != 0 ? {1} : {2}"};
  }
}

// The x of erf(x) * 0.5 + 0.5. As one function that takes a third fewer instructions, and the
// compiler drops the statements that it leaves unused.
std::optional<int> erf_share_of(const std::vector<Instruction>& code, const Instruction& sum) {
  const auto beside_half = [&](const Instruction& of, Function function) {
    const Instruction* last = of.function == function ? &code[of.arguments[1]] : nullptr;
    const bool half =
        last != nullptr && last->function == Function::constant && last->constant == 0.5F;
    return half ? &code[of.arguments[0]] : nullptr;
  };
  const Instruction* product = beside_half(sum, Function::add);
  const Instruction* erf = product != nullptr ? beside_half(*product, Function::multiply) : nullptr;
  if (erf == nullptr || erf->function != Function::erf) return std::nullopt;
  return erf->arguments[0];
}

}  // namespace

DeviceCode write_code(const LoopNest& nest, bool brief, const std::function<Leaf(size_t)>& leaf) {
  const std::vector<Instruction>& code = nest.code;
  DeviceCode written;
  std::vector<bool> fixed(code.size()), wanted(code.size());  // by a moving value, or as a result
  std::string moving, returned;
  for (const int result : nest.results) wanted[result] = true;
  for (size_t i = 0; i < code.size(); ++i) {
    const std::vector<int>& arguments = code[i].arguments;
    Leaf value;
    if (arguments.empty()) {
      value = leaf(i);
    } else {
      const Instruction& last = code[arguments.back()];
      const bool squares = code[i].function == Function::pow &&
                           last.function == Function::constant && last.constant == 2;
      const Spelling as = squares ? Spelling{"{0} * {0}"} : spelling(code[i].function, brief);
      const auto name = [&](size_t place) { return fmt::format("v{}", arguments[place]); };
      value = {fmt::format(fmt::runtime(as.text), name(0), name(arguments.size() / 2),
                           name(arguments.size() - 1)),
               std::ranges::all_of(arguments, [&](int argument) { return fixed[argument]; })};
      if (const std::optional<int> x = erf_share_of(code, code[i]); brief && x)
        value.text = fmt::format("brief_erf_share(v{})", *x);
      if (!value.fixed) written.instructions += as.instructions;
      for (const int argument : arguments) wanted[argument] = wanted[argument] || !value.fixed;
    }
    fixed[i] = value.fixed;
    const std::string statement = fmt::format("    const float v{} = {};\n", i, value.text);
    (value.fixed ? written.prepare : moving) += statement;
    if (code[i].function == Function::constant) written.evaluate += statement;
  }
  for (size_t i = 0; i < code.size(); ++i) {
    if (!fixed[i] || !wanted[i] || code[i].function == Function::constant) continue;
    written.members += fmt::format(" float v{};", i);
    written.evaluate += fmt::format("    const float v{0} = held.v{0};\n", i);
    returned += fmt::format("v{}, ", i);
    ++written.held;
  }
  written.prepare += fmt::format("    return {{{}}};\n", returned);
  written.evaluate += moving;
  for (size_t i = 0; i < nest.results.size(); ++i)
    written.evaluate += fmt::format("    y[{}] = v{};\n", i, nest.results[i]);
  return written;
}

}  // namespace cortado::pointwise
