// Argument checks whose messages carry the values. For C++ files: nvcc is kept away from fmt.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

#include "cortado/error.hpp"
#include "cortado/tensor.hpp"

namespace cortado {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::vformat(message, fmt::make_format_args(args...)));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) throw Error(fmt::vformat(message, fmt::make_format_args(args...)));
}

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
