// The weight gradient over patches (patch.cuh).
//
//   rows: 8 units of the filter (a bundle)    columns: filters (K)    reduction: pixels of a block
//
// Both operands are MN-major.
// Tile: kBundles bundles by kColumns for each of up to three consumer warpgroups, which share every
//   stage. blockIdx.y picks the bundles and the columns; blockIdx.x strides over the jobs.
// Warps: the consumers, then a producer for each stage.
// Shared memory: the barriers, then the stages, each two blocks of dy and their patches. A
//   bundle of under 8 units reads on past its last; those rows are never stored.
// Barriers: one Ring.
#pragma once

#include "ops/conv/sm90/patch/patch_loader.cuh"

namespace cortado::sm90 {

// One warp starts the copies of a job's dy, from channel `first` on; those from `end` on are zero.
template <int kColumns>
CORTADO_DEVICE void load_dy(const PatchWgradParams& p, uint32_t job, int first, int end,
                            uint32_t to) {
  constexpr int kOctets = kColumns / 8;
  const int octet = lane_index() % kOctets;
  const int channel = first + octet * 8;
#pragma unroll 1
  for (uint32_t block = job * kJobBlocks; block < (job + 1) * kJobBlocks;
       ++block, to += kDyBlockBytes) {
    const int3 corner = p.grid.corner(block);
    const int height = block < p.grid.blocks && channel < end ? p.grid.height : 0;
#pragma unroll 4
    for (int pixel = lane_index() / kOctets; pixel < 64; pixel += kWarpSize / kOctets) {
      const int h = corner.y + pixel / kBlockSide;
      const int w = corner.z + pixel % kBlockSide;
      copy_async(to + pixel * 128 + (octet ^ pixel % 8) * kUnitBytes,
                 p.dy.at((corner.x * p.grid.height + h) * p.grid.width + w, channel * 2),
                 h < height && w < p.grid.width);
    }
  }
}

template <class T, int kColumns, int kBundles>
__global__ void __launch_bounds__(kPatchWgradThreads, 1)
    sm90_patch_wgrad(const __grid_constant__ PatchWgradParams p) {
  Ring ring{shared_base(), p.stages};
  const uint32_t stages = shared_base() + kPatchBarrierBytes;
  const uint32_t patches = stages + kJobBlocks * kDyBlockBytes;
  const int warp = warp_index();
  uint32_t group = blockIdx.y;
  const int bundle_set = p.bundle_sets.split(group);
  const int first_column = p.column_tiles.split(group) * kColumns;
  if (threadIdx.x == 0) ring.init(kWarpSize, 4 * p.warpgroups);
  __syncthreads();
  wait_for_previous_kernel();

  if (warp >= 4 * p.warpgroups) {
    produce_patches(p, ring, warp - 4 * p.warpgroups, [&](uint32_t job, uint32_t stage) {
      load_dy<kColumns>(p, job, group * p.result_channels + first_column,
                        (group + 1) * p.result_channels, stages + stage * p.stage_bytes);
      load_source_patches(p, job, group, patches + stage * p.stage_bytes);
    });
    return;
  }

  const int own = warp / 4 * kBundles;
  const uint32_t next_row = p.source.stride_h * p.source.row_bytes();
  Descriptor bundles[kBundles];
#pragma unroll
  for (int i = 0; i < kBundles; ++i) {
    const int bundle = bundle_set * p.block_bundles + own + i;
    bundles[i] = core_grid(patches + p.bundle_offsets[bundle], next_row, p.bundle_strides[bundle]);
  }
  const Descriptor dy = mn_major_rows(stages, 0);
  Accumulators<kColumns> sums[kBundles];
#pragma unroll 1
  for (uint32_t job = blockIdx.x; job < p.grid.jobs; job += gridDim.x, ring.advance()) {
    ring.wait_full();
#pragma unroll 1
    for (int block = 0; block < kJobBlocks; ++block) {
      const uint32_t x_at = ring.stage * p.stage_bytes + block * p.source.bytes();
      const uint32_t dy_at = ring.stage * p.stage_bytes + block * kDyBlockBytes;
      begin_products();
#pragma unroll
      for (int row = 0; row < kBlockSide; row += 2) {
#pragma unroll
        for (int i = 0; i < kBundles; ++i) {
          multiply<T, kMnMajor, kMnMajor>(sums[i], bundles[i] + (x_at + row * next_row),
                                          dy + (dy_at + row * kBlockSide * 128),
                                          job != blockIdx.x || block + row > 0);
        }
      }
      commit_products();
    }
    wait_for_products<0>();
    ring.empty().arrive_once_per_warp();
  }
  const uint32_t slot = blockIdx.y * gridDim.x + blockIdx.x;
#pragma unroll
  for (int i = 0; i < kBundles; ++i) {
    sums[i].settle();
    const uint32_t quad = (slot * p.block_bundles + own + i) * (kColumns / 8);
    store_partial(p.partial + quad * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads,
                  kWarpgroupThreads, sums[i]);
  }
}

template <class T>
PatchWgradKernel patch_wgrad_kernel(int columns, int bundles_a_warpgroup) {
  const bool two = bundles_a_warpgroup == 2;
  if (columns == 16) return two ? sm90_patch_wgrad<T, 16, 2> : sm90_patch_wgrad<T, 16, 3>;
  if (columns == 32) return two ? sm90_patch_wgrad<T, 32, 2> : sm90_patch_wgrad<T, 32, 3>;
  return two ? sm90_patch_wgrad<T, 64, 2> : sm90_patch_wgrad<T, 64, 3>;
}

}  // namespace cortado::sm90
