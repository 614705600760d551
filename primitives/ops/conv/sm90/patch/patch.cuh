// The `sm90_patch` engine, for layers with few channels and for stems. An implicit GEMM reads x
// once for each tap, and with few channels that traffic sets its pace. Here the patch of x under an
// 8x8 block of outputs is copied to shared memory once, and the wgmma descriptors do the im2col.
//
// A patch is made of 16-byte units: 8 channels of one pixel or, in a narrow image of under 8
// channels, as many whole neighbouring pixels as fit. Units for neighbouring outputs lie side by
// side, so the 8 units that one row of the block needs for one tap are a core matrix as they stand:
//
//   address = ((phase * rows + row) * octets + octet) * plane_bytes + column * 16
//
// With a stride, column m of phase f starts at pixel m * stride + f * phase_step of the patch.
//
// The last unit of a narrow filter row may hold pixels beyond the filter. Their weights are zero,
// so they count only if they are infinite or NaN.
#pragma once

#include "ops/conv/sm90/output.cuh"
#ifndef __CUDACC_RTC__
#include <vector>

#include "ops/conv/sm90/partial.cuh"
#endif

namespace cortado::sm90 {

constexpr int kBlockSide = 8;
constexpr int kJobBlocks = 2;  // a stage holds the patches of this many consecutive blocks
constexpr int kUnitBytes = 16;
constexpr int kMaxUnits = 288;
constexpr int kMostPatchStages = 8;      // each has a producer warp
constexpr int kPatchWgradThreads = 512;  // at most
constexpr int kPatchRowsInFlight = 10;   // in a producer's registers: those of a 3x3 filter
constexpr int kPatchBarrierBytes = 1024;

// The 8x8 blocks that cover the output pixels.
struct BlockGrid {
  Divisor across;
  Divisor down;
  int height;
  int width;
  uint32_t blocks;
  uint32_t jobs;

  // The image, row and column of a block's first pixel.
  CORTADO_DEVICE int3 corner(uint32_t block) const {
    const int column = across.split(block) * kBlockSide;
    const int row = down.split(block) * kBlockSide;
    return {static_cast<int>(block), row, column};
  }
};

struct PatchLayout {
  PixelRows image;
  int height;
  int width;
  int channels;  // of one group
  int stride_h;
  int stride_w;
  int first_h;  // where the patch of a block at the image's corner starts
  int first_w;
  int unit_pixels;
  bool narrow;
  bool paired;  // a narrow image whose units start at multiples of 4 bytes
  int rows;
  Divisor octets;
  Divisor phases;
  int phase_step;
  Divisor columns;
  uint32_t plane_bytes;
  // A pixel's octets go to different planes, so cp.async takes a cycle and a request to L2 for
  // each. Loads and stores do not, but each round of them waits for the last.
  bool by_registers;
  int prefetched_pixels;  // of each row of a patch, into L2

  constexpr bool scattered() const { return !narrow && !by_registers; }
  // The columns of units in a job, and the times that a producer's lanes each take one or a
  // quarter.
  constexpr uint32_t items() const {
    return kJobBlocks * columns.value * phases.value * octets.value;
  }
  constexpr uint32_t rounds() const { return ceil_div(items() * (narrow ? 4 : 1), kWarpSize); }
  constexpr uint32_t row_bytes() const { return octets.value * plane_bytes; }
  constexpr uint32_t bytes() const { return phases.value * rows * row_bytes(); }
};

// The filter's elements that meet one unit of the patch.
struct FilterUnit {
  int16_t tap;  // of the unit's first pixel; each next pixel's is tap_step on
  uint8_t octet;
  uint8_t pixels;  // a bit for each pixel that has a tap

  // The place of element e among the filter's taps x source channels, or -1.
  CORTADO_DEVICE int element(const PatchLayout& layout, int tap_step, int e) const {
    const int pixel = layout.narrow ? e / layout.channels : 0;
    if ((pixels >> pixel & 1) == 0) return -1;
    return (tap + pixel * tap_step) * layout.channels + octet * 8 + e - pixel * layout.channels;
  }
};

// What fprop, dgrad and wgrad share.
struct PatchCommon {
  BlockGrid grid;
  PatchLayout source;
  int tap_step;
  int taps;
  int result_channels;   // of one group: columns of the product
  Divisor column_tiles;  // of one group
  uint32_t stages;
  uint32_t stage_bytes;
  FilterUnit units[kMaxUnits];
};

struct PatchParams : PatchCommon {
  OutputParams output;
  const uint16_t* filter;
  int slices;  // of two units
  // For each slice, a descriptor's low word, less the patch's address.
  uint32_t slice_offsets[kMaxUnits / 2];
};

// A block of dy in shared memory: a row of 128 bytes for each pixel, swizzled as TMA would.
constexpr int kDyBlockBytes = kBlockSide * kBlockSide * 128;

#ifndef __CUDACC_RTC__
// The product's rows are units, 8 to a bundle; a bundle's units are evenly spaced in the patch.
struct PatchWgradParams : PatchCommon {
  PixelRows dy;
  FilterGradient dw;
  float4* partial;  // [blockIdx.y][blockIdx.x][bundle][accumulator / 4][thread]
  int warpgroups;
  int block_bundles;
  Divisor bundle_sets;
  uint32_t bundle_offsets[kMaxUnits / 8];
  uint32_t bundle_strides[kMaxUnits / 8];
};

// Host side.

struct PlacedUnit {
  FilterUnit unit;
  uint32_t offset;  // in the patch, for the block's first output
};

// Fills in all but the units and the stages, or returns why it cannot. `units` come by filter
// column, then row, then octet.
std::string describe_patch(const Task& task, const Device& device, PatchCommon& p,
                           std::vector<PlacedUnit>& units);
// The tile widths that are worth trying.
std::vector<int> patch_widths(int result_channels);
// The cycles that a producer warp takes to fill one job's patches.
double patch_load_cycles(const PatchLayout& layout);

using PatchKernel = void (*)(PatchParams);
using PatchWgradKernel = void (*)(PatchWgradParams);

template <class T>
PatchKernel patch_kernel(int columns, int consumers, bool backward, Extras extras);
template <class T>
PatchWgradKernel patch_wgrad_kernel(int columns, int bundles_a_warpgroup);
#endif

}  // namespace cortado::sm90
