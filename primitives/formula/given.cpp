#include "formula/given.hpp"

#include "formula/walks.hpp"

namespace cortado {

const Expression& given() {
  static const Expression leaf(Function::given, {});
  return leaf;
}

Expression applied(const Expression& formula, const Expression& value) {
  return rebuilt(formula, [&](const Expression& leaf) { return is_given(leaf) ? value : leaf; });
}

}  // namespace cortado
