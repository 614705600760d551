// What kernels take from the system's and CUDA's headers, for NVRTC, which may have neither.
#pragma once

#include "include/cortado/types.hpp"

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;

#define NAN __int_as_float(0x7fffffff)

namespace std {
enum class byte : unsigned char {};
template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;
template <bool kFirst, class A, class B>
struct conditional {
  using type = A;
};
template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool kFirst, class A, class B>
using conditional_t = typename conditional<kFirst, A, B>::type;
}  // namespace std

struct alignas(128) CUtensorMap {
  uint64_t opaque[16];
};

namespace cortado {

template <class... Parameters>
constexpr size_t parameter_bytes(void (* /*kernel*/)(Parameters...)) {
  return (sizeof(Parameters) + ...);
}

struct bf16 {
  uint16_t bits;

  bf16() = default;
  bf16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t word = __float_as_uint(value);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

struct f16 {
  uint16_t bits;

  f16() = default;
  f16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

}  // namespace cortado
