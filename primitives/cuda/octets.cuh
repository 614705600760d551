// Channels-last tensors as rows of octets, for kernels whose threads each move eight channels of a
// pixel with 16-byte accesses.
#pragma once

#include <initializer_list>
#include <string>

#include "cuda/kernel.cuh"
#include "ops/common/activation_bounds.hpp"
#include "ops/common/lines.hpp"

namespace cortado {

// Why OctetRows cannot address one of these tensors, or "". Absent ones pass.
inline std::string why_not_octets(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (!tensor) continue;
    const Lines lines(tensor, tensor.rank() == 1 ? 0 : 1);
    if (lines.length % 8 != 0) return "the channels are not a multiple of 8";
    if (lines.count == 0) return "the input is empty";
    if (!lines.is_matrix()) return to_string(tensor) + " is not channels last with even pixels";
    const int bytes = tensor.type == DataType::u8 ? 8 : 16;
    if (tensor.alignment() < bytes || lines.pitch() * size_of(tensor.type) % bytes != 0) {
      return to_string(tensor) + " is not aligned to " + std::to_string(bytes) + " bytes";
    }
  }
  return "";
}

// A row is a pixel, and a column is eight of its channels. The pitch lets it be a channel slice.
template <class T>
struct OctetRows {
  T* data;
  int64_t pitch;

  OctetRows(const Arguments& arguments, const Tensor& tensor)
      : data(arguments.data<T>(tensor)), pitch(Lines(tensor, 1).pitch()) {}

  CORTADO_DEVICE explicit operator bool() const { return data != nullptr; }
  CORTADO_DEVICE T* at(int64_t row, int column) const { return data + row * pitch + column * 8; }
  CORTADO_DEVICE Octet<T> load(int64_t row, int column) const {
    return Octet<T>::load(at(row, column));
  }
  CORTADO_DEVICE void store(int64_t row, int column, const Octet<T>& octet) const {
    octet.store(at(row, column));
  }
  // The values as they will be stored.
  CORTADO_DEVICE Octet<T> round(const float (&values)[8]) const { return Octet<T>::pack(values); }
};

// Comparing and selecting need no arithmetic, so they work on an octet's 32-bit words as they are:
// two channels at once for 16-bit types.
template <class T>
struct Words {
  static constexpr int kCount = 2 * sizeof(T);
  using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;

  CORTADO_DEVICE static Pair pair(uint32_t word) {
    Pair both;
    memcpy(&both, &word, 4);
    return both;
  }
  CORTADO_DEVICE static uint32_t bits_of(Pair both) {
    uint32_t bits;
    memcpy(&bits, &both, 4);
    return bits;
  }
  CORTADO_DEVICE static uint32_t& of(Octet<T>& octet, int i) {
    uint4& four = octet.words[i / 4];
    return i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
  }
  CORTADO_DEVICE static uint32_t splat(float value) {
    if constexpr (sizeof(T) == 4) {
      return __float_as_uint(value);
    } else {
      return pack_pair<T>(value, value);
    }
  }
  CORTADO_DEVICE static uint32_t times(uint32_t a, uint32_t b) {
    if constexpr (sizeof(T) == 4) {
      return __float_as_uint(__uint_as_float(a) * __uint_as_float(b));
    } else {
      return bits_of(__hmul2(pair(a), pair(b)));
    }
  }
  // For 16-bit types. NaN stays NaN.
  CORTADO_DEVICE static uint32_t at_least(uint32_t a, float floor) {
    return bits_of(__hmax2_nan(pair(a), pair(splat(floor))));
  }
  CORTADO_DEVICE static uint32_t at_most(uint32_t a, float ceiling) {
    return bits_of(__hmin2_nan(pair(a), pair(splat(ceiling))));
  }
  // All ones in each channel where a > b or either is NaN.
  CORTADO_DEVICE static uint32_t above(uint32_t a, uint32_t b) {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(a) <= __uint_as_float(b) ? 0 : ~0U;
    } else {
      return __hgtu2_mask(pair(a), pair(b));
    }
  }
  CORTADO_DEVICE static uint32_t select(uint32_t mask, uint32_t a, uint32_t b) {
    return (a & mask) | (b & ~mask);
  }
  // Applies the activation to a word, and returns all ones in the channels that pass a gradient.
  CORTADO_DEVICE static uint32_t activate(ActivationBounds bounds, uint32_t& word) {
    const uint32_t over_low = above(word, splat(bounds.low));
    const uint32_t under_high = above(splat(bounds.high), word);
    word = select(over_low, select(under_high, word, splat(bounds.high)), splat(bounds.low));
    return over_low & under_high;
  }
  // Batch norm's mask of an octet is mask_byte() of the union of its words' mask_bits().
  CORTADO_DEVICE static uint32_t mask_bits(int i, uint32_t passes) {
    return passes & (sizeof(T) == 4 ? 1U << i : 0x20001U << (2 * i));
  }
  CORTADO_DEVICE static uint8_t mask_byte(uint32_t bits) {
    return static_cast<uint8_t>(bits | bits >> 16);
  }
};

}  // namespace cortado
