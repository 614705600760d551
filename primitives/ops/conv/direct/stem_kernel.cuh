// The forward pass and weight gradient of a layer with a few input channels, on tensor cores.
//
// Such pixels are too small to copy in chunks, so a block gathers a patch of x, in any layout, into
// shared memory, and lanes pick their fragments' elements from it through a table of tap offsets.
//
// Tile: a rectangle of pixels (patch.cuh) by 64 filters. A block stays while tiles go by.
// Warps: four. Each computes 32 pixels at a time, or 40 of the weight gradient's taps and channels.
// Shared memory: the patch; forward also the filter and each warp's slab of sums, and for the
// weight
//   gradient the tile of dy and a table of its rows.
// Barriers: a __syncthreads() before a tile's patch is gathered, and one before it is multiplied.
//   The weight gradient has a third after that, and a last one once its sums are staged.
#pragma once

#include "cuda/sm80/warp.cuh"
#include "ops/conv/direct/patch.cuh"
#include "ops/conv/sm80/row_writer.cuh"

namespace cortado::conv::direct {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kResident = 3;
constexpr int kColumns = 64;
constexpr int kSliceBytes = 32;  // the depth of one mma
// The forward pass: a warp computes 32 rows at a time.
constexpr int kWarpRows = 32;
// The weight gradient: a warp sums five tiles of 8 taps and channels, and a 7x7x3 filter fits a
// block.
constexpr int kWarpTiles = 5;
constexpr int kBlockDepth = kWarps * kWarpTiles * 8;

constexpr int kDyPitch = kColumns + 8;  // padded against bank conflicts
// For the forward pass's epilogue, which is the sm80 engine's.
constexpr sm80::Shape kStemShape = {kWarps * kWarpRows, kColumns, kWarps, 1, 64, kResident};
constexpr int kSlabBytes = 8 * kColumns * sizeof(float);

struct StemParams {
  PatchTiling tiling;
  PatchPhase phase;
  uint32_t channels;
  // The elements of a pixel in the patch. Forward, zeros fill up its last word.
  Divisor slot_elements;
  Divisor filter_height;
  Divisor filter_width;
  Divisor plane_slots;
  Divisor column_blocks;
  Divisor depth_blocks;
  uint32_t depth;  // taps times slot_elements
  uint32_t columns;
  uint32_t workers;
  uint32_t split_stride;
  uint32_t filter_column_stride;
  uint32_t filter_channel_stride;
  bool wide_copies;  // of dy: 16 bytes, or else 4
  // As in sm80::ImageParams.
  bool in_rows;
  OutputParams output;
  uint2 channel_strides;

  // Where an element of the depth lies in the patch, from a row's slot, and in the filter.
  CORTADO_DEVICE uint2 locate_depth(uint32_t index) const {
    const uint32_t channel = slot_elements.split(index);
    const uint32_t s = filter_width.split(index);
    const uint32_t r = filter_height.split(index);
    const uint32_t slot = index * tiling.slots + phase.h.tap_place(r) * tiling.patch_width.value +
                          phase.w.tap_place(s);
    return {slot * slot_elements.value + channel,
            phase.d.tap_offset(index) + phase.h.tap_offset(r) + phase.w.tap_offset(s) +
                channel * filter_channel_stride};
  }
};

// One register of a fragment, whose element i is at(i).
template <class T, class At>
CORTADO_DEVICE uint32_t word_of(At at) {
  if constexpr (sizeof(T) == 4) {
    return warp::round_for_tf32(at(0));
  } else {
    return at(0) | uint32_t{at(1)} << 16;
  }
}

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;

CORTADO_DEVICE void list_rows(const StemParams& p, PatchTiling::Corner corner, PatchRow* rows) {
  for (uint32_t row = threadIdx.x; row < p.tiling.rows; row += kThreads) {
    rows[row] = p.tiling.row(p.phase, corner, row);
  }
}

// The patch is [tap along the filter's depth][slot][channel].
template <class T>
CORTADO_DEVICE void gather_patch(const StemParams& p, const void* x, PatchTiling::Corner corner,
                                 Bits<T>* patch) {
  constexpr int kBatch = 6;  // pixels whose loads are in flight together
  const uint32_t slots = p.phase.d.taps * p.tiling.slots;
  for (uint32_t first = threadIdx.x; first < slots; first += kBatch * kThreads) {
    Bits<T> values[kBatch][kMostStemChannels];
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
        values[i][c] =
            present && c < p.channels ? __ldg(static_cast<const Bits<T>*>(x) + offset) : 0;
      }
    }
#pragma unroll
    for (uint32_t i = 0; i < kBatch * kMostStemChannels; ++i) {
      const uint32_t slot = first + i / kMostStemChannels * kThreads;
      const uint32_t c = i % kMostStemChannels;
      if (slot < slots && c < p.slot_elements.value)
        patch[slot * p.slot_elements.value + c] = values[i / kMostStemChannels][c];
    }
  }
}

