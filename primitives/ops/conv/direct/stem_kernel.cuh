// The forward pass and weight gradient of a layer with a few input channels, on tensor cores.
//
// Such pixels are too small to copy in chunks, so a block gathers a patch of x, in any layout, into
// shared memory as floats, and lanes pick their fragments' elements from it through a table of tap
// offsets. The products are TF32, which holds every bf16 and f16 value exactly.
//
// Tile: a rectangle of pixels (patch.cuh) by 64 filters. A block stays while tiles go by.
// Warps: four. Each computes 32 pixels at a time, or 40 of the weight gradient's taps and channels.
// Shared memory: the filter (forward) or the tile of dy, a table of rows, and the patch.
// Barriers: a __syncthreads() before a tile's patch is gathered, and one before it is multiplied.
//   The weight gradient has a third after that, and a last one once its sums are staged.
#pragma once

#include "cuda/sm80/warp.cuh"
#include "ops/conv/direct/patch.cuh"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv::direct {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kResident = 3;
constexpr int kColumns = 64;
constexpr int kSlice = 8;  // the depth of one mma
// The forward pass: a warp computes 32 rows at a time.
constexpr int kWarpRows = 32;
// The weight gradient: a warp sums five tiles of 8 taps and channels, and a 7x7x3 filter fits a
// block.
constexpr int kWarpTiles = 5;
constexpr int kBlockDepth = kWarps * kWarpTiles * 8;

template <class T>
constexpr int kDyPitch = kColumns + 32 / sizeof(T);  // padded against bank conflicts

struct StemParams {
  PatchTiling tiling;
  PatchPhase phase;
  Divisor channels;
  Divisor filter_height;
  Divisor filter_width;
  Divisor plane_slots;
  Divisor column_blocks;
  Divisor depth_blocks;
  uint32_t depth;  // taps times channels
  uint32_t columns;
  uint32_t workers;
  uint32_t split_stride;
  uint32_t filter_column_stride;
  uint32_t filter_channel_stride;
  bool wide_copies;  // of dy: 16 bytes, or else 4

  // Where an element of the depth lies in the patch, from a row's slot, and in the filter.
  CORTADO_DEVICE uint2 locate_depth(uint32_t index) const {
    const uint32_t channel = channels.split(index);
    const uint32_t s = filter_width.split(index);
    const uint32_t r = filter_height.split(index);
    const uint32_t slot = index * tiling.slots + phase.h.tap_place(r) * tiling.patch_width.value +
                          phase.w.tap_place(s);
    return {slot * channels.value + channel, phase.d.tap_offset(index) + phase.h.tap_offset(r) +
                                                 phase.w.tap_offset(s) +
                                                 channel * filter_channel_stride};
  }
};

template <class T>
CORTADO_DEVICE uint32_t to_tf32(float value) {
  return warp::round_operand<T>(__float_as_uint(value));
}

CORTADO_DEVICE void list_rows(const StemParams& p, PatchTiling::Corner corner, PatchRow* rows) {
  for (uint32_t row = threadIdx.x; row < p.tiling.rows; row += kThreads) {
    rows[row] = p.tiling.row(p.phase, corner, row);
  }
}

// The patch is [tap along the filter's depth][slot][channel].
template <class T>
CORTADO_DEVICE void gather_patch(const StemParams& p, const void* x, PatchTiling::Corner corner,
                                 uint32_t* patch) {
  constexpr int kBatch = 4;  // pixels whose loads are in flight together
  const uint32_t slots = p.phase.d.taps * p.tiling.slots;
  for (uint32_t first = threadIdx.x; first < slots; first += kBatch * kThreads) {
    T values[kBatch][kMostStemChannels];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      uint32_t tap = first + i * kThreads;
      const uint32_t slot = p.plane_slots.split(tap);
      const PatchAxis& d = p.phase.d;
      const int z = d.origin + corner.plane * d.step + d.tap_place(tap);
      uint32_t offset;
      const bool present = p.tiling.locate(p.phase, corner, slot, offset) & within(tap, d.taps) &
                           within(z, d.source_size);
      offset += z * p.tiling.source.d;
#pragma unroll
      for (uint32_t c = 0; c < kMostStemChannels; ++c, offset += p.tiling.source.channel) {
        values[i][c] = present && c < p.channels.value ? static_cast<const T*>(x)[offset] : T{};
      }
    }
#pragma unroll
    for (uint32_t i = 0; i < kBatch * kMostStemChannels; ++i) {
      const uint32_t slot = first + i / kMostStemChannels * kThreads;
      const uint32_t c = i % kMostStemChannels;
      if (slot < slots && c < p.channels.value) {
        patch[slot * p.channels.value + c] = to_tf32<T>(values[i / kMostStemChannels][c]);
      }
    }
  }
}

