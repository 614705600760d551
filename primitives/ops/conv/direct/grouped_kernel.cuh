// Groups of 2 to 32 channels, as in ResNeXt, on tensor cores: channels last, up to 9 taps.
//
// Tile: a rectangle of pixels (patch.cuh) by a slab of 64 channels, whatever groups those are, so
//   that a block moves whole cache lines. ldmatrix reads each tap's rows straight from the patch.
// Warps: four. Each takes 16 of the channels as a block-diagonal matrix, which stays in registers
//   while tiles go by. Blocks do not overlap their own loads and arithmetic; the others on the
//   multiprocessor fill the gaps.
// Shared memory: the rows, the patch, and for the weight gradient the tile of dy. About 50 KB
//   for 16-bit types, and twice that for TF32.
// Barriers: a __syncthreads() before a tile is loaded, and one when it has landed. The weight
//   gradient has a third between them, once the rows are listed.
#pragma once

#include "cuda/sm80/warp.cuh"
#include "ops/conv/direct/patch.cuh"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv::direct {

constexpr int kGroupedThreads = 128;
constexpr int kSlab = 64;
constexpr int kWarpChannels = 16;
constexpr int kMostTaps = 9;
constexpr int kMostPhases = 4;

// Bytes a pixel. The padding keeps ldmatrix, or TF32's single loads, clear of bank conflicts.
__host__ __device__ constexpr int pixel_pitch(int element_bytes, bool is_wgrad) {
  return kSlab * element_bytes + (is_wgrad && element_bytes == 4 ? 32 : 16);
}

// The span is how many input channels meet a warp's 16 columns: 16, or 32 for groups of 32.
constexpr int planned_resident(int element_bytes, int span) {
  return element_bytes * span == 32 ? 4 : 2;
}

struct Taps {
  PatchPhase phase;
  int count;
  int patch_offset[kMostTaps];  // bytes
  uint32_t filter_offset[kMostTaps];
};

struct GroupedParams {
  PatchTiling tiling;
  Taps phases[kMostPhases];
  Divisor slabs;
  Divisor phase_count;
  uint32_t workers;
  uint32_t channels;
  uint32_t group_shift;
  uint32_t split_stride;
  uint32_t filter_group_stride;
  uint32_t filter_column_stride;
  uint32_t filter_channel_stride;

  // Where the filter joins a channel of the target and one of the source, if they share a group.
  CORTADO_DEVICE bool joins(uint32_t column, uint32_t channel, uint32_t& offset) const {
    const uint32_t mask = (1U << group_shift) - 1;
    offset = (column >> group_shift) * filter_group_stride +
             (column & mask) * filter_column_stride + (channel & mask) * filter_channel_stride;
    return column >> group_shift == channel >> group_shift;
  }
};

template <class T, int kSpan, bool kWgrad>
struct Block {
  static constexpr int kChunk = 16 / sizeof(T);
  static constexpr int kPitch = pixel_pitch(sizeof(T), kWgrad);

  CORTADO_DEVICE explicit Block(const GroupedParams& parameters)
      : p(parameters), worker(blockIdx.x) {
    slab = p.slabs.split(worker) * kSlab;
    taps = &p.phases[p.phase_count.split(worker)];
    first_column = slab + threadIdx.x / kWarpSize * kWarpChannels;
    first_channel = first_column / kSpan * kSpan;
    rows = reinterpret_cast<PatchRow*>(warp::dynamic_shared_memory());
    patch = reinterpret_cast<std::byte*>(rows + p.tiling.rows);
  }

  CORTADO_DEVICE bool warp_has_work() const { return first_column < p.channels; }

  // Starts to copy this slab of `count` pixels. locate(pixel, offset) says where each is, if it is.
  template <class Locate>
  CORTADO_DEVICE void copy_pixels(std::byte* to, const void* data, uint32_t count,
                                  Locate locate) const {
    constexpr int kChunks = kSlab / kChunk;
    const uint32_t chunk = threadIdx.x % kChunks;
    const uint32_t channel = slab + chunk * kChunk;
    if (channel >= p.channels) return;
#pragma unroll 2
    for (uint32_t pixel = threadIdx.x / kChunks; pixel < count;
         pixel += kGroupedThreads / kChunks) {
      uint32_t offset;
      const bool present = locate(pixel, offset);
      warp::copy_async<16>(to + pixel * kPitch + chunk * 16,
                           static_cast<const T*>(data) + (offset + channel), present);
    }
  }

  CORTADO_DEVICE void start_tile(const void* source, uint32_t tile) const {
    const PatchTiling::Corner corner = p.tiling.corner(tile);
    __syncthreads();  // all have finished with the last tile
    copy_pixels(patch, source, p.tiling.slots, [&](uint32_t slot, uint32_t& offset) {
      return p.tiling.locate(taps->phase, corner, slot, offset);
    });
    for (uint32_t row = threadIdx.x; row < p.tiling.rows; row += kGroupedThreads) {
      rows[row] = p.tiling.row(taps->phase, corner, row);
    }
  }

