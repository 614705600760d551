// Hopper's warpgroup matrix instruction, and the descriptors that say where its operands lie.
#pragma once

#include "cuda/sm90/shared.cuh"

namespace cortado::sm90 {

// An operand is K-major if the reduction index is its contiguous one, else MN-major.
enum Major { kKMajor = 0, kMnMajor = 1 };

// Bits 0-13 hold the address, 16-29 the "leading" stride and 32-45 the other stride, all in units
// of 16 bytes. Bits 62-63 select the swizzle.
struct Descriptor {
  uint32_t low;
  uint32_t high;

  CORTADO_DEVICE Descriptor operator+(uint32_t bytes) const { return {low + bytes / 16, high}; }
  CORTADO_DEVICE uint64_t bits() const { return uint64_t{high} << 32 | low; }
};

// Unswizzled, K-major or MN-major: a grid of 8x8 cores, each 128 consecutive bytes. Cores may start
// at any 16 bytes and may overlap.
CORTADO_DEVICE Descriptor core_grid(uint32_t address, uint32_t next_8_of_k, uint32_t next_8_of_mn) {
  return {(address & 0x3ffff) / 16 | next_8_of_k / 16 << 16, next_8_of_mn / 16};
}

// The next two describe rows of 128 bytes under the 128-byte swizzle, as TMA writes them. The
// swizzle follows the address, so an operand may start at any row, and its runs of 8 rows may be
// any number of rows apart.
constexpr uint32_t kSwizzled = 1U << 30;

// A row holds 64 reduction elements. The next 16 are 32 bytes on.
CORTADO_DEVICE Descriptor k_major_rows(uint32_t address, uint32_t next_8_rows = 1024) {
  return {(address & 0x3ffff) / 16, next_8_rows / 16 | kSwizzled};
}
// A row holds 64 elements of M or N for one reduction index. The next 16 rows are 2048 bytes on.
CORTADO_DEVICE Descriptor mn_major_rows(uint32_t address, uint32_t next_64_of_mn,
                                        uint32_t next_8_rows = 1024) {
  return {(address & 0x3ffff) / 16 | next_64_of_mn / 16 << 16, next_8_rows / 16 | kSwizzled};
}

// compute-sanitizer takes an operand of this many rows or columns for consecutive bytes, whatever
// its strides. One that overlaps itself is shorter, so this much shared memory must follow it.
constexpr size_t sanitizer_margin(int length) { return length * 16 * 2; }

// Before a batch of products; after it; and waiting until at most kPending batches are unfinished.
CORTADO_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CORTADO_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
CORTADO_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Starts the products of a row's first `slices` slices of 32 bytes: as one batch if all four
// count, and otherwise in a loop, since a branch inside a batch would serialise it.
template <class F>
CORTADO_DEVICE void multiply_slices(int slices, F multiply_slice) {
  if (slices == 4) {
    begin_products();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) multiply_slice(slice);
    commit_products();
    return;
  }
#pragma unroll 1
  for (int slice = 0; slice < slices; ++slice) {
    begin_products();
    multiply_slice(slice);
    commit_products();
  }
}

// A 64 x kColumns block of FP32 sums spread over a warpgroup. Lane l of warp w holds, for each
// j, values[4j] and [4j + 1] at row 16w + l / 4, columns 8j + 2(l % 4) and the next; values[4j + 2]
// and [4j + 3] are eight rows further down.
template <int kColumns>
struct Accumulators {
  float values[kColumns / 2];

  // Call after wait_for_products(): it stops the compiler from moving reads above the wait.
  CORTADO_DEVICE void settle() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }
};