// Shared memory: the filter's fragments [slice][16 columns][lane], the rows, the depth's offsets in
// the patch, and the patch.
template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    stem_fprop(const __grid_constant__ StemParams p,
               const __grid_constant__ ConvOperands operands) {
  constexpr int kPairs = kColumns / 16;
  const uint32_t slices = ceil_div(p.depth, kSlice);
  auto* weights = reinterpret_cast<uint4*>(warp::dynamic_shared_memory());
  auto* rows = reinterpret_cast<PatchRow*>(weights + slices * kPairs * kWarpSize);
  auto* offsets = reinterpret_cast<uint32_t*>(rows + p.tiling.rows);
  uint32_t* patch = offsets + slices * kSlice;
  uint32_t worker = blockIdx.x;
  const uint32_t first_column = p.column_blocks.split(worker) * kColumns;
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t warp_index = threadIdx.x / kWarpSize;

  // Past the end of the depth, the weights are 0 and the last element is read again.
  for (uint32_t i = threadIdx.x; i < slices * kSlice; i += kThreads) {
    offsets[i] = p.locate_depth(min(i, p.depth - 1)).x;
  }
  wait_for_previous_kernel();
  static_assert(kPairs == kWarps);
#pragma unroll 4
  for (uint32_t slice = 0; slice < slices; ++slice) {
    const auto weight = [&](int tile, int half) {
      const uint32_t column = first_column + warp_index * 16 + paired_column(tile, lane);
      const uint32_t index = slice * kSlice + lane % 4 * 2 + half;
      const uint32_t offset = column * p.filter_column_stride + p.locate_depth(index).y;
      const bool present = column < p.columns && index < p.depth;
      return to_tf32<T>(present ? static_cast<const T*>(operands.filter)[offset] : T{});
    };
    weights[slice * kThreads + threadIdx.x] = {weight(0, 0), weight(0, 1), weight(1, 0),
                                               weight(1, 1)};
  }

  for (uint32_t tile = worker; tile < p.tiling.tiles; tile += p.workers) {
    __syncthreads();  // all have finished with the last tile
    const PatchTiling::Corner corner = p.tiling.corner(tile);
    list_rows(p, corner, rows);
    gather_patch<T>(p, operands.source, corner, patch);
    __syncthreads();
    for (uint32_t first = warp_index * kWarpRows; first < p.tiling.rows;
         first += kWarps * kWarpRows) {
      const uint32_t* starts[kWarpRows / 8];
#pragma unroll
      for (int i = 0; i < kWarpRows / 8; ++i) {
        starts[i] = patch + rows[first + 8 * i + lane / 4].slot * p.channels.value;
      }
      float sums[kWarpRows / 16][2 * kPairs][4] = {};
#pragma unroll 2
      for (uint32_t slice = 0; slice < slices; ++slice) {
        // A lane's two elements of the depth are neighbours, here as in the weights.
        const uint2 at = reinterpret_cast<const uint2*>(offsets)[slice * 4 + lane % 4];
        uint32_t a[kWarpRows / 16][4];
#pragma unroll
        for (int i = 0; i < kWarpRows / 8; ++i) {
          a[i / 2][i % 2] = starts[i][at.x];
          a[i / 2][i % 2 + 2] = starts[i][at.y];
        }
#pragma unroll
        for (int pair = 0; pair < kPairs; ++pair) {
          const uint4 b = weights[(slice * kPairs + pair) * kWarpSize + lane];
#pragma unroll
          for (int i = 0; i < kWarpRows / 16; ++i) {
            warp::multiply<float>(sums[i][2 * pair], a[i], b.x, b.y);
            warp::multiply<float>(sums[i][2 * pair + 1], a[i], b.z, b.w);
          }
        }
      }
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const uint32_t channel = first_column + pair * 16 + lane % 4 * 4;
        if (channel >= p.columns) continue;
        const TargetWriter<T, 4> writer(operands, channel);
#pragma unroll
        for (int i = 0; i < kWarpRows / 8; ++i) {
          const PatchRow pixel = rows[first + 8 * i + lane / 4];
          const float* low = &sums[i / 2][2 * pair][i % 2 * 2];
          const float* high = &sums[i / 2][2 * pair + 1][i % 2 * 2];
          const float values[4] = {low[0], low[1], high[0], high[1]};
          if (pixel.present) writer.store(pixel.target + channel, pixel.addend + channel, values);
        }
      }
    }
  }
}

