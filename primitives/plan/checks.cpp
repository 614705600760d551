#include "plan/checks.hpp"

namespace cortado {

void require_floating(std::string_view name, const Tensor& tensor) {
  require(static_cast<bool>(tensor), "{} is missing", name);
  require(is_floating(tensor.type), "{} is {}, but must be f32, f16 or bf16", name,
          to_string(tensor.type));
}

void require_tensor(std::string_view name, const Tensor& tensor, DataType type, const Dims& sizes) {
  if (tensor.type == type && tensor.sizes == sizes) return;
  fail("{} is {}, but must be {} with sizes {}", name, tensor ? to_string(tensor) : "missing",
       to_string(type), to_string(sizes));
}

void require_optional(std::string_view name, const Tensor& tensor, DataType type,
                      const Dims& sizes) {
  if (tensor) require_tensor(name, tensor, type, sizes);
}

void require_scalar(std::string_view name, const Tensor& tensor, DataType type) {
  if (tensor.type == type && tensor.count() == 1) return;
  fail("{} is {}, but must be one {} element", name, tensor ? to_string(tensor) : "missing",
       to_string(type));
}

}  // namespace cortado