// multiply<T, a's major, b's major>(d, a, b, keep) starts d = a b + (keep ? d : 0), where a is
// 64 x 16 and b is 16 x kColumns, both in shared memory. PTX wants every register spelled out.
// With T = float the operands are TF32, the reduction is 8 long, and both must be K-major.
// clang-format off
#define CORTADO_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define CORTADO_REGS_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define CORTADO_REGS_10 CORTADO_REGS_8 ",%8,%9"
#define CORTADO_REGS_30 CORTADO_REGS_10 CORTADO_TEN(1) CORTADO_TEN(2)
#define CORTADO_REGS_60 CORTADO_REGS_30 CORTADO_TEN(3) CORTADO_TEN(4) CORTADO_TEN(5)
#define CORTADO_REGS_90 CORTADO_REGS_60 CORTADO_TEN(6) CORTADO_TEN(7) CORTADO_TEN(8)
#define CORTADO_REGS_120 CORTADO_REGS_90 CORTADO_TEN(9) CORTADO_TEN(10) CORTADO_TEN(11)
#define CORTADO_D4(i) "+f"(d.values[i]), "+f"(d.values[i + 1]), "+f"(d.values[i + 2]), "+f"(d.values[i + 3])
#define CORTADO_D8(i) CORTADO_D4(i), CORTADO_D4(i + 4)
#define CORTADO_D16(i) CORTADO_D8(i), CORTADO_D8(i + 8)
#define CORTADO_D32(i) CORTADO_D16(i), CORTADO_D16(i + 16)
#define CORTADO_D64(i) CORTADO_D32(i), CORTADO_D32(i + 32)
#define CORTADO_WGMMA(N, TYPE, REGS, A, B, KEEP, MAJOR_A, MAJOR_B, ...)                          \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #KEEP ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" REGS "}, "   \
               "%" #A ", %" #B ", p, 1, 1, %" #MAJOR_A ", %" #MAJOR_B ";}"                       \
               : __VA_ARGS__                                                                     \
               : "l"(a.bits()), "l"(b.bits()), "r"(int{keep}), "n"(int{kMajorA}), "n"(int{kMajorB}))
#define CORTADO_WGMMA_TF32(N, REGS, A, B, KEEP, MAJOR_A, MAJOR_B, ...)                           \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #KEEP ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #N "k8.f32.tf32.tf32 {" REGS "}, "            \
               "%" #A ", %" #B ", p, 1, 1;}"                                                     \
               : __VA_ARGS__                                                                     \
               : "l"(a.bits()), "l"(b.bits()), "r"(int{keep}))
#define CORTADO_DEFINE_MULTIPLY(N, ...)                                                          \
  template <class T, Major kMajorA, Major kMajorB>                                               \
  CORTADO_DEVICE void multiply(Accumulators<N>& d, Descriptor a, Descriptor b, bool keep) {      \
    if constexpr (std::is_same_v<T, bf16>) {                                                     \
      CORTADO_WGMMA(N, "bf16", __VA_ARGS__);                                                     \
    } else if constexpr (std::is_same_v<T, float>) {                                             \
      static_assert(kMajorA == kKMajor && kMajorB == kKMajor);                                   \
      CORTADO_WGMMA_TF32(N, __VA_ARGS__);                                                        \
    } else {                                                                                     \
      CORTADO_WGMMA(N, "f16", __VA_ARGS__);                                                      \
    }                                                                                            \
  }
CORTADO_DEFINE_MULTIPLY(16, CORTADO_REGS_8, 8, 9, 10, 11, 12, CORTADO_D8(0))
CORTADO_DEFINE_MULTIPLY(32, CORTADO_REGS_10 ",%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, CORTADO_D16(0))
CORTADO_DEFINE_MULTIPLY(64, CORTADO_REGS_30 ",%30,%31", 32, 33, 34, 35, 36, CORTADO_D32(0))
CORTADO_DEFINE_MULTIPLY(128, CORTADO_REGS_60 ",%60,%61,%62,%63", 64, 65, 66, 67, 68, CORTADO_D64(0))
CORTADO_DEFINE_MULTIPLY(192, CORTADO_REGS_90 ",%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100, CORTADO_D64(0), CORTADO_D32(64))
CORTADO_DEFINE_MULTIPLY(256, CORTADO_REGS_120 ",%120,%121,%122,%123,%124,%125,%126,%127", 128, 129, 130, 131, 132, CORTADO_D64(0), CORTADO_D64(64))
// clang-format on

}  // namespace cortado::sm90
