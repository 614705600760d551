// How the tiled depthwise kernel (tiles_kernel.cuh) cuts up a problem. The host weighs many such
// tilings, and NVRTC compiles the kernel with the best as a constant.
#pragma once

#include "ops/conv/formula_operands.hpp"
#include "runtime/numeric.hpp"

namespace cortado::conv::direct {

// Height or width. The source is x, or dy in the data gradient, which `spreads` it over dx.
struct TileAxis {
  int taps;  // that a block takes: all, but for a weight gradient with too many to sum at once
  int stride;
  int dilation;
  int pad;
  bool spreads;
  int source_size;
  int target_size;
  int targets;  // of a thread; a multiple of the stride if it spreads
  int threads;

  constexpr int span() const { return (taps - 1) * dilation + 1; }
  constexpr int phase() const { return pad % stride; }
  constexpr int before() const { return (span() - 1 - phase()) / stride; }

  // The source pixels under one thread's targets, and from its first to the next thread's.
  constexpr int sources() const {
    return spreads ? before() + (targets - 1 + phase()) / stride + 1
                   : (targets - 1) * stride + span();
  }
  constexpr int step() const { return spreads ? targets / stride : targets * stride; }
  constexpr int first_source() const { return spreads ? pad / stride - before() : -pad; }
  // The tap that joins two of a thread's pixels, or -1.
  constexpr int tap(int target, int source) const {
    const int offset =
        spreads ? target + phase() - stride * (source - before()) : source - stride * target;
    return offset >= 0 && offset < span() && offset % dilation == 0 ? offset / dilation : -1;
  }

  // A block's targets, and its sources.
  constexpr int tile() const { return threads * targets; }
  constexpr int patch() const { return (threads - 1) * step() + sources(); }
  constexpr int tiles() const { return ceil_div(target_size, tile()); }
};

// In elements.
struct ImageStrides {
  int image, row, column;
};

// How a block's threads cover a box of pixels as they copy it: `columns` by `rows` at a time.
struct Sweep {
  int columns = 1;
  int rows = 1;
  int rounds = 1 << 20;  // for each image

  constexpr Sweep(int height, int width, int pixels_at_once) {
    for (int passes = ceil_div(width, pixels_at_once), last = passes + 3; passes <= last;
         ++passes) {
      const int across = ceil_div(width, passes);
      const int needed = ceil_div(width, across) * ceil_div(height, pixels_at_once / across);
      if (needed >= rounds) continue;
      columns = across;
      rows = pixels_at_once / across;
      rounds = needed;
    }
  }
};

struct Tiling {
  static constexpr int kMostFetched = 1 + FormulaOperands::kMostImages;

  TileAxis h;
  TileAxis w;
  int images;  // in a tile
  int channels;
  int slab;    // the channels of a block
  int vector;  // the channels of one copy
  int element_bytes;
  int resident;  // blocks on a multiprocessor
  // The images of the target's sizes that a block fetches: dy in the weight gradient; otherwise the
  // addend, if it `adds`, and then the epilogue's.
  int fetched;
  bool adds;
  bool sums;  // the statistics of y, or in the weight gradient the sums of dy
  Activation activation;
  ImageStrides source;
  ImageStrides target;
  ImageStrides fetched_strides[kMostFetched];
  ImageStrides outputs[FormulaOperands::kMostOutputs];

  constexpr int lanes() const { return images * h.threads * w.threads; }
  constexpr int threads() const { return lanes() * slab / 2; }
  constexpr int slabs() const { return ceil_div(channels, slab); }
  constexpr int copied_pixels() const { return lanes() * vector / 2; }  // in one round
  // In elements.
  constexpr int patch_size() const { return images * h.patch() * w.patch() * slab; }
  constexpr int tile_size() const { return images * h.tile() * w.tile() * slab; }
  constexpr int stage_size() const { return patch_size() + fetched * tile_size(); }
};

// What changes from launch to launch, or costs the kernel nothing to look up.
struct TileParams {
  int batch;
  int tiles;
  int workers;  // the blocks that share a slab's tiles
  int filter_height;
  // In elements of the filter.
  int first_tap, tap_row, tap_column, filter_channel, split_stride;
  int sums_offset;  // bytes of the workspace before the sums by channel
};

}  // namespace cortado::conv::direct
