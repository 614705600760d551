// One warp copies the patches of one job to shared memory. See patch.cuh for their layout.
#pragma once

#include "cuda/sm90/barrier.cuh"
#include "ops/conv/sm90/patch/patch.cuh"

namespace cortado::sm90 {

// One column of units, from the top of a patch to its bottom: a lane's piece of work.
struct PatchColumn {
  uint32_t to;
  const char* from;  // may lie outside the image
  int h;
  int w;
  int channel;
  bool present;

  CORTADO_DEVICE PatchColumn(const PatchLayout& layout, const BlockGrid& grid, uint32_t job,
                             uint32_t item, uint32_t patches) {
    const int octet = layout.octets.split(item);
    const int phase = layout.phases.split(item);
    const int column = layout.columns.split(item);
    const int3 corner = grid.corner(job * kJobBlocks + item);
    to = patches + item * layout.bytes() + phase * layout.rows * layout.row_bytes() +
         octet * layout.plane_bytes + column * kUnitBytes;
    h = corner.y * layout.stride_h + layout.first_h;
    w = (corner.z + column) * layout.stride_w + layout.first_w + phase * layout.phase_step;
    channel = octet * 8;
    from = layout.image.data +
           ((int64_t{corner.x} * layout.height + h) * layout.width + w) * layout.image.pitch;
    present = job * kJobBlocks + item < grid.blocks;
  }
};

CORTADO_DEVICE uint32_t patch_items(const PatchLayout& layout) {
  return kJobBlocks * layout.columns.value * layout.phases.value * layout.octets.value;
}

// Starts copies of the channels from `first` on; those from `end` on are zero.
CORTADO_DEVICE void load_wide_patches(const PatchLayout& layout, const BlockGrid& grid,
                                      uint32_t job, int first, int end, uint32_t patches) {
  const int64_t row_pitch = int64_t{layout.width} * layout.image.pitch;
#pragma unroll 1
  for (uint32_t item = lane_index(); item < patch_items(layout); item += kWarpSize) {
    PatchColumn column(layout, grid, job, item, patches);
    const bool inside =
        column.present && within(column.w, layout.width) && first + column.channel < end;
    const int height = inside ? layout.height : 0;
    column.from += (first + column.channel) * 2;
#pragma unroll 2
    for (int row = 0; row < layout.rows;
         ++row, column.to += layout.row_bytes(), column.from += row_pitch) {
      copy_async(column.to, column.from, within(column.h + row, height));
    }
  }
}

// A narrow image's units are not aligned, so they pass through registers, a Word at a time.
template <class Word>
CORTADO_DEVICE void load_narrow_patches(const PatchLayout& layout, const BlockGrid& grid,
                                        uint32_t job, uint32_t patches, const Ring& ring) {
  constexpr int kWords = kUnitBytes / sizeof(Word);
  constexpr int kRowsInFlight = 44 / kWords;
  const int64_t row_pitch = int64_t{layout.width} * layout.image.pitch;
#pragma unroll 1
  for (uint32_t item = lane_index(); item < patch_items(layout); item += kWarpSize) {
    PatchColumn column(layout, grid, job, item, patches);
    int heights[kWords];  // 0 for a word that is never inside the image
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int element = i * 8 / kWords;
      const bool inside =
          column.present && element < layout.unit_pixels * layout.channels &&
          within(column.w * layout.channels + element, layout.width * layout.channels);
      heights[i] = inside ? layout.height : 0;
    }
#pragma unroll 1
    for (int top = 0; top < layout.rows; top += kRowsInFlight) {
      uint32_t words[kRowsInFlight][kWords];
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row, column.from += row_pitch) {
        const int h = top + row < layout.rows ? column.h + top + row : -1;
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          words[row][i] =
              within(h, heights[i]) ? __ldg(reinterpret_cast<const Word*>(column.from) + i) : 0;
        }
      }
      ring.wait_empty();  // only now, so that the first loads overlap the wait
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row, column.to += layout.row_bytes()) {
        const auto pair = [&](int i) {
          return kWords == 4 ? words[row][i]
                             : words[row][2 * i % kWords] | words[row][(2 * i + 1) % kWords] << 16;
        };
        if (top + row < layout.rows)
          shared_at<uint4>(column.to) = {pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }
}

// The patches of the image that the filter slides over. Waits for the ring's stage to be empty.
CORTADO_DEVICE void load_source_patches(const PatchCommon& p, uint32_t job, int group,
                                        uint32_t patches, const Ring& ring) {
  const PatchLayout& layout = p.source;
  if (layout.paired) return load_narrow_patches<uint32_t>(layout, p.grid, job, patches, ring);
  if (layout.narrow) return load_narrow_patches<uint16_t>(layout, p.grid, job, patches, ring);
  ring.wait_empty();
  load_wide_patches(layout, p.grid, job, group * layout.channels, (group + 1) * layout.channels,
                    patches);
}

// Producer warp `index` owns stage `index`, and so fills every stages-th job of its thread block.
template <class Fill>
CORTADO_DEVICE void produce_patches(const PatchCommon& p, Ring ring, uint32_t index, Fill fill) {
  ring.stage = index;
#pragma unroll 1
  for (uint32_t job = blockIdx.x + index * gridDim.x; job < p.grid.jobs;
       job += p.stages * gridDim.x, ++ring.lap) {
    fill(job, ring);
    commit_copies();
    wait_for_copies<0>();
    publish_to_async_units();
    __syncwarp();  // a lane with nothing to copy has not waited for the stage, and must not run
                   // ahead
    ring.full().arrive();
  }
}

}  // namespace cortado::sm90
