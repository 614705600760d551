// One stage of one operand in shared memory: how it is filled, and how a warp reads fragments.
//
// Channels are innermost in global memory, and a tile keeps them so. They are the depth of the
// forward pass's operands, but run across the depth in the weight gradient's. A *line* is a row or
// a column of the product.
#pragma once

#include "cuda/sm80/warp.cuh"
#include "ops/conv/sm80/parameters.cuh"

namespace cortado::conv::sm80 {

template <class T>
constexpr int kChunk = kChunkBytes / sizeof(T);

// An offset that stands for zeros. Real ones are under 2^31.

CORTADO_DEVICE uint32_t from_lane(uint32_t value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}
// A value that all lanes agree on. The shuffle shows that to the compiler, which then sees that no
// loop diverges, keeps the value in a uniform register, and does not work it out again.
CORTADO_DEVICE uint32_t pinned(uint32_t value) { return from_lane(value, 0); }
CORTADO_DEVICE int warp_number() { return pinned(threadIdx.x / kWarpSize); }

// [line][depth], or with kDepthOuter [depth][line], cut into panels of up to 128 bytes a row. A
// row's chunks are permuted by its number, so that a fragment meets no bank conflict.
template <class T, int kLines, int kStepBytes, bool kDepthOuter>
struct Tile {
  static constexpr int kElement = sizeof(T);
  static constexpr int kRows = kDepthOuter ? kStepBytes / kElement : kLines;
  static constexpr int kWidth = kDepthOuter ? kLines * kElement : kStepBytes;
  static constexpr int kRowBytes = kWidth < 128 ? kWidth : 128;
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;
  static constexpr int kPanels = kWidth / kRowBytes;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  // ldmatrix transposes only 16-bit elements, so these are read one by one.
  static constexpr bool kByWords = kDepthOuter && kElement == 4;

  CORTADO_DEVICE static uint32_t offset(int row, int byte) {
    const int turn = kByWords ? row % 4 * 2 : row * kRowChunks / 8 % kRowChunks;
    return byte / kRowBytes * kPanelBytes + row * kRowBytes +
           (byte % kRowBytes ^ turn * kChunkBytes);
  }
  // The address `rows` and `bytes` further on, if those leave the permutation alone and carry into
  // no other bit. With constants it takes one instruction at most.
  CORTADO_DEVICE static uint32_t moved(uint32_t address, int rows, int bytes) {
    return (address ^ bytes % kRowBytes) + bytes / kRowBytes * kPanelBytes + rows * kRowBytes;
  }
};

// A fragment covers 16 lines and a *slice* of 32 bytes of depth, in four quarters. mma wants them
// in one order for its first operand, and in another for two neighbouring second operands.
template <class T, int kLines, int kStepBytes, bool kDepthOuter, bool kFirstOperand>
class FragmentReader {
 public:
  using Layout = Tile<T, kLines, kStepBytes, kDepthOuter>;

  CORTADO_DEVICE explicit FragmentReader(int first_line) {
    const int lane = lane_index();
    const int line = first_line + 8 * line_half(lane / 8);
    const int half = depth_half(lane / 8);
    own_ = Layout::kByWords ? Layout::offset(lane % 4, (first_line + lane / 4) * 4)
           : kDepthOuter    ? Layout::offset(8 * half + lane % 8, line * 2)
                            : Layout::offset(line + lane % 8, half * kChunkBytes);
  }

  // The warp's fragment `index`.
  CORTADO_DEVICE void read(uint32_t (&to)[4], uint32_t tile, int index, int slice) const {
    const uint32_t own = tile + own_;
    if constexpr (Layout::kByWords) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        to[i] = shared_at<uint32_t>(
            Layout::moved(own, 8 * slice + 4 * depth_half(i), 64 * index + 32 * line_half(i)));
      }
    } else if constexpr (kDepthOuter) {
      warp::load_matrices<true>(to, Layout::moved(own, 16 * slice, 32 * index));
    } else {
      warp::load_matrices<false>(to, Layout::moved(own, 16 * index, 32 * slice));
    }
  }

 private:
  CORTADO_DEVICE static int line_half(int quarter) {
    return kFirstOperand ? quarter % 2 : quarter / 2;
  }
  CORTADO_DEVICE static int depth_half(int quarter) {
    return kFirstOperand ? quarter / 2 : quarter % 2;
  }

  uint32_t own_;
};

// Where a chunk comes from: `count` elements from `offset` on, and then zeros.
struct Chunk {
  uint32_t offset;
  uint32_t count;
};

template <class T, int kAccess>
CORTADO_DEVICE void copy_chunk(uint32_t to, const T* data, uint32_t stride, Chunk chunk) {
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
    shared_at<uint4>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

// A thread fills the same chunk of every few rows, in each panel.
//
// Finding where a row lies takes several divisions. So each lane finds one of its warp's rows, and
// the lanes that copy that row take the answer from it.
template <class T, class Layout, int kThreads>
struct Filler {
  static constexpr int kWarpRows = kWarpSize / Layout::kRowChunks;  // in one copy
  static constexpr int kRowStep = kThreads / Layout::kRowChunks;
  static constexpr int kCopies = Layout::kRows / kRowStep;
  static constexpr int kFinds = ceil_div(kCopies, Layout::kRowChunks);
  static_assert(kCopies * kRowStep == Layout::kRows && kRowStep % 8 == 0);

  CORTADO_DEVICE static int chunk(int panel = 0) {
    return panel * Layout::kRowChunks + threadIdx.x % Layout::kRowChunks;
  }
  CORTADO_DEVICE static int row(int copy) {
    return threadIdx.x / Layout::kRowChunks + copy * kRowStep;
  }
  CORTADO_DEVICE static uint32_t address(uint32_t tile, int copy, int panel) {
    return tile + Layout::offset(row(0), chunk() * kChunkBytes) + panel * Layout::kPanelBytes +
           copy * kRowStep * Layout::kRowBytes;
  }

  CORTADO_DEVICE static int row_to_find(int find = 0) {
    const int copy = (find * Layout::kRowChunks + lane_index() / kWarpRows) % kCopies;
    return threadIdx.x / kWarpSize * kWarpRows + lane_index() % kWarpRows + copy * kRowStep;
  }
  // What was found for row(copy), given each lane's find number copy / kRowChunks.
  CORTADO_DEVICE static uint32_t found(uint32_t own, int copy) {
    return from_lane(own,
                     copy % Layout::kRowChunks * kWarpRows + lane_index() / Layout::kRowChunks);
  }

  // locate(copy, panel) gives a Chunk, whose elements are `stride` apart.
  template <bool kRagged, class Locate>
  CORTADO_DEVICE static void fill(uint32_t tile, const void* data, uint32_t stride, int access,
                                  Locate locate) {
    const auto copy_all = [&]<int kAccess>() {
#pragma unroll
      for (int i = 0; i < kCopies * Layout::kPanels; ++i) {
        const int copy = i / Layout::kPanels, panel = i % Layout::kPanels;
        copy_chunk<T, kAccess>(address(tile, copy, panel), static_cast<const T*>(data), stride,
                               locate(copy, panel));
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

// How many elements of the chunk that starts at `first` lie before `end`.
template <class T>
CORTADO_DEVICE uint32_t chunk_count(uint32_t first, uint32_t end) {
  return first < end ? min(end - first, uint32_t{kChunk<T>}) : 0;
}

}  // namespace cortado::conv::sm80