  CORTADO_DEVICE static void wait_for_tile() {
    warp::commit_copies();
    warp::wait_for_copies<0>();
    __syncthreads();
  }

  // The warp's input channels under the first tap of a row.
  CORTADO_DEVICE const std::byte* patch_row(uint32_t row) const {
    return patch + rows[row].slot * kPitch + (first_channel - slab) * sizeof(T);
  }

  // What this lane gives ldmatrix for the first slice of 16 rows.
  CORTADO_DEVICE const std::byte* matrix_row(uint32_t first_row) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    return patch_row(first_row + lane % 16) + lane / 16 * 16;
  }

  const GroupedParams& p;
  uint32_t worker;
  uint32_t slab;
  uint32_t first_column;
  uint32_t first_channel;
  const Taps* taps;
  PatchRow* rows;
  std::byte* patch;
};

// Fragments of the warp's block-diagonal matrix: [tap][slice][tile of 8 columns][half of the
// depth].
template <class T, int kSpan, int kSlices>
CORTADO_DEVICE void load_weights(uint32_t (&weights)[kMostTaps][kSlices][2][2],
                                 const Block<T, kSpan, false>& block, const void* filter) {
  constexpr int kInWord = 4 / sizeof(T);
  const uint32_t lane = threadIdx.x % kWarpSize;
  const auto* bits =
      static_cast<const std::conditional_t<kInWord == 2, uint16_t, uint32_t>*>(filter);
#pragma unroll
  for (int i = 0; i < kSlices * 4; ++i) {
    const int slice = i / 4, tile = i / 2 % 2, half = i % 2;
    uint32_t offset;
    const bool joined =
        block.p.joins(block.first_column + paired_column(tile, lane),
                      block.first_channel + (slice * 8 + half * 4 + lane % 4) * kInWord, offset) &&
        block.warp_has_work();
#pragma unroll
    for (int tap = 0; tap < kMostTaps; ++tap) {
      const uint32_t at = offset + block.taps->filter_offset[tap];
      const bool present = joined && tap < block.taps->count;
      uint32_t word = present ? __ldg(bits + at) : 0;
      if constexpr (kInWord == 2) {
        const uint32_t high = present ? __ldg(bits + (at + block.p.filter_channel_stride)) : 0;
        word |= high << 16;
      }
      weights[tap][slice][tile][half] = warp::round_operand<T>(word);
    }
  }
}

template <class T, int kSpan>
__global__ void __launch_bounds__(kGroupedThreads, planned_resident(sizeof(T), kSpan))
    grouped_image(const __grid_constant__ GroupedParams p,
                  const __grid_constant__ ConvOperands operands) {
  const Block<T, kSpan, false> block(p);
  constexpr int kSlices = kSpan * sizeof(T) / 32;  // 32 bytes are the depth of one mma
  const uint32_t lane = threadIdx.x % kWarpSize;
  wait_for_previous_kernel();
  uint32_t weights[kMostTaps][kSlices][2][2];
  load_weights(weights, block, operands.filter);
  const uint32_t channel = block.warp_has_work() ? block.first_column + lane % 4 * 4 : 0;
  const TargetWriter<T, 4> writer(operands, channel);

  for (uint32_t tile = block.worker; tile < p.tiling.tiles; tile += p.workers) {
    block.start_tile(operands.source, tile);
    block.wait_for_tile();
    if (!block.warp_has_work()) continue;
    for (uint32_t first = 0; first < p.tiling.rows; first += 16) {
      const std::byte* row = block.matrix_row(first);
      float sums[2][4] = {};
      const auto add_tap = [&](int tap) {
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          uint32_t a[4];
          warp::load_matrices<false>(a, row + block.taps->patch_offset[tap] + slice * 32);
#pragma unroll
          for (uint32_t& word : a) word = warp::round_operand<T>(word);
          const auto& b = weights[tap][slice];
          warp::multiply<T>(sums[0], a, b[0][0], b[0][1]);
          warp::multiply<T>(sums[1], a, b[1][0], b[1][1]);
        }
      };
      if (block.taps->count == kMostTaps) {  // with no branches between them, the loads overlap
#pragma unroll
        for (int tap = 0; tap < kMostTaps; ++tap) add_tap(tap);
      } else {
#pragma unroll
        for (int tap = 0; tap < kMostTaps - 1; ++tap) {
          if (tap < block.taps->count) add_tap(tap);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const PatchRow pixel = block.rows[first + half * 8 + lane / 4];
        const float values[4] = {sums[0][2 * half], sums[0][2 * half + 1], sums[1][2 * half],
                                 sums[1][2 * half + 1]};
        if (pixel.present) writer.store(pixel.target + channel, pixel.addend + channel, values);
      }
    }
  }
}