template <int kBytes, class T>
CORTADO_DEVICE void copy_dy(const StemParams& p, const void* data, uint32_t first_column,
                            const PatchRow* rows, T* to) {
  constexpr int kChunk = kBytes / sizeof(T);
  constexpr int kChunks = kColumns / kChunk;
  const uint32_t column = threadIdx.x % kChunks * kChunk;
  for (uint32_t row = threadIdx.x / kChunks; row < p.tiling.rows; row += kThreads / kChunks) {
    warp::copy_async<kBytes>(
        to + row * kDyPitch<T> + column,
        static_cast<const T*>(data) + (rows[row].target + first_column + column),
        rows[row].present != 0 && first_column + column < p.columns);
  }
  warp::commit_copies();
}

// The mma's rows are filters, its columns are taps and channels, and its depth is pixels. Lane
// 4 g + t takes filters 4 g to 4 g + 3 of each half of the 64, which it reads with one access.
//
// Shared memory: the rows, the tile of dy, and the patch; at the end, the sums.
template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    stem_wgrad(const __grid_constant__ StemParams p,
               const __grid_constant__ ConvOperands operands) {
  auto* rows = reinterpret_cast<PatchRow*>(warp::dynamic_shared_memory());
  auto* dy = reinterpret_cast<T*>(rows + p.tiling.rows);
  auto* patch = reinterpret_cast<uint32_t*>(dy + p.tiling.rows * kDyPitch<T>);
  uint32_t worker = blockIdx.x;
  const uint32_t first_depth = p.depth_blocks.split(worker) * kBlockDepth;
  const uint32_t first_column = p.column_blocks.split(worker) * kColumns;
  const uint32_t lane = threadIdx.x % kWarpSize;
  // The warps' tiles interleave, so that a small filter still gives each some.
  const auto tile_depth = [&](int tile) { return (tile * kWarps + threadIdx.x / kWarpSize) * 8; };
  uint32_t offsets[kWarpTiles];
#pragma unroll
  for (int j = 0; j < kWarpTiles; ++j) {
    offsets[j] = p.locate_depth(min(first_depth + tile_depth(j) + lane / 4, p.depth - 1)).x;
  }
  wait_for_previous_kernel();

  float sums[kWarpTiles][4][4] = {};
  for (uint32_t tile = worker; tile < p.tiling.tiles; tile += p.workers) {
    const PatchTiling::Corner corner = p.tiling.corner(tile);
    list_rows(p, corner, rows);
    __syncthreads();
    if (p.wide_copies) {
      copy_dy<16>(p, operands.target, first_column, rows, dy);
    } else {
      copy_dy<4>(p, operands.target, first_column, rows, dy);
    }
    gather_patch<T>(p, operands.source, corner, patch);
    warp::wait_for_copies<0>();
    __syncthreads();
    for (uint32_t first = 0; first < p.tiling.rows; first += kSlice) {
      uint32_t a[4][4];
      const uint32_t* starts[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t row = first + i / 2 * 4 + lane % 4;
        starts[i / 2] = patch + rows[row].slot * p.channels.value;
        const auto four = Vector<T, 4>::load(dy, row * kDyPitch<T> + i % 2 * 32 + lane / 4 * 4);
#pragma unroll
        for (int m = 0; m < 4; ++m) a[m][i] = to_tf32<T>(four[m]);
      }
#pragma unroll
      for (int j = 0; j < kWarpTiles; ++j) {
        const uint32_t b0 = starts[0][offsets[j]];
        const uint32_t b1 = starts[1][offsets[j]];
        if (first_depth + tile_depth(j) >= p.depth) continue;
#pragma unroll
        for (int m = 0; m < 4; ++m) warp::multiply<float>(sums[j][m], a[m], b0, b1);
      }
    }
    __syncthreads();  // all have finished with this tile
  }

  auto* staged = reinterpret_cast<float*>(warp::dynamic_shared_memory());  // [column][depth]
#pragma unroll
  for (int i = 0; i < kWarpTiles * 16; ++i) {
    const int j = i / 16, m = i / 4 % 4, half = i / 2 % 2;
    staged[(half * 32 + lane / 4 * 4 + m) * kBlockDepth + tile_depth(j) + lane % 4 * 2 + i % 2] =
        sums[j][m][i % 4];
  }
  __syncthreads();
  const uint32_t columns = min(p.columns - first_column, uint32_t{kColumns});
  for (uint32_t i = threadIdx.x; i < columns * kBlockDepth; i += kThreads) {
    const uint32_t index = first_depth + i % kBlockDepth;
    if (index >= p.depth) continue;
    store_filter(operands,
                 worker * p.split_stride +
                     (first_column + i / kBlockDepth) * p.filter_column_stride +
                     p.locate_depth(index).y,
                 staged[i]);
  }
}

}  // namespace cortado::conv::direct
