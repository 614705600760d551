// A tensor seen as lines along one axis: the channels of each pixel, or the classes of each sample.
// Engines that take any type and strides are written against this, on the CPU and on the GPU.
#pragma once

#include <cstdint>

#include "cortado/tensor.hpp"
#include "plan/engine.hpp"
#include "runtime/numeric.hpp"

namespace cortado {

// Returns n % divisor and leaves the quotient in n. Both are non-negative.
CORTADO_HOST_DEVICE int64_t split_index(int64_t& n, int64_t divisor) {
  // A GPU divides 32-bit numbers several times faster.
  const int64_t quotient = ((n | divisor) >> 32) == 0
                               ? static_cast<uint32_t>(n) / static_cast<uint32_t>(divisor)
                               : n / divisor;
  const int64_t remainder = n - quotient * divisor;
  n = quotient;
  return remainder;
}

// Lines are numbered in the logical order of the other axes, so tensors of different layouts agree
// on the numbers. Plain data, which a kernel can take by value.
struct Lines {
  void* data = nullptr;
  DataType type = DataType::none;
  int rank = 0;  // of the other axes, once neighbours that step as one are merged
  int64_t count = 0;
  int64_t length = 0;
  int64_t step = 1;  // from one element of a line to the next
  int64_t sizes[kMaxRank - 1] = {};
  int64_t strides[kMaxRank - 1] = {};

  Lines() = default;
  // An absent tensor has no lines.
  Lines(const Tensor& tensor, int64_t axis);
  Lines(const Arguments& arguments, const Tensor& tensor, int64_t axis) : Lines(tensor, axis) {
    data = arguments.data(tensor);
  }

  CORTADO_HOST_DEVICE explicit operator bool() const { return type != DataType::none; }

  // The offset of a line's first element.
  CORTADO_HOST_DEVICE int64_t start(int64_t line) const {
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = rank - 1; axis > 0; --axis) {
      offset += split_index(line, sizes[axis]) * strides[axis];
    }
    return offset + line * strides[0];
  }

  // True for rows of consecutive elements, all the same distance apart: pitch().
  bool is_matrix() const { return rank <= 1 && step == 1; }
  int64_t pitch() const { return rank == 0 ? length : strides[0]; }

  // The rest is for the CPU. Each call covers `lines` whole lines from `first`, as consecutive
  // floats. Where memory already has that form it is used in place, and `scratch` is not touched.
  const float* read(int64_t first, int64_t lines, float* scratch) const {
    return is_floats(lines) ? static_cast<const float*>(data) + start(first)
                            : gather(first, lines, scratch);
  }
  // Where to compute values that are then given to write().
  float* target(int64_t first, int64_t lines, float* scratch) const {
    return is_floats(lines) ? static_cast<float*>(data) + start(first) : scratch;
  }
  void write(int64_t first, int64_t lines, const float* values) const;

 private:
  bool is_consecutive(int64_t lines) const {
    return step == 1 && (lines == 1 || (rank <= 1 && pitch() == length));
  }
  bool is_floats(int64_t lines) const { return type == DataType::f32 && is_consecutive(lines); }
  const float* gather(int64_t first, int64_t lines, float* scratch) const;
};

// An f32 vector with any stride, which may be absent.
struct Vector {
  float* data = nullptr;
  int64_t step = 1;

  Vector() = default;
  Vector(const Arguments& arguments, const Tensor& tensor)
      : data(arguments.data<float>(tensor)), step(tensor ? tensor.strides[0] : 1) {}

  CORTADO_HOST_DEVICE float& operator[](int64_t i) const { return data[i * step]; }
  CORTADO_HOST_DEVICE float value_or(int64_t i, float absent) const {
    return data != nullptr ? data[i * step] : absent;
  }
};

}  // namespace cortado
