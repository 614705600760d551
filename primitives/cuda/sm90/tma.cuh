// The Tensor Memory Accelerator copies a box of a tensor into shared memory and counts the bytes on
// a barrier. Here every box is rows of 128 bytes under the 128-byte swizzle; what lies
// outside the tensor reads as zero and is counted all the same. Coordinates are innermost first.
#pragma once

#ifndef __CUDACC_RTC__
#include <cuda.h>

#include <vector>
#endif

#include "cuda/sm90/barrier.cuh"

namespace cortado::sm90 {

constexpr int kRowBytes = 128;
constexpr int kRowElements = 64;  // of 16 bits

#ifndef __CUDACC_RTC__
// `strides` are those of the axes after the first, in elements. Making a map takes about 0.1 us.
// bf16 and f16 are moved alike; f32 is rounded to TF32 on the way, unless it is called i32.
CUtensorMap tiled_map(const void* data, const Dims& sizes, const Dims& strides, const Dims& box,
                      DataType type = DataType::bf16);

// For loading `pixels` filter windows at a time from a (C, W, H, [D,] N) tensor. Along each spatial
// axis, window origins go from `first` to `last` in steps of `step`; then they wrap to the next
// axis.
CUtensorMap im2col_map(const void* data, const Dims& sizes, const Dims& strides, const Dims& first,
                       const Dims& last, const Dims& step, int pixels, DataType type);
#endif

CORTADO_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define CORTADO_TMA_LOAD(rank, mode) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes "

CORTADO_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Barrier landed, int x, int y) {
  asm volatile(CORTADO_TMA_LOAD("2d", "") "[%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(&map),
               "r"(landed.address), "r"(x), "r"(y)
               : "memory");
}

CORTADO_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Barrier landed, int x, int y,
                             int z, int w) {
  asm volatile(CORTADO_TMA_LOAD("4d", "") "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
               "l"(&map), "r"(landed.address), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

struct Pixel {
  int n, d, h, w;
};

// From a (C, W, H, D, N) tensor.
CORTADO_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Barrier landed, int channel,
                             Pixel corner) {
  asm volatile(CORTADO_TMA_LOAD("5d", "") "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
               "l"(&map), "r"(landed.address), "r"(channel), "r"(corner.w), "r"(corner.h),
               "r"(corner.d), "r"(corner.n)
               : "memory");
}

// One tap of consecutive windows, from the one at `origin` on. The origin must lie in the map's
// range and the channel be a multiple of 8, or the GPU faults. `volume` says that the map has a D.
CORTADO_DEVICE void load_windows(uint32_t to, const CUtensorMap& map, Barrier landed, bool volume,
                                 int channel, Pixel origin, uint16_t tap_d, uint16_t tap_h,
                                 uint16_t tap_w) {
  if (volume) {
    asm volatile(
        CORTADO_TMA_LOAD(
            "5d", ".im2col") "[%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(to),
        "l"(&map), "r"(landed.address), "r"(channel), "r"(origin.w), "r"(origin.h), "r"(origin.d),
        "r"(origin.n), "h"(tap_w), "h"(tap_h), "h"(tap_d)
        : "memory");
  } else {
    asm volatile(
        CORTADO_TMA_LOAD("4d", ".im2col") "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
        "l"(&map), "r"(landed.address), "r"(channel), "r"(origin.w), "r"(origin.h), "r"(origin.n),
        "h"(tap_w), "h"(tap_h)
        : "memory");
  }
}

}  // namespace cortado::sm90
