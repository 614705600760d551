// What the depthwise kernels for any shape share. A thread keeps one vector of channels for good.
// Threads along x cover a block of channels, and those along y are lanes that take different
// pixels.
#pragma once

#include "ops/conv/direct/plane.cuh"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv::direct {

constexpr int kDepthwiseThreads = 128;
constexpr int kDepthwiseTaps = 9;  // whose weights, or sums, a thread keeps in registers

struct ChannelBlocks {
#ifndef __CUDACC_RTC__
  // Takes the block of at most `most_vectors` that leaves the fewest threads idle.
  ChannelBlocks(int64_t all_channels, int width, int most_vectors) : channels(all_channels) {
    const int64_t all = all_channels / width;
    for (int64_t count = 1; count <= std::min<int64_t>(all, most_vectors); ++count) {
      const double working = 1.0 * all / ceil_div(all, count) * (kDepthwiseThreads / count);
      // A block's part of a pixel should be whole cache lines, or at least whole sectors.
      const double locality = count == all     ? 1
                              : count % 4 != 0 ? 0.5
                              : count < 16     ? 0.7 + count / 64.0
                                               : 1;
      if (working * locality >= efficiency * kDepthwiseThreads) {
        efficiency = working * locality / kDepthwiseThreads;
        vectors = count;
      }
    }
    blocks = Divisor(ceil_div(all, vectors));
  }
#endif

  unsigned lanes() const { return kDepthwiseThreads / vectors; }

  uint32_t channels;
  uint32_t vectors = 1;
  Divisor blocks;
  double efficiency = 0;
};

// A thread's place in a launch whose blocks go through the channels first.
template <int kWidth>
struct ChannelThread {
  CORTADO_DEVICE explicit ChannelThread(const ChannelBlocks& layout) : rest(blockIdx.x) {
    pitch = layout.vectors * kWidth;
    first = layout.blocks.split(rest) * pitch;
    count = min(pitch, layout.channels - first);
  }

  CORTADO_DEVICE static uint32_t index() { return threadIdx.y * blockDim.x + threadIdx.x; }
  CORTADO_DEVICE static uint32_t threads() { return blockDim.y * blockDim.x; }
  CORTADO_DEVICE uint32_t channel() const { return first + threadIdx.x * kWidth; }
  CORTADO_DEVICE bool active() const { return threadIdx.x * kWidth < count; }

  // Copies the block's weights to `to`, [tap][pitch]. The block must meet before it reads them.
  template <class T, class TapOffset>
  CORTADO_DEVICE void stage_filter(float* to, const void* filter, uint32_t channel_stride,
                                   uint32_t taps, TapOffset tap_offset) const {
    constexpr int kBatch = 9;  // loads in flight together; those past the end repeat the last
    for (uint32_t start = index(); start < count * taps; start += kBatch * threads()) {
      const auto element = [&](int i) { return min(start + i * threads(), count * taps - 1); };
      T values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t offset =
            (first + element(i) / taps) * channel_stride + tap_offset(element(i) % taps);
        values[i] = static_cast<const T*>(filter)[offset];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (start + i * threads() < count * taps)
          to[element(i) % taps * pitch + element(i) / taps] = values[i];
      }
    }
  }

  // Adds the lanes' sums in order, and blends them into the filter that starts at `start`.
  template <class TapOffset>
  CORTADO_DEVICE void store_filter_sums(const float (&sums)[kDepthwiseTaps][kWidth],
                                        const ConvOperands& operands, uint32_t start,
                                        uint32_t channel_stride, uint32_t taps,
                                        TapOffset tap_offset) const {
    __shared__ float all[kDepthwiseTaps][kDepthwiseThreads * kWidth + 1];
#pragma unroll
    for (int i = 0; i < kDepthwiseTaps * kWidth; ++i) {
      all[i / kWidth][index() * kWidth + i % kWidth] = sums[i / kWidth][i % kWidth];
    }
    __syncthreads();
    for (uint32_t i = index(); i < count * taps; i += threads()) {
      float sum = 0;
      for (uint32_t lane = 0; lane < blockDim.y; ++lane)
        sum += all[i % taps][lane * pitch + i / taps];
      store_filter(operands, start + (first + i / taps) * channel_stride + tap_offset(i % taps),
                   sum);
    }
  }

  uint32_t rest;   // of the block's index
  uint32_t pitch;  // channels in a whole block
  uint32_t first;
  uint32_t count;
};

#ifndef __CUDACC_RTC__
inline bool images_move_in_vectors(const ConvTask& task, int width) {
  const int64_t channels = task.shape.c;
  return moves_in_vectors(task.x, channels, width) && moves_in_vectors(task.y, channels, width) &&
         moves_in_vectors(task.addend, channels, width);
}
#endif

}  // namespace cortado::conv::direct
