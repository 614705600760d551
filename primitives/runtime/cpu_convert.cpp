// Conversion between element types in host memory.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "plan/reference.hpp"
#include "runtime/numeric.hpp"
#include "runtime/parallel.hpp"

namespace cortado {
namespace {

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_f16(uint16_t bits) {
  // Moved into a float's fields, the value is too small by the difference of the exponent biases.
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  const float value = (bits & 0x7c00U) == 0x7c00U ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                                  : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -value : value;
}

inline uint16_t to_f16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  const float magnitude = std::fabs(value);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  if (std::isnan(value)) return 0x7fff;
  if (magnitude >= 65520.0F) return sign | 0x7c00U;
  // A subnormal: adding 0.5 makes the float unit round at 2^-24, which is f16's last place.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ffU);
  return sign | (bits - (112U << 23) + 0xfffU + (bits >> 13 & 1)) >> 13;
}

template <class Integer>
Integer saturate(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value)) return 0;
  return static_cast<Integer>(
      std::nearbyint(std::clamp<double>(value, Limits::min(), Limits::max())));
}

// The unit-stride loop stands apart so that it is vectorised.
template <class From, class To, class Convert>
[[gnu::always_inline]] inline void convert(const void* from, int64_t from_stride, void* to,
                                           int64_t to_stride, int64_t count, Convert one) {
  const auto* in = static_cast<const From*>(from);
  auto* out = static_cast<To*>(to);
  if (from_stride == 1 && to_stride == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] = one(in[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i * to_stride] = one(in[i * from_stride]);
  }
}

constexpr auto kCast = [](auto value) { return static_cast<float>(value); };

// Calls row(byte offset, stride, first logical index, length) for each run along the last axis.
template <class Row>
void for_each_row(const Tensor& tensor, Row row) {
  const int64_t count = tensor.count();
  if (count == 0) return;
  if (tensor.is_packed()) return row(0, 1, 0, count);
  const int last = tensor.rank() - 1;
  Dims at(tensor.rank());
  int64_t offset = 0;
  for (int64_t first = 0; first < count; first += tensor.sizes[last]) {
    row(offset * size_of(tensor.type), tensor.strides[last], first, tensor.sizes[last]);
    for (int axis = last - 1; axis >= 0; --axis) {
      offset += tensor.strides[axis];
      if (++at[axis] < tensor.sizes[axis]) break;
      offset -= at[axis] * tensor.strides[axis];
      at[axis] = 0;
    }
  }
}

}  // namespace

CORTADO_VECTORIZED
void to_floats(DataType type, const void* from, int64_t stride, float* to, int64_t count) {
  switch (type) {
    case DataType::bf16: return convert<uint16_t, float>(from, stride, to, 1, count, from_bf16);
    case DataType::f16: return convert<uint16_t, float>(from, stride, to, 1, count, from_f16);
    case DataType::u8: return convert<uint8_t, float>(from, stride, to, 1, count, kCast);
    case DataType::i32: return convert<int32_t, float>(from, stride, to, 1, count, kCast);
    default: return convert<float, float>(from, stride, to, 1, count, kCast);
  }
}

CORTADO_VECTORIZED
void from_floats(DataType type, const float* from, void* to, int64_t stride, int64_t count) {
  switch (type) {
    case DataType::bf16: return convert<float, uint16_t>(from, 1, to, stride, count, to_bf16);
    case DataType::f16: return convert<float, uint16_t>(from, 1, to, stride, count, to_f16);
    case DataType::u8:
      return convert<float, uint8_t>(from, 1, to, stride, count, saturate<uint8_t>);
    case DataType::i32:
      return convert<float, int32_t>(from, 1, to, stride, count, saturate<int32_t>);
    default: return convert<float, float>(from, 1, to, stride, count, kCast);
  }
}

void store_values(const Tensor& tensor, const float* values, void* data) {
  for_each_row(tensor, [&](int64_t offset, int64_t stride, int64_t first, int64_t length) {
    from_floats(tensor.type, values + first, static_cast<std::byte*>(data) + offset, stride,
                length);
  });
}

void load_values(const Tensor& tensor, const void* data, float* values) {
  for_each_row(tensor, [&](int64_t offset, int64_t stride, int64_t first, int64_t length) {
    to_floats(tensor.type, static_cast<const std::byte*>(data) + offset, stride, values + first,
              length);
  });
}

void store_doubles(const Tensor& tensor, const double* values, void* data) {
  if (tensor.type != DataType::i32) {
    return store_values(tensor, std::vector<float>(values, values + tensor.count()).data(), data);
  }
  for_each_row(tensor, [&](int64_t offset, int64_t stride, int64_t first, int64_t length) {
    convert<double, int32_t>(values + first, 1, static_cast<std::byte*>(data) + offset, stride,
                             length, saturate<int32_t>);
  });
}

void load_doubles(const Tensor& tensor, const void* data, double* values) {
  if (tensor.type != DataType::i32) {
    std::vector<float> floats(tensor.count());
    load_values(tensor, data, floats.data());
    std::ranges::copy(floats, values);
    return;
  }
  for_each_row(tensor, [&](int64_t offset, int64_t stride, int64_t first, int64_t length) {
    convert<int32_t, double>(static_cast<const std::byte*>(data) + offset, stride, values + first,
                             1, length, [](int32_t value) { return value; });
  });
}

double round_to(DataType type, double value) {
  switch (type) {
    case DataType::bf16: return from_bf16(to_bf16(static_cast<float>(value)));
    case DataType::f16: return from_f16(to_f16(static_cast<float>(value)));
    case DataType::u8: return saturate<uint8_t>(value);
    case DataType::i32: return saturate<int32_t>(value);
    default: return static_cast<float>(value);
  }
}

}  // namespace cortado
