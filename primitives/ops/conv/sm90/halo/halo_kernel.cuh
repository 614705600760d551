// Forward pass and data gradient at stride 1. An implicit GEMM fetches its pixels again for each
// tap, which sets its pace when the result has few channels. Here a tile's pixels and their halo, a
// patch, are fetched once, and the wgmma descriptor moves over them.
//
//   rows: 64 channels of the result    columns: 8 x 32 pixels    reduction: channels x taps
//
// The pixels are the columns because a product 256 wide reads shared memory least.
// Warps: 0-3 and 4-7 are two consumer warpgroups that take whole tiles in turn, so one stores its
//   tile while the other multiplies. One lane of warp 8 streams the filter, 64 rows of a
//   tap at a time. One lane each of warps 9-11 has TMA load every third row of the patch of each
//   128 bytes of source channels; one alone would fall behind.
// Shared memory: the barriers (1 KiB), the stages of patches, those of taps, the epilogue's slabs.
// Barriers: a Ring of patches, a Ring of taps, and Turns, which keeps the consumers in their order.
//   Each warpgroup also meets in its epilogue. A block stays, and takes every gridDim-th tile.
#pragma once

#include "ops/conv/sm90/epilogue.cuh"
#include "ops/conv/sm90/halo/halo.cuh"

namespace cortado::sm90 {

struct HaloShared {
  const HaloParams& p;
  uint32_t base;

  CORTADO_DEVICE Ring patches() const { return {base, HaloParams::kPatchStages}; }
  CORTADO_DEVICE Ring taps() const { return {base + Ring::kBytes, p.tap_stages}; }
  CORTADO_DEVICE Turns turns() const { return {base + 2 * Ring::kBytes}; }
  CORTADO_DEVICE uint32_t patch(uint32_t stage) const {
    return base + p.kBarrierBytes + stage * p.patch_bytes;
  }
  CORTADO_DEVICE uint32_t tap(uint32_t stage) const {
    return patch(HaloParams::kPatchStages) + stage * p.kTapBytes;
  }
  CORTADO_DEVICE uint32_t slabs() const { return tap(p.tap_stages); }
};

struct HaloTile {
  int group;
  int channel;   // of the result, within the group
  uint32_t row;  // of the tall image
  int column;

  CORTADO_DEVICE HaloTile(const HaloParams& p, uint32_t tile) {
    uint32_t channel_tile = p.channel_tiles.split(tile);
    channel = p.channel_tiles_in_group.split(channel_tile) * 64;
    group = channel_tile;
    column = p.tiles_across.split(tile) * p.kTileWidth;
    row = tile * p.kTileHeight;
  }
};

// Calls f(tile, the filter's frame, first source channel) for each patch of this block's tiles.
template <class T, class F>
CORTADO_DEVICE void for_each_patch(const HaloParams& p, F f) {
  for (uint32_t index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const HaloTile tile(p, index);
#pragma unroll 1
    for (int frame = 0; frame < p.filter_depth; ++frame) {
#pragma unroll 1
      for (int channel = 0; channel < p.source_channels; channel += kRowBytes / sizeof(T))
        f(tile, frame, channel);
    }
  }
}

constexpr int kPatchProducers = 3;

template <class T>
CORTADO_DEVICE void produce_halo_patches(const HaloParams& p, HaloShared shared, int first_row) {
  Ring ring = shared.patches();
  for_each_patch<T>(p, [&](const HaloTile& tile, int frame, int channel) {
    ring.wait_empty();
    ring.full().arrive_expecting(ceil_div(p.patch_rows - first_row, kPatchProducers) *
                                 p.patch_row_bytes);
#pragma unroll 1
    for (int row = first_row; row < p.patch_rows; row += kPatchProducers) {
      uint32_t image = tile.row + row;
      const int h = p.period.split(image) + p.first_h;
      const int d = p.frames.split(image) + p.first_d + frame * p.next_frame;
      load_box(shared.patch(ring.stage) + row * p.patch_row_bytes, p.image, ring.full(),
               tile.group * p.source_channels + channel,
               {static_cast<int>(image), d, h, tile.column + p.first_w});
    }
    ring.advance();
  });
}

template <class T, bool kBackward>
CORTADO_DEVICE void produce_halo_taps(const HaloParams& p, HaloShared shared) {
  constexpr bool kDown = kFilterMajor<T, kBackward> == kMnMajor;  // the reduction, in a box
  Ring ring = shared.taps();
  for_each_patch<T>(p, [&](const HaloTile& tile, int frame, int channel) {
#pragma unroll 1
    for (int tap = frame * p.taps; tap < (frame + 1) * p.taps; ++tap, ring.advance()) {
      ring.wait_empty();
      ring.full().arrive_expecting(p.kTapBytes);
      load_box(shared.tap(ring.stage), p.filter, ring.full(), kDown ? tile.channel : channel,
               p.reversed ? p.filter_depth * p.taps - 1 - tap : tap, kDown ? channel : tile.channel,
               tile.group);
    }
  });
}

template <class T, bool kBackward>
CORTADO_DEVICE void multiply_halo_tile(const HaloParams& p, HaloShared shared, uint32_t turn,
                                       Ring& patches, Ring& taps, Accumulators<256>& sums) {
  constexpr Major kMajor = kFilterMajor<T, kBackward>;
  shared.turns().wait(turn);
  Barrier previous_tap{};
  Barrier previous_patch{};
#pragma unroll 1
  for (int patch = 0, chunks_left = p.chunks; patch < p.patches(); ++patch, patches.advance()) {
    const int slices = --chunks_left > 0 ? 4 : p.last_slices;
    if (chunks_left == 0) chunks_left = p.chunks;
    uint32_t filter_row = shared.patch(patches.stage);
    patches.wait_full();
#pragma unroll 1
    for (int tap = 0, column = 0; tap < p.taps; ++tap, taps.advance()) {
      const Descriptor pixels = k_major_rows(filter_row + column * p.next_tap, p.patch_row_bytes);
      const Descriptor weights = kMajor == kMnMajor ? mn_major_rows(shared.tap(taps.stage), 0)
                                                    : k_major_rows(shared.tap(taps.stage));
      taps.wait_full();
      multiply_slices(slices, [&](int slice) {
        multiply<T, kMajor, kKMajor>(sums,
                                     weights + slice * (kMajor == kMnMajor ? 16 * kRowBytes : 32),
                                     pixels + slice * 32, patch + tap + slice > 0);
      });
      // This tap's products may still be running, but what the last one read is now free.
      wait_for_products<1>();
      if (patch + tap > 0) previous_tap.arrive_once_per_warp();
      if (patch > 0 && tap == 0) previous_patch.arrive_once_per_warp();
      previous_tap = taps.empty();
      if (++column == p.filter_width) {
        column = 0;
        filter_row += p.next_tap_row;
      }
    }
    previous_patch = patches.empty();
  }
  shared.turns().pass(turn);
  wait_for_products<0>();
  previous_tap.arrive_once_per_warp();
  previous_patch.arrive_once_per_warp();
  sums.settle();
}

template <class T, bool kBackward, Extras kExtras>
CORTADO_DEVICE void consume_halo(const HaloParams& p, HaloShared shared, int warp) {
  constexpr int kBlocks = HaloParams::kSlabs.blocks;
  const auto place_at = [&](uint32_t turn) {
    const HaloTile tile(p, blockIdx.x + turn * gridDim.x);
    TilePlace<kBlocks> place;
    place.channel = tile.group * p.result_channels + tile.channel;
    place.channel_end = (tile.group + 1) * p.result_channels;
    const int w = tile.column + lane_index() % 8;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t image = tile.row + block * 8 + warp % 4 * 2 + lane_index() / 8 % 2;
      const int h = p.period.split(image);
      const bool inside = image < p.images && h < p.height && w < p.width;
      place.pixel[block] = inside ? (static_cast<int>(image) * p.height + h) * p.width + w : -1;
    }
    return place;
  };
  Epilogue<T, kBlocks, 64, kBackward, kExtras, true> output(p.output, shared.slabs(), warp);
  TilePlace<kBlocks> next = place_at(warp / 4);
  output.start(next);

