// What the host tells the implicit-GEMM kernel of wgrad (wgrad_kernel.cuh), and where its sums go.
#pragma once

#include "ops/conv/sm90/partial.cuh"
#include "ops/conv/sm90/windows.cuh"

namespace cortado::sm90 {

constexpr int kSquareSide = 8;
constexpr int kPatchSide = kSquareSide + 2;

// `down` x `across` consumer warpgroups each hold `blocks` x 64 rows by `width` columns.
struct WgradTile {
  int down;
  int across;
  int blocks;
  int width;
  int pixels;  // reduced at each step
  // The columns are the nine taps of a 3x3 filter, or of one frame of it, at stride 1, and a step's
  // pixels are a square. So one patch of x, a pixel wider all round, serves every tap.
  bool halo = false;

  constexpr int consumers() const { return down * across * kWarpgroupThreads; }
  constexpr int rows() const { return down * blocks * 64; }
  constexpr int columns() const { return across * width; }
  // One thread cannot issue a step's boxes in the time that the tensor cores take for them.
  constexpr int producers() const {
    return halo ? 1 : (rows() > columns() ? rows() : columns()) / kRowElements;
  }
  // Whether a consumer has the registers to sum dy as well.
  constexpr bool can_sum() const { return !halo && blocks * width < 256; }
  // And to apply batch norm to x.
  constexpr bool can_normalize() const { return can_sum() && columns() <= 128; }
  constexpr int threads() const { return consumers() + producers() * kWarpSize; }
  constexpr int box_bytes() const { return pixels * kRowBytes; }
  constexpr int x_bytes() const {
    return halo ? kPatchSide * kPatchSide * kRowBytes : columns() / kRowElements * box_bytes();
  }
  constexpr int stage_bytes() const {
    return rows() / kRowElements * box_bytes() + (x_bytes() + 1023) / 1024 * 1024;
  }
};

constexpr WgradTile kWgradTiles[] = {
    {2, 1, 2, 128, 64}, {2, 1, 1, 256, 64}, {2, 1, 1, 192, 64}, {2, 1, 1, 128, 64},
    {1, 2, 1, 128, 64}, {2, 1, 2, 64, 64},  {1, 1, 1, 64, 128}, {1, 3, 1, 192, 64, true}};
constexpr int kWgradBarrierBytes = 1024;

// How the tiles x steps units of work are dealt to the blocks.
enum class Sharing {
  whole,     // whole tiles, written straight to dw with no workspace
  split,     // each tile's steps are dealt out in turn to the same number of blocks
  streamed,  // one even run of units a block, which may cross from one tile into the next
};

// A tile's columns are boxes of 64 channels of one tap: all taps of the first 64 channels, and so
// on. The last channels may be ragged.
struct WgradParams {
  CUtensorMap dy;
  CUtensorMap x;
  Windows windows;  // with a halo, one for each square
  FilterGradient dw;
  float4* partial;        // [slot][accumulator / 4][consumer thread]
  float* dshift;          // optional, when split: the sums of dy's channels
  float* partial_dshift;  // [slot][row]
  Sharing sharing;
  uint32_t splits;
  bool x_is_dy;     // and there is one tile, so that the boxes of x serve for both
  bool last_first;  // the order of the steps
  uint32_t blocks;
  uint32_t tiles;
  uint32_t steps;
  uint32_t stages;
  Divisor row_tiles;  // of one group, as are the next four
  Divisor column_tiles;
  int channels;
  int filters;
  int boxes;
  Divisor filter_size[kConvAxes];
  int dilation[kConvAxes];
  Divisor taps;
  bool flip;

  CORTADO_DEVICE uint32_t step_at(uint32_t i) const { return last_first ? steps - 1 - i : i; }
};

struct WgradCorner {
  int group;
  int row;
  int box;

  CORTADO_DEVICE WgradCorner(const WgradParams& p, WgradTile size, uint32_t tile) {
    box = p.column_tiles.split(tile) * (size.columns() / kRowElements);
    row = p.row_tiles.split(tile) * size.rows();
    group = tile;
  }

  // Stores what one consumer thread holds in values 4 * quad to 4 * quad + 3 of its blocks.
  CORTADO_DEVICE void store(const WgradParams& p, WgradTile size, int thread, int quad,
                            float4 sums) const {
    const int warpgroup = thread / kWarpgroupThreads;
    const int block = warpgroup / size.across * size.blocks + quad / (size.width / 8);
    const int k = row + block * 64 + thread / kWarpSize % 4 * 16 + thread % kWarpSize / 4;
    const int column =
        warpgroup % size.across * size.width + quad % (size.width / 8) * 8 + thread % 4 * 2;
    uint32_t chunk = box + column / kRowElements;
    const int tap = p.taps.split(chunk);
    const int c = chunk * kRowElements + column % kRowElements;
    if (c >= p.channels) return;
    const int filter_row = p.taps.value * p.channels;
    const int index = (group * p.filters + k) * filter_row +
                      (p.flip ? p.taps.value - 1 - tap : tap) * p.channels + c;
    if (k < p.filters) p.dw.store_pair(index, sums.x, sums.y);
    if (k + 8 < p.filters) p.dw.store_pair(index + 8 * filter_row, sums.z, sums.w);
  }
};

using WgradKernel = void (*)(WgradParams);

// `tile` indexes kWgradTiles.
template <class T>
WgradKernel wgrad_kernel(int tile);

}  // namespace cortado::sm90
