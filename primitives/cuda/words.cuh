// Work on an octet that needs no conversion to FP32.
#pragma once

#include "cuda/kernel.cuh"

// Returns an operation on the pairs of T in the words a and b. Of its two spellings, CUDA's headers
// serve every card, and the instruction serves NVRTC, which has no headers, on Hopper.
#ifdef __CUDACC_RTC__
#define CORTADO_ON_PAIRS(function, instruction)                \
  if constexpr (std::is_same_v<T, bf16>) {                     \
    asm(instruction ".bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); \
  } else {                                                     \
    asm(instruction ".f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));  \
  }                                                            \
  return a
#else
#define CORTADO_ON_PAIRS(function, instruction)                                 \
  std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2> both[2]; \
  memcpy(both, &a, 4);                                                          \
  memcpy(both + 1, &b, 4);                                                      \
  const auto result = function(both[0], both[1]);                               \
  memcpy(&a, &result, 4);                                                       \
  return a
#endif

namespace cortado {

// Comparing and selecting need no arithmetic, so they work on an octet's 32-bit words as they are:
// two channels at once for 16-bit types.
template <class T>
struct Words {
  static constexpr int kCount = 2 * sizeof(T);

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
      CORTADO_ON_PAIRS(__hmul2, "mul");
    }
  }
  // NaN stays NaN.
  CORTADO_DEVICE static uint32_t at_least(uint32_t a, float floor) {
    const uint32_t b = splat(floor);
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(a) < floor ? b : a;
    } else {
      CORTADO_ON_PAIRS(__hmax2_nan, "max.NaN");
    }
  }
  CORTADO_DEVICE static uint32_t at_most(uint32_t a, float ceiling) {
    const uint32_t b = splat(ceiling);
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(a) > ceiling ? b : a;
    } else {
      CORTADO_ON_PAIRS(__hmin2_nan, "min.NaN");
    }
  }
  // All ones in each channel where a > b or either is NaN.
  CORTADO_DEVICE static uint32_t above(uint32_t a, uint32_t b) {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(a) <= __uint_as_float(b) ? 0 : ~0U;
    } else {
      CORTADO_ON_PAIRS(__hgtu2_mask, "set.gtu.u32");
    }
  }
  CORTADO_DEVICE static uint32_t select(uint32_t mask, uint32_t a, uint32_t b) {
    return (a & mask) | (b & ~mask);
  }
  // Applies the activation to a word, and returns all ones in the channels that pass a gradient.
  template <class Bounds>
  CORTADO_DEVICE static uint32_t activate(Bounds bounds, uint32_t& word) {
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