  Ring patches = shared.patches();
  Ring taps = shared.taps();
#pragma unroll 1
  for (uint32_t turn = 0; blockIdx.x + turn * gridDim.x < p.tiles; ++turn) {
    if (turn % 2 != warp / 4) {
      patches.skip(p.patches());
      taps.skip(p.patches() * p.taps);
      continue;
    }
    Accumulators<256> sums;
    output.fetch_bias(next.channel, next.channel_end);
    output.fetch_mask(next);
    output.forget(sums);
    multiply_halo_tile<T, kBackward>(p, shared, turn, patches, taps, sums);
    const TilePlace<kBlocks> place = next;
    next = place_at(turn + 2);
    output.write(sums, place, next);
  }
  output.finish(kConsumerWarps, p.channel_tiles.divide(blockIdx.x), next.channel, next.channel_end);
}

template <class T, bool kBackward, Extras kExtras>
__global__ void __launch_bounds__(HaloParams::kThreads, 1)
    sm90_halo(const __grid_constant__ HaloParams p) {
  const HaloShared shared{p, shared_base()};
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.taps().init(1, 4);
  if (threadIdx.x == kWarpSize) {
    shared.patches().init(kPatchProducers, 4);
    shared.turns().init();
    prefetch_map(p.image);
    prefetch_map(p.filter);
  }
  publish_barriers();
  __syncthreads();
  wait_for_previous_kernel();

  if (warp >= kConsumerWarps) {
    shrink_registers<40>();
    if (warp == kConsumerWarps && elect_one()) produce_halo_taps<T, kBackward>(p, shared);
    if (warp > kConsumerWarps && elect_one())
      produce_halo_patches<T>(p, shared, warp - kConsumerWarps - 1);
  } else {
    grow_registers<232>();
    consume_halo<T, kBackward, kExtras>(p, shared, warp);
  }
}

// The tensor cores hide the epilogue, so the kernels that can take operands also serve without.
#ifndef __CUDACC_RTC__
template <class T>
HaloKernel halo_kernel(bool backward, Extras extras) {
  if (backward) return sm90_halo<T, true, Extras::operands>;
  return extras == Extras::moments ? sm90_halo<T, false, Extras::moments>
                                   : sm90_halo<T, false, Extras::operands>;
}
#endif

}  // namespace cortado::sm90
