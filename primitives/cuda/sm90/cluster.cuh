// A cluster is a few blocks that run at once and can read each other's shared memory. Here each
// takes part of a long sum, and then they add up their tiles with no workspace and no second
// launch.
#pragma once

#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace cortado::sm90 {

constexpr int kClusterSizes[] = {1, 2, 4, 8};

// Rows are padded so that storing accumulators meets no bank conflict.
constexpr int cluster_row_bytes(int columns) { return (columns + 8) * sizeof(float); }

// The sum of a tile of FP32 values that each block of the cluster has, in the order of their ranks.
// The blocks share out its rows, and a thread keeps to four columns. The block's first `threads`
// threads make every call; any others must exit.
//
// A scheduler has only one or two of these warps, so no branch depends on a row.
template <int kColumns>
class ClusterSum {
  static constexpr int kRowThreads = kColumns / 4;
  static constexpr int kRowBytes = cluster_row_bytes(kColumns);

 public:
  // `tile` is the same address in every block, and `blocks` is one of kClusterSizes.
  CORTADO_DEVICE ClusterSum(uint32_t tile, int threads, int blocks)
      : tile_(tile), threads_(threads), blocks_(blocks) {}

  // Stores a warpgroup's accumulators, whose corner is at this place in the tile.
  template <int kWidth>
  CORTADO_DEVICE void put(const Accumulators<kWidth>& sums, int row, int column) const {
    const uint32_t first = address(row + threadIdx.x / kWarpSize % 4 * 16 + lane_index() / 4,
                                   column + lane_index() % 4 * 2);
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      shared_at<float2>(first + i % 2 * 8 * kRowBytes + i / 2 * 8 * sizeof(float)) = {
          sums.values[2 * i], sums.values[2 * i + 1]};
    }
  }

  CORTADO_DEVICE static int column() { return threadIdx.x % kRowThreads * 4; }

  // Waits for all blocks' tiles. Then, for this thread's rows, it calls
  // finish(start(row, inside), sums), where `inside` says that the row is below `rows`. The loads
  // in start() overlap with those of the sums.
  template <class Start, class Finish>
  CORTADO_DEVICE void for_each_row(int rows, Start start, Finish finish) const {
    if (blocks_ == 1) {
      sync_first_threads(threads_);
      return add_rows<1>(rows, start, finish);
    }
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
    if (blocks_ == 2) {
      add_rows<2>(rows, start, finish);
    } else if (blocks_ == 4) {
      add_rows<4>(rows, start, finish);
    } else {
      add_rows<8>(rows, start, finish);
    }
    // A block's shared memory must last until the others have read it.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

 private:
  static constexpr int kLoadsInFlight = 8;

  CORTADO_DEVICE uint32_t address(int row, int column) const {
    return tile_ + row * kRowBytes + column * sizeof(float);
  }

  CORTADO_DEVICE static float4 load_if(bool wanted, uint32_t rank, uint32_t at) {
    float4 v{};
    asm volatile(
        "{.reg .pred p; .reg .u32 there; setp.ne.b32 p, %6, 0;\n"
        "mapa.shared::cluster.u32 there, %4, %5;\n"
        "@p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there];}"
        : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
        : "r"(at), "r"(rank), "r"(int{wanted}));
    return v;
  }

  template <int kBlocks, class Start, class Finish>
  CORTADO_DEVICE void add_rows(int rows, Start start, Finish finish) const {
    constexpr int kRows = kLoadsInFlight / kBlocks;
    const int rows_at_once = threads_ / kRowThreads;
    const int own = threadIdx.x / kRowThreads;
    const int pitch = kBlocks * rows_at_once;
#pragma unroll 1
    for (int first = own < rows_at_once ? blockIdx.x % kBlocks * rows_at_once + own : rows;
         first < rows; first += kRows * pitch) {
      float4 terms[kRows][kBlocks];
      decltype(start(0, true)) started[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const bool inside = first + i * pitch < rows;
        const int row = inside ? first + i * pitch : first;
#pragma unroll
        for (int rank = 0; rank < kBlocks; ++rank) {
          terms[i][rank] = kBlocks == 1 ? shared_at<float4>(address(row, column()))
                                        : load_if(inside, rank, address(row, column()));
        }
        started[i] = start(row, inside);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float4 sum = terms[i][0];
#pragma unroll
        for (int rank = 1; rank < kBlocks; ++rank) {
          const float4 term = terms[i][rank];
          sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
        }
        finish(started[i], sum);
      }
    }
  }

  uint32_t tile_;
  int threads_;
  int blocks_;
};

// For ClusterSum's callers: four 16-bit values in global memory.
CORTADO_DEVICE uint2 load_quad_if(bool wanted, const void* from) {
  uint2 pairs{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.v2.b32 {%0, %1}, [%3];}"
               : "+r"(pairs.x), "+r"(pairs.y)
               : "r"(int{wanted}), "l"(from));
  return pairs;
}
CORTADO_DEVICE void store_quad_if(bool wanted, void* to, uint2 pairs) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(
                   int{wanted}),
               "l"(to), "r"(pairs.x), "r"(pairs.y));
}

}  // namespace cortado::sm90
