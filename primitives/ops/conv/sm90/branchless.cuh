// Masks and conditional accesses to global memory, for warps that cannot afford a branch.
#pragma once

#include "cuda/words.cuh"

namespace cortado::sm90 {

// Zeroes those of four 16-bit values whose bit is clear.
CORTADO_DEVICE void keep_four_halves(uint32_t nibble, uint32_t& first, uint32_t& second) {
  // The product puts each bit at the top of a byte, and prmt spreads that bit over two bytes.
  const uint32_t signs = nibble * 0x10204080U;
  uint32_t keep;
  asm("prmt.b32 %0, %1, 0, 0x9988;" : "=r"(keep) : "r"(signs));
  first &= keep;
  asm("prmt.b32 %0, %1, 0, 0xbbaa;" : "=r"(keep) : "r"(signs));
  second &= keep;
}

CORTADO_DEVICE uint4 select(bool first, const uint4& a, const uint4& b) {
  return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w};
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
