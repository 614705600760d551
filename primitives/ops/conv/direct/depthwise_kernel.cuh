// Depthwise convolution with any filter, stride, rank and layout, on CUDA cores. Neighbouring
// pixels' taps overlap, and the L1 cache serves the repeats.
#pragma once

#include "cuda/sm80/warp.cuh"
#include "ops/conv/direct/depthwise.cuh"
#include "ops/conv/lines.cuh"

namespace cortado::conv::direct {

constexpr int kPixels = 4;  // that a thread computes together, with one read of each weight
constexpr int kVectorWidth = 4;
constexpr int kDepthwiseResident = 4;
constexpr int64_t kMostSharedBytes = 48 << 10;

struct DepthwiseParams {
  LineMap map;  // of one group, with a Line for each tap
  ChannelBlocks layout;
  Divisor workers;
  uint32_t split_stride;
  uint32_t source_channel_stride;
  uint32_t target_channel_stride;
  uint32_t addend_channel_stride;
  uint32_t filter_channel_stride;
};

template <class T, int kWidth>
CORTADO_DEVICE Vector<T, kWidth> load_source(const DepthwiseParams& p, const ConvOperands& operands,
                                             const Line& pixel, const Line& tap) {
  if (!p.map.inside(pixel.place + tap.place)) return {};
  return Vector<T, kWidth>::load(operands.source, pixel.source + tap.source);
}

// Shared memory holds the taps' Lines, and then the block's weights.
template <class T, int kWidth>
__global__ void __launch_bounds__(kDepthwiseThreads, kDepthwiseResident)
    depthwise_image(const __grid_constant__ DepthwiseParams p,
                    const __grid_constant__ ConvOperands operands) {
  ChannelThread<kWidth> thread(p.layout);
  const PhaseLines& phase = p.map.phases[p.map.phase_count.split(thread.rest)];
  auto* taps = reinterpret_cast<Line*>(warp::dynamic_shared_memory());
  auto* weights = reinterpret_cast<float*>(taps + phase.chunks);
  for (uint32_t i = thread.index(); i < phase.chunks; i += thread.threads()) {
    taps[i] = p.map.tap(phase, i);
  }
  __syncthreads();
  wait_for_previous_kernel();
  thread.template stage_filter<T>(weights, operands.filter, p.filter_channel_stride, phase.chunks,
                                  [&](uint32_t tap) { return taps[tap].other; });
  __syncthreads();
  if (!thread.active()) return;

  const uint32_t channel = thread.channel();
  const TargetWriter<T, kWidth> writer(operands, channel);
  const uint32_t batch = kPixels * blockDim.y;
  for (uint32_t first = thread.rest * batch + threadIdx.y; first < phase.pixels;
       first += p.workers.value * batch) {
    Line pixels[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      pixels[i] = p.map.pixel(phase, min(first + i * blockDim.y, phase.pixels - 1));
      pixels[i].source += channel * p.source_channel_stride;
    }
    float sums[kPixels][kWidth] = {};
#pragma unroll 3
    for (uint32_t index = 0; index < phase.chunks; ++index) {
      const Line tap = taps[index];
      const auto weight =
          Vector<float, kWidth>::load(weights, index * thread.pitch + threadIdx.x * kWidth);
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const auto value = load_source<T, kWidth>(p, operands, pixels[i], tap);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) sums[i][j] += value[j] * weight[j];
      }
    }
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      if (first + i * blockDim.y >= phase.pixels) break;
      writer.store(pixels[i].other + channel * p.target_channel_stride,
                   pixels[i].extra + channel * p.addend_channel_stride, sums[i]);
    }
  }
}

// A block takes kDepthwiseTaps of the taps, and one split of the pixels.
template <class T, int kWidth>
__global__ void __launch_bounds__(kDepthwiseThreads, kDepthwiseResident)
    depthwise_filter(const __grid_constant__ DepthwiseParams p,
                     const __grid_constant__ ConvOperands operands) {
  ChannelThread<kWidth> thread(p.layout);
  const PhaseLines& phase = p.map.phases[0];
  const uint32_t worker = p.workers.split(thread.rest);
  const uint32_t first_tap = thread.rest * kDepthwiseTaps;
  Line taps[kDepthwiseTaps];  // past the last tap they wrap around, and their sums are dropped
#pragma unroll
  for (int i = 0; i < kDepthwiseTaps; ++i) taps[i] = p.map.tap(phase, first_tap + i);
  wait_for_previous_kernel();

  float sums[kDepthwiseTaps][kWidth] = {};
  const uint32_t end = thread.active() ? phase.pixels : 0;
  for (uint32_t index = worker * blockDim.y + threadIdx.y; index < end;
       index += p.workers.value * blockDim.y) {
    Line pixel = p.map.pixel(phase, index);
    pixel.source += thread.channel() * p.source_channel_stride;
    const auto dy = Vector<T, kWidth>::load(
        operands.target, pixel.other + thread.channel() * p.target_channel_stride);
    Vector<T, kWidth> values[kDepthwiseTaps];
#pragma unroll
    for (int i = 0; i < kDepthwiseTaps; ++i) {
      values[i] = load_source<T, kWidth>(p, operands, pixel, taps[i]);
    }
#pragma unroll
    for (int i = 0; i < kDepthwiseTaps * kWidth; ++i) {
      sums[i / kWidth][i % kWidth] += values[i / kWidth][i % kWidth] * dy[i % kWidth];
    }
  }
  thread.store_filter_sums(sums, operands, worker * p.split_stride, p.filter_channel_stride,
                           min(phase.chunks - first_tap, uint32_t{kDepthwiseTaps}),
                           [&](uint32_t tap) { return p.map.tap(phase, first_tap + tap).other; });
}

}  // namespace cortado::conv::direct