// Shared memory: the slabs, the filter's fragments [slice][16 columns][lane], the depth's offsets
// in the patch, and the patch. Here the depth is counted in words.
template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    stem_fprop(const __grid_constant__ StemParams p,
               const __grid_constant__ ConvOperands operands) {
  constexpr int kPairs = kColumns / 16;
  constexpr int kPacked = 4 / sizeof(T);
  constexpr int kSlice = kSliceBytes / 4;
  using Slabs = sm80::Slabs<T, kStemShape>;
  static_assert(Slabs::kRows == 8);
  const uint32_t words = p.depth / kPacked;
  const uint32_t slices = ceil_div(words, kSlice);
  auto* weights = reinterpret_cast<uint4*>(warp::dynamic_shared_memory() + kWarps * kSlabBytes);
  auto* offsets = reinterpret_cast<uint32_t*>(weights + slices * kPairs * kWarpSize);
  uint32_t* patch = offsets + slices * kSlice;
  uint32_t worker = blockIdx.x;
  const uint32_t first_column = p.column_blocks.split(worker) * kColumns;
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t warp_index = threadIdx.x / kWarpSize;
  const Slabs slabs(warp::shared_address(warp::dynamic_shared_memory()) + warp_index * kSlabBytes);
  sm80::RowWriter<T, false, kStemShape> writer(p.output, first_column, p.columns);

  // Past the end of the depth, the weights are 0 and the last word is read again.
  for (uint32_t i = threadIdx.x; i < slices * kSlice; i += kThreads) {
    offsets[i] = p.locate_depth(min(i, words - 1) * kPacked).x / kPacked;
  }
  wait_for_previous_kernel();
  static_assert(kPairs == kWarps);
#pragma unroll 2
  for (uint32_t slice = 0; slice < slices; ++slice) {
    const auto weight = [&](int tile, int half) {
      const uint32_t column = first_column + warp_index * 16 + tile * 8 + lane / 4;
      return word_of<T>([&](int i) -> Bits<T> {
        const uint32_t index = (slice * kSlice + lane % 4 * 2 + half) * kPacked + i;
        const uint32_t offset = column * p.filter_column_stride + p.locate_depth(index).y;
        uint32_t tap = index;
        const bool present =
            column < p.columns && index < p.depth && p.slot_elements.split(tap) < p.channels;
        return present ? static_cast<const Bits<T>*>(operands.filter)[offset] : 0;
      });
    };
    weights[slice * kThreads + threadIdx.x] = {weight(0, 0), weight(0, 1), weight(1, 0),
                                               weight(1, 1)};
  }

  for (uint32_t tile = worker; tile < p.tiling.tiles; tile += p.workers) {
    __syncthreads();  // all have finished with the last tile
    const PatchTiling::Corner corner = p.tiling.corner(tile);
    gather_patch<T>(p, operands.source, corner, reinterpret_cast<Bits<T>*>(patch));
    __syncthreads();
    for (uint32_t first = warp_index * kWarpRows; first < p.tiling.rows;
         first += kWarps * kWarpRows) {
      const PatchRow own = p.tiling.row(p.phase, corner, first + lane);
      const uint32_t* starts[kWarpRows / 8];
#pragma unroll
      for (int i = 0; i < kWarpRows / 8; ++i)
        starts[i] =
            patch + sm80::from_lane(own.slot, 8 * i + lane / 4) * (p.slot_elements.value / kPacked);
      float sums[kWarpRows / 16][2 * kPairs][4] = {};
#pragma unroll 2
      for (uint32_t slice = 0; slice < slices; ++slice) {
        // A lane's two words of the depth are neighbours, here as in the weights.
        const uint2 at = reinterpret_cast<const uint2*>(offsets)[slice * 4 + lane % 4];
        uint32_t a[kWarpRows / 16][4];
#pragma unroll
        for (int i = 0; i < kWarpRows / 8; ++i) {
          a[i / 2][i % 2] = warp::round_operand<T>(starts[i][at.x]);
          a[i / 2][i % 2 + 2] = warp::round_operand<T>(starts[i][at.y]);
        }
#pragma unroll
        for (int pair = 0; pair < kPairs; ++pair) {
          const uint4 b = weights[(slice * kPairs + pair) * kWarpSize + lane];
#pragma unroll
          for (int i = 0; i < kWarpRows / 16; ++i) {
            warp::multiply<T>(sums[i][2 * pair], a[i], b.x, b.y);
            warp::multiply<T>(sums[i][2 * pair + 1], a[i], b.z, b.w);
          }
        }
      }
      const uint32_t rows = __ballot_sync(kAllLanes, own.present != 0);
      if (p.in_rows) {
        writer.begin({{own.target}});
        writer.write(sums, slabs, rows);
      } else {
        sm80::write_elements(operands, sums, slabs, {{{own.target}}, {{own.addend}}}, rows,
                             first_column, p.columns, p.channel_strides);
      }
    }
  }
  if (p.output.partial_sums == nullptr) return;
  __syncthreads();
  writer.finish(worker, first_column, p.columns);
}

