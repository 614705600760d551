// For code that walks a formula. Sharing can make a small formula a huge tree, so a walk remembers
// the nodes that it has seen.
#pragma once

#include <unordered_map>

#include "cortado/expression.hpp"

namespace cortado {

// Copies of a formula share their nodes, and so the address of their arguments.
inline const void* identity(const Expression& e) { return &e.arguments(); }

inline bool is_constant(const Expression& e) { return e.function() == Function::constant; }
inline bool is_number(const Expression& e, float value) {
  return is_constant(e) && e.constant() == value;
}

inline Expression make_node(Function function, std::vector<Expression> arguments, int64_t number) {
  return {function, std::move(arguments), number};
}

// Makes the formula anew from its leaves up: leaf(e) for each leaf, and node() for the rest.
template <class Leaf>
Expression rebuilt(const Expression& formula, const Leaf& leaf,
                   decltype(make_node)& node = make_node) {
  std::unordered_map<const void*, Expression> done;
  const auto walk = [&](const auto& self, const Expression& e) -> Expression {
    if (e.arguments().empty()) return leaf(e);
    if (const auto known = done.find(identity(e)); known != done.end()) return known->second;
    std::vector<Expression> arguments;
    for (const Expression& argument : e.arguments()) arguments.push_back(self(self, argument));
    return done[identity(e)] = node(e.function(), std::move(arguments), e.number());
  };
  return walk(walk, formula);
}

}  // namespace cortado
