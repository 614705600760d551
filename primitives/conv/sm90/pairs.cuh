// What the epilogue does to packed 16-bit values, and its accesses to global memory. None of it
// branches.
#pragma once

#include "core/kernel.cuh"

namespace cortado::sm90 {

// Arithmetic on two 16-bit values at once.
template <class T>
struct Pairs {
  using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;

  CORTADO_DEVICE static Pair from(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
  CORTADO_DEVICE static uint32_t bits(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }
  CORTADO_DEVICE static Pair both(float value) { return from(pack_pair<T>(value, value)); }

  CORTADO_DEVICE static uint32_t at_least(uint32_t pair, float floor) {
    return bits(__hmax2_nan(from(pair), both(floor)));
  }
  CORTADO_DEVICE static uint32_t at_most(uint32_t pair, float ceiling) {
    return bits(__hmin2_nan(from(pair), both(ceiling)));
  }
  // All ones in each half where the comparison holds, or either side is NaN.
  CORTADO_DEVICE static uint32_t above(uint32_t pair, float floor) {
    return __hgtu2_mask(from(pair), both(floor));
  }
  CORTADO_DEVICE static uint32_t below(uint32_t pair, float ceiling) {
    return __hltu2_mask(from(pair), both(ceiling));
  }
};

// The low byte has a bit for each of 8 values whose half of passes(pair) is set.
template <class F>
CORTADO_DEVICE uint32_t mask_of(const uint4& octet, F passes) {
  const uint32_t pairs[] = {octet.x, octet.y, octet.z, octet.w};
  uint32_t mask = 0;  // the even values' bits in the low half, and the odd ones' in the high
#pragma unroll
  for (int i = 0; i < 4; ++i) mask |= passes(pairs[i]) & 0x20001U << 2 * i;
  return mask | mask >> 16;
}

// Zeroes those of 8 values whose bit is clear.
CORTADO_DEVICE void apply_mask(uint4& octet, uint32_t mask) {
  const auto gate_four = [](uint32_t nibble, uint32_t& first, uint32_t& second) {
    // The product puts each bit at the top of a byte, and prmt spreads that bit over two bytes.
    const uint32_t signs = nibble * 0x10204080U;
    uint32_t keep;
    asm("prmt.b32 %0, %1, 0, 0x9988;" : "=r"(keep) : "r"(signs));
    first &= keep;
    asm("prmt.b32 %0, %1, 0, 0xbbaa;" : "=r"(keep) : "r"(signs));
    second &= keep;
  };
  gate_four(mask & 15, octet.x, octet.y);
  gate_four(mask >> 4, octet.z, octet.w);
}

template <class T>
CORTADO_DEVICE Octet<T> select(bool first, const Octet<T>& a, const Octet<T>& b) {
  const uint4& u = a.words[0];
  const uint4& v = b.words[0];
  return {{{first ? u.x : v.x, first ? u.y : v.y, first ? u.z : v.z, first ? u.w : v.w}}};
}

CORTADO_DEVICE void store_if(bool wanted, void* to, const uint4& words) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(
          int{wanted}),
      "l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}
CORTADO_DEVICE void store_byte_if(bool wanted, void* to, uint32_t byte) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u8 [%1], %2;}" ::"r"(int{wanted}),
               "l"(to), "r"(byte));
}
CORTADO_DEVICE uint32_t load_byte_if(bool wanted, const void* from, uint32_t otherwise) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.u8 %0, [%2];}"
               : "+r"(otherwise)
               : "r"(int{wanted}), "l"(from));
  return otherwise;
}

}  // namespace cortado::sm90
