// Forward pass and stride-1 data gradient over patches (patch.cuh).
//
//   rows: the 64 pixels of a block    columns: result channels    reduction: the filter's units
//
// Tile: two blocks by kColumns. blockIdx.y picks the columns, whose whole filter stays in shared
//   memory; blockIdx.x strides over the jobs.
// Warps: first kConsumers warpgroups, which take jobs in turn. Four hide more of the epilogue's
//   latency than two. Each stage has one of the later warps for its producer.
// Shared memory: the barriers, the epilogue's slabs, the filter, then as many stages for each
//   consumer.
// Barriers: one among the consumers, for the filter; and a Ring, with one consumer a stage.
#pragma once

#include "ops/conv/sm90/epilogue.cuh"
#include "ops/conv/sm90/patch/patch_loader.cuh"

namespace cortado::sm90 {

// Lays the filter out as [unit][column / 8][8 x 8 core]. In dgrad the reduction runs over the
// filter's rows, so the cores are MN-major.
template <int kColumns, bool kBackward, int kThreads>
CORTADO_DEVICE void load_filter(const PatchParams& p, int group, int first_column, uint32_t to) {
  const int source_channels = p.source.channels;
#pragma unroll 1
  for (int piece = threadIdx.x; piece < 2 * p.slices * kColumns; piece += kThreads) {
    const FilterUnit unit = p.units[piece / kColumns];
    const int column = first_column + (kBackward ? piece % kColumns / 8 * 8 : piece % kColumns);
    const bool inside = unit.pixels != 0 && column < p.result_channels;
    if constexpr (kBackward) {
      const int k = group * source_channels + unit.octet * 8 + piece % 8;
      copy_async(to + piece * kUnitBytes,
                 p.filter + (k * p.taps + unit.tap) * p.result_channels + column, inside);
    } else {
      const uint16_t* row =
          p.filter + (group * p.result_channels + column) * p.taps * source_channels;
      if (!p.source.narrow) {
        copy_async(to + piece * kUnitBytes, row + unit.element(p.source, p.tap_step, 0), inside);
        continue;
      }
      uint32_t pairs[4] = {};
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int at = inside ? unit.element(p.source, p.tap_step, e) : -1;
        pairs[e / 2] |= (at >= 0 ? __ldg(row + at) : 0) << e % 2 * 16;
      }
      shared_at<uint4>(to + piece * kUnitBytes) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
  commit_copies();
  wait_for_copies<0>();
  publish_to_async_units();
}

template <class T, int kColumns, int kConsumers, bool kBackward, Extras kExtras>
__global__ void __launch_bounds__((kConsumers + 2) * kWarpgroupThreads, 1)
    sm90_patch(const __grid_constant__ PatchParams p) {
  constexpr int kSliceBytes = 2 * kColumns * kUnitBytes;
  constexpr int kWarps = 4 * kConsumers;
  constexpr int kConsumerThreads = kWarps * kWarpSize;
  Ring ring{shared_base(), p.stages};
  const uint32_t slabs = shared_base() + kPatchBarrierBytes;
  const uint32_t filter = slabs + kWarps * p.output.warp_bytes;
  const uint32_t stages = filter + p.slices * kSliceBytes;
  const int warp = warp_index();
  uint32_t group = blockIdx.y;
  const int first_column = p.column_tiles.split(group) * kColumns;
  if (threadIdx.x == 0) ring.init(kWarpSize, 4);
  __syncthreads();
  wait_for_previous_kernel();

  if (warp >= kWarps) {
    shrink_registers<kConsumers == 2 ? 104 : 64>();
    if (warp >= kWarps + p.stages) return;
    produce_patches(p, ring, warp - kWarps, [&](uint32_t job, uint32_t stage) {
      load_source_patches(p, job, group, stages + stage * p.stage_bytes);
    });
    return;
  }
  grow_registers<kConsumers == 2 ? 152 : 88>();
  load_filter<kColumns, kBackward, kConsumerThreads>(p, group, first_column, filter);
  sync_first_threads(kConsumerThreads);

  const auto place_of = [&](uint32_t job) {
    TilePlace<kJobBlocks> place;
    place.channel = group * p.result_channels + first_column;
    place.channel_end = (group + 1) * p.result_channels;
#pragma unroll
    for (int i = 0; i < kJobBlocks; ++i) {
      const int3 corner = p.grid.corner(job * kJobBlocks + i);
      const int h = corner.y + warp % 4 * 2 + lane_index() / 8 % 2;
      const int w = corner.z + lane_index() % 8;
      const bool inside =
          job * kJobBlocks + i < p.grid.blocks && h < p.grid.height && w < p.grid.width;
      place.pixel[i] = inside ? (corner.x * p.grid.height + h) * p.grid.width + w : -1;
    }
    return place;
  };
  Epilogue<T, kJobBlocks, kColumns, kBackward, kExtras> output(p.output, slabs, warp);
  ring.stage = warp / 4;
  uint32_t job = blockIdx.x + ring.stage * gridDim.x;
  TilePlace<kJobBlocks> next = place_of(job);
  output.start(next);
  output.fetch_bias(next.channel, next.channel_end);
#pragma unroll 1
  for (; job < p.grid.jobs; job += kConsumers * gridDim.x, ring.skip(kConsumers)) {
    const Descriptor patch =
        core_grid(stages + ring.stage * p.stage_bytes, 0, p.source.stride_h * p.source.row_bytes());
    const Descriptor weights = core_grid(filter, kSliceBytes / 2, 8 * kUnitBytes);
    Accumulators<kColumns> sums[kJobBlocks];
    output.fetch_mask(next);
    output.forget(sums);
    ring.wait_full();
    // These products are short, so only long batches hide the work of describing their operands.
    int slice = 0;
    const auto multiply_batches = [&]<int kBatch>() {
#pragma unroll 1
      for (; slice + kBatch <= p.slices; slice += kBatch) {
        begin_products();
#pragma unroll
        for (int s = 0; s < kBatch; ++s) {
          const Descriptor pixels{patch.low + p.slice_offsets[slice + s], patch.high};
#pragma unroll
          for (int i = 0; i < kJobBlocks; ++i) {
            multiply<T, kKMajor, kBackward ? kMnMajor : kKMajor>(
                sums[i], pixels + i * p.source.bytes(),
                weights + slice * kSliceBytes + s * kSliceBytes, s > 0 || slice > 0);
          }
        }
        commit_products();
      }
    };
    multiply_batches.template operator()<7>();
    multiply_batches.template operator()<2>();
    multiply_batches.template operator()<1>();
    const TilePlace<kJobBlocks> place = next;
    next = place_of(job + kConsumers * gridDim.x);
    wait_for_products<0>();
    ring.empty().arrive_once_per_warp();
#pragma unroll
    for (Accumulators<kColumns>& block : sums) block.settle();
    output.write(sums, place, next);
  }
  output.finish(kWarps, blockIdx.x, next.channel, next.channel_end);
}

#ifndef __CUDACC_RTC__
template <class T, int kColumns, int kConsumers>
PatchKernel patch_kernel_of_width(bool backward, Extras extras) {
  if (backward) {
    return extras == Extras::none ? sm90_patch<T, kColumns, kConsumers, true, Extras::none>
                                  : sm90_patch<T, kColumns, kConsumers, true, Extras::operands>;
  }
  if constexpr (kConsumers == 2) {
    if (extras == Extras::moments) return sm90_patch<T, kColumns, 2, false, Extras::moments>;
  }
  // Without an addend, the kernel that could take one is no slower.
  return sm90_patch<T, kColumns, kConsumers, false, Extras::operands>;
}

template <class T>
PatchKernel patch_kernel(int columns, int consumers, bool backward, Extras extras) {
  if (consumers == 4) {
    return columns == 16 ? patch_kernel_of_width<T, 16, 4>(backward, extras)
                         : patch_kernel_of_width<T, 32, 4>(backward, extras);
  }
  if (columns == 16) return patch_kernel_of_width<T, 16, 2>(backward, extras);
  return columns == 32 ? patch_kernel_of_width<T, 32, 2>(backward, extras)
                       : patch_kernel_of_width<T, 64, 2>(backward, extras);
}
#endif

}  // namespace cortado::sm90
