#include "formula/given.hpp"

#include <unordered_map>

namespace cortado {

const Expression& given() {
  static const Expression leaf(Function::given, {});
  return leaf;
}

Expression applied(const Expression& formula, const Expression& value) {
  std::unordered_map<const void*, Expression> done;  // sharing can make a formula a huge tree
  const auto walk = [&](const auto& self, const Expression& e) -> Expression {
    if (e.arguments().empty()) return is_given(e) ? value : e;
    if (const auto known = done.find(&e.arguments()); known != done.end()) return known->second;
    std::vector<Expression> arguments;
    for (const Expression& argument : e.arguments()) arguments.push_back(self(self, argument));
    return done[&e.arguments()] = Expression(e.function(), std::move(arguments), e.number());
  };
  return walk(walk, formula);
}

}  // namespace cortado
