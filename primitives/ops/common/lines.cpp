#include "ops/common/lines.hpp"

#include <cstddef>

namespace cortado {

Lines::Lines(const Tensor& tensor, int64_t axis) : type(tensor.type) {
  if (!tensor) return;
  count = 1;
  length = tensor.sizes[axis];
  step = length > 1 ? tensor.strides[axis] : 1;
  for (int other = 0; other < tensor.rank(); ++other) {
    const int64_t size = tensor.sizes[other];
    const int64_t stride = tensor.strides[other];
    if (other == axis || size == 1) continue;
    count *= size;
    if (rank > 0 && strides[rank - 1] == size * stride) {
      sizes[rank - 1] *= size;
    } else {
      sizes[rank++] = size;
    }
    strides[rank - 1] = stride;
  }
}

const float* Lines::gather(int64_t first, int64_t lines, float* scratch) const {
  const int64_t together = is_consecutive(lines) ? lines : 1;
  for (int64_t i = 0; i < lines; i += together) {
    const std::byte* from = static_cast<const std::byte*>(data) + start(first + i) * size_of(type);
    to_floats(type, from, step, scratch + i * length, together * length);
  }
  return scratch;
}

void Lines::write(int64_t first, int64_t lines, const float* values) const {
  const int64_t together = is_consecutive(lines) ? lines : 1;
  for (int64_t i = 0; i < lines; i += together) {
    void* to = static_cast<std::byte*>(data) + start(first + i) * size_of(type);
    if (to != values) from_floats(type, values + i * length, to, step, together * length);
  }
}

}  // namespace cortado
