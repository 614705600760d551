#include "core/operation.hpp"

namespace cortado {

const std::vector<const Operation*>& all_operations() {
  static const std::vector<const Operation*> kOperations = {
      // clang-format off
      // clang-format on
  };
  return kOperations;
}

}  // namespace cortado