// For each tap, adds dy' x over 16 rows: the warp's 16 columns by its span of input channels. `dy`
// is those columns of the first row. Absent taps' sums are dropped later.
template <class T, int kSpan>
CORTADO_DEVICE void add_rows(float (&sums)[kMostTaps][kSpan / 8][4],
                             const Block<T, kSpan, true>& block, const std::byte* dy,
                             uint32_t first) {
  constexpr int kPitch = Block<T, kSpan, true>::kPitch;
  const Taps& taps = block.p.phases[0];
  const uint32_t lane = threadIdx.x % kWarpSize;
  uint32_t a[4];
  if constexpr (sizeof(T) == 2) {
    const std::byte* row = block.matrix_row(first);
    warp::load_matrices<true>(a, dy + (lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 16);
#pragma unroll
    for (int i = 0; i < kMostTaps * kSpan / 16; ++i) {
      const int tap = i / (kSpan / 16), slice = i % (kSpan / 16);
      uint32_t b[4];
      warp::load_matrices<true>(b, row + taps.patch_offset[tap] + slice * 32);
      warp::multiply<T>(sums[tap][2 * slice], a, b[0], b[1]);
      warp::multiply<T>(sums[tap][2 * slice + 1], a, b[2], b[3]);
    }
  } else {  // ldmatrix transposes only 16-bit elements
    const auto word = [&](const std::byte* pixel, int tile) {
      return warp::round_for_tf32(reinterpret_cast<const uint32_t*>(pixel)[tile * 8 + lane / 4]);
    };
#pragma unroll 1
    for (uint32_t row = lane % 4; row < 16; row += 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = word(dy + (row + i / 2 * 4) * kPitch, i % 2);
      const std::byte* low = block.patch_row(first + row);
      const std::byte* high = block.patch_row(first + row + 4);
#pragma unroll
      for (int i = 0; i < kMostTaps * kSpan / 8; ++i) {
        const int tap = i / (kSpan / 8), tile = i % (kSpan / 8);
        warp::multiply<T>(sums[tap][tile], a, word(low + taps.patch_offset[tap], tile),
                          word(high + taps.patch_offset[tap], tile));
      }
    }
  }
}

template <class T, int kSpan>
__global__ void __launch_bounds__(kGroupedThreads, planned_resident(sizeof(T), kSpan))
    grouped_filter(const __grid_constant__ GroupedParams p,
                   const __grid_constant__ ConvOperands operands) {
  const Block<T, kSpan, true> block(p);
  constexpr int kPitch = Block<T, kSpan, true>::kPitch;
  const Taps& taps = p.phases[0];
  const uint32_t lane = threadIdx.x % kWarpSize;
  std::byte* dy = block.patch + p.tiling.slots * kPitch;
  wait_for_previous_kernel();

  float sums[kMostTaps][kSpan / 8][4] = {};
  for (uint32_t tile = block.worker; tile < p.tiling.tiles; tile += p.workers) {
    block.start_tile(operands.source, tile);
    __syncthreads();  // the rows are listed
    block.copy_pixels(dy, operands.target, p.tiling.rows, [&](uint32_t row, uint32_t& offset) {
      offset = block.rows[row].target;
      return block.rows[row].present != 0;
    });
    block.wait_for_tile();
    if (!block.warp_has_work()) continue;
    for (uint32_t first = 0; first < p.tiling.rows; first += 16) {
      add_rows(sums, block, dy + first * kPitch + (block.first_column - block.slab) * sizeof(T),
               first);
    }
  }

  // A tap at a time goes through shared memory, so that the loop which stores need not be unrolled.

  __shared__ float staged[kGroupedThreads / kWarpSize][kWarpChannels][kSpan + 8];
  if (!block.warp_has_work()) return;
  auto& own = staged[threadIdx.x / kWarpSize];
#pragma unroll
  for (int tap = 0; tap < kMostTaps; ++tap) {
    if (tap >= taps.count) break;
#pragma unroll
    for (int i = 0; i < kSpan / 2; ++i) {
      own[i / 2 % 2 * 8 + lane / 4][i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[tap][i / 4][i % 4];
    }
    __syncwarp();
#pragma unroll 1
    for (uint32_t i = lane; i < uint32_t{kWarpChannels} << p.group_shift; i += kWarpSize) {
      const uint32_t column = block.first_column + (i >> p.group_shift);
      const uint32_t mask = (1U << p.group_shift) - 1;
      const uint32_t channel = (column & ~mask) + (i & mask);
      uint32_t offset;
      p.joins(column, channel, offset);
      store_filter(operands, block.worker * p.split_stride + offset + taps.filter_offset[tap],
                   own[column - block.first_column][channel - block.first_channel]);
    }
    __syncwarp();
  }
}

}  // namespace cortado::conv::direct
