// One stage of one operand in shared memory: how it is filled, and how a warp reads fragments.
//
// Channels are innermost in global memory, and a tile keeps them so. They are the depth of the
// forward pass's operands, but run across the depth in the weight gradient's.
#pragma once

#include "cuda/sm80/warp.cuh"
#include "ops/conv/sm80/parameters.cuh"

namespace cortado::conv::sm80 {

template <class T>
constexpr int kChunk = kChunkBytes / sizeof(T);
template <class T>
constexpr int kStepDepth = kStepBytes / sizeof(T);
constexpr int kStepChunks = kStepBytes / kChunkBytes;

// A fragment covers 16 lines and 32 bytes of depth, in four quarters. mma wants them in one order
// for its first operand, and in another for two neighbouring second operands.
template <bool kFirstOperand>
struct Quarter {
  int index;
  CORTADO_DEVICE int line_half() const { return kFirstOperand ? index % 2 : index / 2; }
  CORTADO_DEVICE int depth_half() const { return kFirstOperand ? index / 2 : index % 2; }
};

// [line][depth]. A line's chunks are permuted by its number, so eight lines meet no bank conflict.
template <class T, int kLines>
struct DepthInnerTile {
  static constexpr int kBytes = kLines * kStepBytes;
  static constexpr int kRowChunks = kStepChunks;
  static constexpr int kRows = kLines;

  CORTADO_DEVICE static int offset(int row, int chunk) {
    return row * kStepBytes + (chunk ^ row % 8) * kChunkBytes;
  }

  template <bool kFirstOperand>
  CORTADO_DEVICE static void read(uint32_t (&fragment)[4], const std::byte* tile, int line,
                                  int slice) {
    const int lane = threadIdx.x % kWarpSize;
    const Quarter<kFirstOperand> quarter = {lane / 8};
    // `line` is a multiple of 16, so it leaves the permutation alone.
    warp::load_matrices<false>(
        fragment, tile + line * kStepBytes +
                      offset(quarter.line_half() * 8 + lane % 8, 2 * slice + quarter.depth_half()));
  }
};

// [depth][line], with eight elements of padding a row against bank conflicts.
template <class T, int kLines>
struct DepthOuterTile {
  static constexpr int kPitch = (kLines + 8) * sizeof(T);
  static constexpr int kBytes = kStepDepth<T> * kPitch;
  static constexpr int kRowChunks = kLines / kChunk<T>;
  static constexpr int kRows = kStepDepth<T>;

  CORTADO_DEVICE static int offset(int row, int chunk) {
    return row * kPitch + chunk * kChunkBytes;
  }

  template <bool kFirstOperand>
  CORTADO_DEVICE static void read(uint32_t (&fragment)[4], const std::byte* tile, int line,
                                  int slice) {
    const int lane = threadIdx.x % kWarpSize;
    const auto element = [&](Quarter<kFirstOperand> quarter, int depth, int across) {
      return tile + ((2 * slice + quarter.depth_half()) * kChunk<T> + depth) * kPitch +
             (line + quarter.line_half() * 8 + across) * int{sizeof(T)};
    };
    if constexpr (sizeof(T) == 2) {
      warp::load_matrices<true>(fragment, element({lane / 8}, lane % 8, 0));
    } else {  // ldmatrix transposes only 16-bit elements
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragment[i] = *reinterpret_cast<const uint32_t*>(element({i}, lane % 4, lane / 4));
      }
    }
  }
};

// Where a chunk comes from: `count` elements from `offset` on, and then zeros.
struct Chunk {
  uint32_t offset;
  uint32_t count;
};

template <class T, int kAccess>
CORTADO_DEVICE void copy_chunk(std::byte* to, const T* data, uint32_t stride, Chunk chunk) {
  if constexpr (kAccess == kChunkBytes) {
    warp::copy_async<kChunkBytes>(to, data + chunk.offset, chunk.count != 0);
  } else if constexpr (kAccess == 4) {
#pragma unroll
    for (uint32_t i = 0; i < kChunk<T>; i += 4 / sizeof(T)) {
      warp::copy_async<4>(to + i * sizeof(T), data + (chunk.offset + i * stride), i < chunk.count);
    }
  } else {  // no asynchronous copy is this narrow
    const auto element = [&](uint32_t i) -> uint32_t {
      const auto* bits = reinterpret_cast<const uint16_t*>(data);
      return i < chunk.count ? __ldg(bits + (chunk.offset + i * stride)) : 0;
    };
    const auto pair = [&](uint32_t i) { return element(i) | element(i + 1) << 16; };
    *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

// A thread fills the same chunk of every few rows of a tile.
template <class Tile, int kThreads>
struct Filler {
  static constexpr int kRowStep = kThreads / Tile::kRowChunks;
  static constexpr int kCopies = Tile::kRows / kRowStep;
  static_assert(kCopies * kRowStep == Tile::kRows);

  CORTADO_DEVICE static int chunk() { return threadIdx.x % Tile::kRowChunks; }
  CORTADO_DEVICE static int row(int copy) {
    return threadIdx.x / Tile::kRowChunks + copy * kRowStep;
  }

  // locate(copy) gives the Chunk for row(copy). Its elements are `stride` apart.
  template <bool kRagged, class T, class Locate>
  CORTADO_DEVICE static void fill(std::byte* tile, const T* data, uint32_t stride, int access,
                                  Locate locate) {
    // All are located first: a copy that follows a read of shared memory has to wait for it.
    Chunk chunks[kCopies];
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) chunks[copy] = locate(copy);
    const auto copy_all = [&]<int kAccess>() {
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        // Rows a multiple of 8 apart are permuted alike, so the second term is a constant.
        copy_chunk<T, kAccess>(
            tile + Tile::offset(row(0), chunk()) + Tile::offset(copy * kRowStep, 0), data, stride,
            chunks[copy]);
      }
    };
    if (!kRagged || access == kChunkBytes) {
      copy_all.template operator()<kChunkBytes>();
    } else if constexpr (kRagged) {
      if (sizeof(T) == 4 || access == 4) {
        copy_all.template operator()<4>();
      } else if constexpr (sizeof(T) == 2) {
        copy_all.template operator()<2>();
      }
    }
  }
};

}  // namespace cortado::conv::sm80
