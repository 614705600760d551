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
  // The kernel is tf32_kernel.cuh's. Its products are transposed: `blocks` counts columns, and
  // `width` rows.
  bool tf32 = false;

  constexpr int consumers() const { return down * across * kWarpgroupThreads; }
  constexpr int rows() const { return down * (tf32 ? width : blocks * 64); }
  constexpr int columns() const { return across * (tf32 ? blocks * 64 : width); }
  constexpr int box_channels() const { return tf32 ? kRowElements / 2 : kRowElements; }
  constexpr int row_boxes() const { return rows() / box_channels(); }
  constexpr int column_boxes() const { return columns() / box_channels(); }
  constexpr int most_boxes() const { return rows() > columns() ? row_boxes() : column_boxes(); }
  // One thread cannot issue a step's boxes in the time that the tensor cores take for them.
  constexpr int producers() const { return halo ? 1 : most_boxes() < 4 ? most_boxes() : 4; }
  // Whether there are the registers to sum dy as well.
  constexpr bool can_sum() const { return tf32 || (!halo && blocks * width < 256); }
  // And to apply batch norm to x.
  constexpr bool can_normalize() const { return can_sum() && columns() <= 128; }
  constexpr int threads() const {
    return consumers() + (tf32 ? 2 * kWarpgroupThreads : producers() * kWarpSize);
  }
  // The blocks that a multiprocessor has registers for.
  constexpr int resident() const { return rows() * columns() <= 128 * 64 ? 2 : 1; }
  constexpr int box_bytes() const { return pixels * kRowBytes; }
  constexpr int x_bytes() const {
    return halo ? kPatchSide * kPatchSide * kRowBytes : column_boxes() * box_bytes();
  }
  constexpr int stage_bytes() const {
    return row_boxes() * box_bytes() + (x_bytes() + 1023) / 1024 * 1024;
  }
  // For each of its pixels, a TF32 step keeps shared memory busy for this many cycles, which is
  // longer than the tensor cores work. A row is written, read and written again, and then read for
  // each block of columns. A column is written, and read by each warpgroup down.
  constexpr double tf32_cycles() const {
    return (rows() * (3 + columns() / 64) + columns() * (1 + down)) / 32.0;
  }
};

constexpr WgradTile tf32_tile(int down, int across, int blocks, int width) {
  return {down, across, blocks, width, kWarpSize, false, true};
}

constexpr WgradTile kWgradTiles[] = {
    {2, 1, 2, 128, 64},      {2, 1, 1, 256, 64},      {2, 1, 1, 192, 64},
    {2, 1, 1, 128, 64},      {1, 2, 1, 128, 64},      {2, 1, 2, 64, 64},
    {2, 1, 1, 64, 64},       {1, 1, 1, 64, 128},      {1, 3, 1, 192, 64, true},
    tf32_tile(1, 2, 2, 128), tf32_tile(1, 2, 1, 128), tf32_tile(2, 1, 1, 128),
    tf32_tile(1, 2, 2, 64),  tf32_tile(1, 1, 1, 64)};
constexpr int kWgradBarrierBytes = 1024;

// How the tiles x steps units of work are dealt to the blocks.
enum class Sharing {
  whole,      // whole tiles, written straight to dw with no workspace
  split,      // each tile's steps are dealt out in turn to the same number of blocks
  streamed,   // one even run of units a block, which may cross from one tile into the next
  clustered,  // as split, but a tile's blocks are a cluster, which adds them up and writes dw
};

// A tile's columns are boxes of 128 bytes of one tap's channels: all taps of the first such
// channels, and so on. The last channels may be ragged.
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
  // Of a step: the tile's, or in a cluster an even share. TMA is slow to fill in zeros, so the rows
  // that this leaves in each box are cleared once.
  uint32_t pixels;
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
    box = p.column_tiles.split(tile) * size.column_boxes();
    row = p.row_tiles.split(tile) * size.rows();
    group = tile;
  }

  // Stores what one consumer thread holds in values 4 * quad to 4 * quad + 3 of its blocks.
  CORTADO_DEVICE void store(const WgradParams& p, WgradTile size, int thread, int quad,
                            float4 sums) const {
    const int warpgroup = thread / kWarpgroupThreads;
    // Within the warpgroup's share: where the accumulators' rows and columns put the thread.
    const int down = quad / (size.width / 8) * 64 + thread / kWarpSize % 4 * 16 +
                     thread % kWarpSize / 4 * (size.tf32 ? 2 : 1);
    const int across = quad % (size.width / 8) * 8 + thread % 4 * 2;
    const int k = row + (size.tf32 ? warpgroup / size.across * size.width + across
                                   : warpgroup / size.across * size.blocks * 64 + down);
    const int column = size.tf32 ? warpgroup % size.across * size.blocks * 64 + down
                                 : warpgroup % size.across * size.width + across;
    const int shift = size.tf32 ? 5 : 6;  // divides by box_channels()
    uint32_t chunk = box + (column >> shift);
    const int tap = p.taps.split(chunk);
    const int c = (chunk << shift) + (column & (size.box_channels() - 1));
    if (c >= p.channels) return;
    const int filter_row = p.taps.value * p.channels;
    const int index = (group * p.filters + k) * filter_row +
                      (p.flip ? p.taps.value - 1 - tap : tap) * p.channels + c;
    const int next = size.tf32 ? 1 : 8;  // the row of its other pair
    if (size.tf32) sums = {sums.x, sums.z, sums.y, sums.w};
    if (k < p.filters) p.dw.store_pair(index, sums.x, sums.y);
    if (k + next < p.filters) p.dw.store_pair(index + next * filter_row, sums.z, sums.w);
  }
};

using WgradKernel = void (*)(WgradParams);

// `tile` indexes kWgradTiles.
template <class T>
WgradKernel wgrad_kernel(int tile);

}  // namespace cortado::sm90
