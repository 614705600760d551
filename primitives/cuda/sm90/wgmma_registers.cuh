// wgmma with its left operand in registers, which feeds one product's result to the next.
#pragma once

#include "cuda/sm90/wgmma.cuh"

namespace cortado::sm90 {

// multiply<T, b's major>(d, a, b) starts d += a b. `a` is four registers: 16 columns of
// Accumulators, rounded and packed in pairs. They must not change until the product has finished.
// With T = float they are TF32: lane 4g + t has rows g and g + 8 of column t, then of column t + 4.
// clang-format off
#define CORTADO_WGMMA_REGISTERS(N, TYPE, REGS, A, B, MAJOR_B, ...)                               \
  asm volatile("{.reg .pred p; setp.eq.b32 p, 0, 0;\n"                                           \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" REGS "}, "   \
               "{" A "}, %" #B ", p, 1, 1, %" #MAJOR_B ";}"                                      \
               : __VA_ARGS__                                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "n"(int{kMajorB}))
#define CORTADO_WGMMA_REGISTERS_TF32(N, REGS, A, B, MAJOR_B, ...)                                \
  asm volatile("{.reg .pred p; setp.eq.b32 p, 0, 0;\n"                                           \
               "wgmma.mma_async.sync.aligned.m64n" #N "k8.f32.tf32.tf32 {" REGS "}, "            \
               "{" A "}, %" #B ", p, 1, 1;}"                                                     \
               : __VA_ARGS__                                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()))
#define CORTADO_DEFINE_MULTIPLY_REGISTERS(N, ...)                                                \
  template <class T, Major kMajorB>                                                              \
  CORTADO_DEVICE void multiply(Accumulators<N>& d, const uint32_t* a, Descriptor b) {            \
    if constexpr (std::is_same_v<T, bf16>) {                                                     \
      CORTADO_WGMMA_REGISTERS(N, "bf16", __VA_ARGS__);                                           \
    } else if constexpr (std::is_same_v<T, float>) {                                             \
      static_assert(kMajorB == kKMajor);                                                         \
      CORTADO_WGMMA_REGISTERS_TF32(N, __VA_ARGS__);                                              \
    } else {                                                                                     \
      CORTADO_WGMMA_REGISTERS(N, "f16", __VA_ARGS__);                                            \
    }                                                                                            \
  }
CORTADO_DEFINE_MULTIPLY_REGISTERS(64, CORTADO_REGS_30 ",%30,%31", "%32,%33,%34,%35", 36, 37, CORTADO_D32(0))
CORTADO_DEFINE_MULTIPLY_REGISTERS(128, CORTADO_REGS_60 ",%60,%61,%62,%63", "%64,%65,%66,%67", 68, 69, CORTADO_D64(0))
// clang-format on

// Call before begin_products(): it stops the compiler from moving the packing below it.
template <int kCount>
CORTADO_DEVICE void settle(uint32_t (&pairs)[kCount]) {
#pragma unroll
  for (uint32_t& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
}

}  // namespace cortado::sm90
