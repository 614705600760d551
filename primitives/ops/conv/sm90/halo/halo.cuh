// What the host tells the halo kernel of fprop and dgrad (halo_kernel.cuh).
#pragma once

#include "cuda/sm90/tma.cuh"
#include "ops/conv/sm90/output.cuh"

namespace cortado::sm90 {

// The batch is seen as one tall image: its images lie one under another, `period` rows apart, with
// their padding between them. So tiles fit any height, and only the rows of padding are wasted.
// In 3-D each frame is such an image, and each frame under the filter has its own patches.
struct HaloParams {
  static constexpr int kTileWidth = 8;
  static constexpr int kTileHeight = 32;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kBarrierBytes = 1024;
  static constexpr int kPatchStages = 2;  // a third gains nothing (H100, 64 to 128 channels)
  static constexpr int kTapBytes = 64 * kRowBytes;
  static constexpr Slabs kSlabs{kTileWidth * kTileHeight / 64, 64};

  CUtensorMap image;  // x or dy, in boxes of one row of a patch
  CUtensorMap filter;
  OutputParams output;
  uint32_t tiles;
  Divisor channel_tiles;  // over all groups
  Divisor channel_tiles_in_group;
  Divisor tiles_across;
  Divisor period;
  Divisor frames;  // of one sample of the result
  int images;
  int height;  // of the result, as is the next
  int width;
  int first_d;  // where the window of an image's first result starts
  int first_h;
  int first_w;
  int source_channels;  // of one group, as is the next
  int result_channels;
  int chunks;       // of 128 bytes of source channels
  int last_slices;  // of 32 bytes, in the last chunk
  int filter_depth;
  int next_frame;  // from one tap to the next in depth
  int taps;        // in one frame
  int filter_width;
  bool reversed;          // the filter's last tap meets the window's first pixel
  uint32_t next_tap;      // bytes of the patch, along a row of the filter
  uint32_t next_tap_row;  // and from one row of the filter to the next
  int patch_rows;
  uint32_t patch_row_bytes;
  uint32_t patch_bytes;  // of a stage
  uint32_t tap_stages;

  constexpr int patches() const { return filter_depth * chunks; }  // of one tile
};

using HaloKernel = void (*)(HaloParams);

template <class T>
HaloKernel halo_kernel(bool backward, Extras extras);

}  // namespace cortado::sm90
