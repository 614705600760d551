#include "core/operation.hpp"
#include "cortado/conv.hpp"

namespace cortado {

const std::vector<const Operation*>& all_operations() {
  static const std::vector<const Operation*> kOperations = {
      // clang-format off
      &ConvForward::operation(), &ConvBackwardData::operation(), &ConvBackwardFilter::operation(),
      // clang-format on
  };
  return kOperations;
}

}  // namespace cortado
