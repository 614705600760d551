// For references that work along one axis of packed values.
#pragma once

#include <cstdint>

#include "cortado/tensor.hpp"

namespace cortado {

// Sizes folded to [outer, length, inner] around an axis. Its outer * inner lines run along it.
struct AxisSplit {
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;

  AxisSplit(const Dims& sizes, int64_t axis) {
    for (int64_t i = 0; i < static_cast<int64_t>(sizes.size()); ++i) {
      (i < axis ? outer : i == axis ? length : inner) *= sizes[i];
    }
  }

  // The same lines with another length.
  AxisSplit resized(int64_t new_length) const { return {{outer, new_length, inner}, 1}; }

  int64_t lines() const { return outer * inner; }
  // The packed index of a line's element i.
  int64_t at(int64_t line, int64_t i) const {
    return (line / inner * length + i) * inner + line % inner;
  }
};

}  // namespace cortado
