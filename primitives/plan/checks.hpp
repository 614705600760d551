// The checks that operations make of their operands.
#pragma once

#include <string_view>

#include "cortado/require.hpp"
#include "cortado/tensor.hpp"

namespace cortado {

// The tensor is present, and f32, f16 or bf16.
void require_floating(std::string_view name, const Tensor& tensor);
// The tensor is present, with this type and these sizes.
void require_tensor(std::string_view name, const Tensor& tensor, DataType type, const Dims& sizes);
// The same, if it is present.
void require_optional(std::string_view name, const Tensor& tensor, DataType type,
                      const Dims& sizes);
// The tensor is present, with this type and one element.
void require_scalar(std::string_view name, const Tensor& tensor, DataType type);

}  // namespace cortado