template <int kBytes, class T>
CORTADO_DEVICE void copy_dy(const StemParams& p, const void* data, uint32_t first_column,
                            const PatchRow* rows, T* to) {
  constexpr int kChunk = kBytes / sizeof(T);
  constexpr int kChunks = kColumns / kChunk;
  const uint32_t column = threadIdx.x % kChunks * kChunk;
  for (uint32_t row = threadIdx.x / kChunks; row < p.tiling.rows; row += kThreads / kChunks) {
    warp::copy_async<kBytes>(
        to + row * kDyPitch + column,
        static_cast<const T*>(data) + (rows[row].target + first_column + column),
        rows[row].present != 0 && first_column + column < p.columns);
  }
  warp::commit_copies();
}

// The mma's rows are filters, its columns are taps and channels, and its depth is pixels.
//
// Shared memory: the rows, the tile of dy, and the patch; at the end, the sums.
template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    stem_wgrad(const __grid_constant__ StemParams p,
               const __grid_constant__ ConvOperands operands) {
  auto* rows = reinterpret_cast<PatchRow*>(warp::dynamic_shared_memory());
  auto* dy = reinterpret_cast<T*>(rows + p.tiling.rows);
  constexpr int kPacked = 4 / sizeof(T);
  constexpr int kSlice = kSliceBytes / sizeof(T);
  auto* patch = reinterpret_cast<Bits<T>*>(dy + p.tiling.rows * kDyPitch);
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
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        if constexpr (sizeof(T) == 2) {
          warp::load_matrices<true>(
              a[m], dy + (first + lane / 16 * 8 + lane % 8) * kDyPitch + 16 * m + lane / 8 % 2 * 8);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const T value =
                dy[(first + i / 2 * 4 + lane % 4) * kDyPitch + 16 * m + i % 2 * 8 + lane / 4];
            a[m][i] = warp::round_for_tf32(__float_as_uint(value));
          }
        }
      }
      const Bits<T>* starts[2][kPacked];
#pragma unroll
      for (int i = 0; i < 2 * kPacked; ++i) {
        const uint32_t row = first + (i / kPacked * 4 + lane % 4) * kPacked + i % kPacked;
        starts[i / kPacked][i % kPacked] = patch + rows[row].slot * p.channels;
      }
#pragma unroll
      for (int j = 0; j < kWarpTiles; ++j) {
        const uint32_t b0 = word_of<T>([&](int i) { return starts[0][i][offsets[j]]; });
        const uint32_t b1 = word_of<T>([&](int i) { return starts[1][i][offsets[j]]; });
        if (first_depth + tile_depth(j) >= p.depth) continue;
#pragma unroll
        for (int m = 0; m < 4; ++m) warp::multiply<T>(sums[j][m], a[m], b0, b1);
      }
    }
    __syncthreads();  // all have finished with this tile
  }

  auto* staged = reinterpret_cast<float*>(warp::dynamic_shared_memory());  // [column][depth]
#pragma unroll
  for (int i = 0; i < kWarpTiles * 16; ++i) {
    const int j = i / 16, m = i / 4 % 4, half = i / 2 % 2;
    staged[(16 * m + 8 * half + lane / 4) * kBlockDepth + tile_depth(j) + lane % 4 * 2 + i % 2] =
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
