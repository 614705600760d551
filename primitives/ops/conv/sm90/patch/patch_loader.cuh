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

  // Calls visit(to, from, h) for each row.
  template <class F>
  CORTADO_DEVICE void for_each_row(const PatchLayout& layout, F visit) const {
    const int64_t row_pitch = int64_t{layout.width} * layout.image.pitch;
#pragma unroll 4
    for (int row = 0; row < layout.rows; ++row)
      visit(to + row * layout.row_bytes(), from + row * row_pitch, h + row);
  }

  // Stores a Word in each row: load(from, h), for which h is -1 below the patch.
  template <class Word, class F>
  CORTADO_DEVICE void pass_through_registers(const PatchLayout& layout, F load) {
    const int64_t row_pitch = int64_t{layout.width} * layout.image.pitch;
#pragma unroll 1
    for (int top = 0; top < layout.rows; top += kPatchRowsInFlight) {
      Word words[kPatchRowsInFlight];
#pragma unroll
      for (int row = 0; row < kPatchRowsInFlight; ++row, from += row_pitch)
        words[row] = load(from, top + row < layout.rows ? h + top + row : -1);
#pragma unroll
      for (int row = 0; row < kPatchRowsInFlight; ++row, to += layout.row_bytes()) {
        if (top + row < layout.rows) shared_at<Word>(to) = words[row];
      }
    }
  }
};

// Loads the channels from `first` on; those from `end` on are zero.
CORTADO_DEVICE void load_wide_patches(const PatchLayout& layout, const BlockGrid& grid,
                                      uint32_t job, int first, int end, uint32_t patches) {
#pragma unroll 1
  for (uint32_t item = lane_index(); item < layout.items(); item += kWarpSize) {
    PatchColumn column(layout, grid, job, item, patches);
    const int channel = first + column.channel;
    const bool inside = column.present && within(column.w, layout.width) && channel < end;
    const int height = inside ? layout.height : 0;
    column.from += 2 * channel;
    if (!layout.by_registers) {
      column.for_each_row(layout, [&](uint32_t to, const char* from, int h) {
        copy_async(to, from, within(h, height));
      });
      continue;
    }
    column.pass_through_registers<uint4>(layout, [&](const char* from, int h) {
      return within(h, height) ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
    });
  }
}

// A narrow image's units are not aligned, so each lane takes a quarter of one.
CORTADO_DEVICE void load_narrow_patches(const PatchLayout& layout, const BlockGrid& grid,
                                        uint32_t job, uint32_t patches) {
  const int first = lane_index() % 4 * 2;
#pragma unroll 1
  for (uint32_t item = lane_index() / 4; item < layout.items(); item += kWarpSize / 4) {
    PatchColumn column(layout, grid, job, item, patches);
    column.from += 2 * first;
    column.to += 2 * first;
    const auto height_at = [&](int element) {
      const bool inside =
          column.present && element < layout.unit_pixels * layout.channels &&
          within(column.w * layout.channels + element, layout.width * layout.channels);
      return inside ? layout.height : 0;
    };
    const int heights[] = {height_at(first), height_at(first + 1)};
    if (!layout.by_registers) {
      column.for_each_row(layout, [&](uint32_t to, const char* from, int h) {
        copy_async<4>(to, from, within(h, heights[0]));
      });
      continue;
    }
    column.pass_through_registers<uint32_t>(layout, [&](const char* from, int h) {
      const auto half = [&](int i) -> uint32_t {
        return within(h, heights[i]) ? __ldg(reinterpret_cast<const uint16_t*>(from) + i) : 0;
      };
      return half(0) | half(1) << 16;
    });
  }
}

// Draws a job's patches into L2, a row a lane.
CORTADO_DEVICE void prefetch_patches(const PatchCommon& p, uint32_t job) {
  const PatchLayout& layout = p.source;
  if (layout.prefetched_pixels == 0) return;
#pragma unroll 1
  for (int item = lane_index(); item < kJobBlocks * layout.rows; item += kWarpSize) {
    const uint32_t block = job * kJobBlocks + item % kJobBlocks;
    const int3 corner = p.grid.corner(block);
    const int h = corner.y * layout.stride_h + layout.first_h + item / kJobBlocks;
    const int w = corner.z * layout.stride_w + layout.first_w;
    const int left = max(w, 0), right = min(w + layout.prefetched_pixels, layout.width);
    if (block >= p.grid.blocks || !within(h, layout.height) || left >= right) continue;
    const int row = (corner.x * layout.height + h) * layout.width;
    const auto first = reinterpret_cast<uint64_t>(layout.image.at(row + left, 0)) / 16 * 16;
    const auto end =
        reinterpret_cast<uint64_t>(layout.image.at(row + right - 1, 2 * layout.channels));
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first),
                 "r"(static_cast<uint32_t>(end - first + 15) / 16 * 16));
  }
}

// The patches of the image that the filter slides over.
CORTADO_DEVICE void load_source_patches(const PatchCommon& p, uint32_t job, int group,
                                        uint32_t patches) {
  const PatchLayout& layout = p.source;
  if (layout.narrow) return load_narrow_patches(layout, p.grid, job, patches);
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
    prefetch_patches(p, job);
    ring.wait_empty();
    fill(job, ring.stage);
    commit_copies();
    wait_for_copies<0>();
    publish_to_async_units();
    ring.full().arrive();
  }
}

}  // namespace cortado::sm90
