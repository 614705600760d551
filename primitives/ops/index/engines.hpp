// The engines of the lookups. Each takes every valid problem.
#pragma once

#include "cortado/index.hpp"
#include "ops/common/lines.hpp"

namespace cortado::lookup {

Offer cpu_gather(const Gather& p, const Device& device);
Offer cpu_gather_backward(const GatherBackward& p, const Device& device);
Offer cpu_top_k(const TopK& p, const Device& device);

Offer general_gather(const Gather& p, const Device& device);
Offer general_gather_backward(const GatherBackward& p, const Device& device);
Offer general_top_k(const TopK& p, const Device& device);

// The row that element i of a vector of indices names, or -1 if the table has no such row.
CORTADO_HOST_DEVICE int64_t row_of(const Lines& indices, int64_t i, int64_t rows) {
  int64_t row = -1;
  if (indices.type == DataType::i32) {
    row = static_cast<const int32_t*>(indices.data)[i * indices.step];
  } else {
    const float index = static_cast<const float*>(indices.data)[i * indices.step];
    if (index > -1 && index < 0x1p62F) row = static_cast<int64_t>(index);
  }
  return row >= 0 && row < rows ? row : -1;
}

// Keys sort as TopK ranks its elements, and are never 0. The low half is the index.
CORTADO_HOST_DEVICE uint64_t rank_key(float value, int64_t index) {
  uint32_t bits = 0;
  if (value != 0) memcpy(&bits, &value, sizeof(bits));  // -0 ties with 0
  const uint32_t order = value != value ? ~0U : (bits >> 31) != 0 ? ~bits : bits | 1U << 31;
  return uint64_t{order} << 32 | static_cast<uint64_t>(index);
}

// Writes element j of a line of f32 or i32 indices.
CORTADO_HOST_DEVICE void store_index(const Lines& indices, int64_t line, int64_t j,
                                     uint32_t index) {
  const int64_t at = indices.start(line) + j * indices.step;
  if (indices.type == DataType::i32) {
    static_cast<int32_t*>(indices.data)[at] = static_cast<int32_t>(index);
  } else {
    static_cast<float*>(indices.data)[at] = static_cast<float>(index);
  }
}

}  // namespace cortado::lookup
