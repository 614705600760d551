// Masks and conditional accesses to global memory, for warps that cannot afford a branch.
#pragma once

#include "cuda/words.cuh"

namespace cortado::sm90 {

// The low byte has a bit for each of 8 values whose half of passes(pair) is set.
template <class T, class F>
CORTADO_DEVICE uint32_t mask_of(const uint4& octet, F passes) {
  const uint32_t pairs[] = {octet.x, octet.y, octet.z, octet.w};
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) bits |= Words<T>::mask_bits(i, passes(pairs[i]));
  return bits | bits >> 16;  // as mask_byte(), less the instruction that clears the rest
}

// Zeroes those of 8 values whose bit is clear.
CORTADO_DEVICE void apply_mask(uint4& octet, uint32_t mask) {
  const auto mask_four = [](uint32_t nibble, uint32_t& first, uint32_t& second) {
    // The product puts each bit at the top of a byte, and prmt spreads that bit over two bytes.
    const uint32_t signs = nibble * 0x10204080U;
    uint32_t keep;
    asm("prmt.b32 %0, %1, 0, 0x9988;" : "=r"(keep) : "r"(signs));
    first &= keep;
    asm("prmt.b32 %0, %1, 0, 0xbbaa;" : "=r"(keep) : "r"(signs));
    second &= keep;
  };
  mask_four(mask & 15, octet.x, octet.y);
  mask_four(mask >> 4, octet.z, octet.w);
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
