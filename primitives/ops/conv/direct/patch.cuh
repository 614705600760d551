// Tiles of target pixels, and the patch of source pixels under each, for kernels that keep the
// patch in shared memory and read every tap from there.
#pragma once

#ifndef __CUDACC_RTC__
#include <optional>
#endif

#include "ops/conv/direct/plane.cuh"

namespace cortado::conv::direct {

// One axis of a phase. The patch under the tile that starts at `row` starts at the source pixel
// origin + row * step.
struct PatchAxis {
  PatchAxis() = default;
  PatchAxis(const ImplicitGemm& gemm, const Phase& phase, int axis);

  // How many pixels from the start of the patch the first row finds a tap.
  CORTADO_HOST_DEVICE int tap_place(int tap) const { return first_tap_place + tap * tap_step; }
  CORTADO_HOST_DEVICE uint32_t tap_offset(int tap) const {
    return filter_offset + tap * filter_stride;
  }

  int rows, taps, source_size, origin, step, first_tap_place, tap_step, first, spacing;
  uint32_t filter_offset, filter_stride;
};

struct PatchPhase {
  PatchPhase() = default;
  PatchPhase(const ImplicitGemm& gemm, int64_t index)
      : d(gemm, gemm.phase(index), 0),
        h(gemm, gemm.phase(index), 1),
        w(gemm, gemm.phase(index), 2) {}

  PatchAxis d, h, w;
};

// A target pixel of the current tile. An absent one points at the patch's first pixel.
struct alignas(16) PatchRow {
  uint32_t slot;  // of the patch, under the first tap
  uint32_t target;
  uint32_t addend;
  uint32_t present;
};

struct PatchLimits {
  int rows;
  int row_multiple;  // the kernel computes rows in runs of this many
  int slots;         // pixels in the patch
  double slot_cost;  // of loading one, against computing a row
  int64_t workers;   // blocks that share the tiles
};

struct PatchTiling {
#ifndef __CUDACC_RTC__
  // The tile that takes the least time within the limits, if any fits.
  static std::optional<PatchTiling> choose(const ImplicitGemm& gemm, const PatchLimits& limits);
#endif

  struct Corner {
    uint32_t image;
    int plane;
    int top;
    int left;
  };

  CORTADO_DEVICE Corner corner(uint32_t tile) const {
    const int left = tiles_w.split(tile) * width.value;
    const int top = tiles_h.split(tile) * height.value;
    const int plane = planes.split(tile);
    return {tile * images, plane, top, left};
  }

  CORTADO_DEVICE PatchRow row(const PatchPhase& phase, Corner corner, uint32_t index) const {
    const int j = width.split(index);
    const int i = height.split(index);
    const uint32_t n = corner.image + index;
    const int y = corner.top + i;
    const int x = corner.left + j;
    if (index >= images || n >= batch || y >= phase.h.rows || x >= phase.w.rows) return {};
    const int target_z = phase.d.first + corner.plane * phase.d.spacing;
    const int target_y = phase.h.first + y * phase.h.spacing;
    const int target_x = phase.w.first + x * phase.w.spacing;
    return {(index * patch_height.value + i * phase.h.step) * patch_width.value + j * phase.w.step,
            target.at(n, target_y, target_x) + target_z * target.d,
            addend.at(n, target_y, target_x) + target_z * addend.d, 1};
  }

  // Finds the source pixel for a slot of the patch, in the first plane. Returns false in the
  // padding.
  CORTADO_DEVICE bool locate(const PatchPhase& phase, Corner corner, uint32_t slot,
                             uint32_t& offset) const {
    const int x = phase.w.origin + corner.left * phase.w.step + patch_width.split(slot);
    const int y = phase.h.origin + corner.top * phase.h.step + patch_height.split(slot);
    offset = source.at(corner.image + slot, y, x);
    return (corner.image + slot < batch) & within(y, phase.h.source_size) &
           within(x, phase.w.source_size);
  }

  PlaneStrides source, target, addend;
  uint32_t batch;
  uint32_t images;  // a tile is images x height x width, in one plane
  Divisor height, width;
  Divisor patch_height, patch_width;
  Divisor planes, tiles_h, tiles_w;
  uint32_t tiles;
  uint32_t rows;  // rounded up to the kernel's multiple
  uint32_t slots;
};

// A warp's two neighbouring 16 x 8 tiles of sums leave each lane two columns of each. With the
// filter's columns taken in this order, those are four consecutive channels: 4 * (lane % 4) on.
CORTADO_DEVICE int paired_column(int tile, int lane) {
  return lane / 8 * 4 + tile * 2 + lane / 4 % 2;
}

}  // namespace cortado::conv::direct
