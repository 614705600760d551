// Depthwise convolution with any filter, stride, rank and layout, on CUDA cores. Neighbouring
// pixels' taps overlap, and the L1 cache serves the repeats.
#include "cuda/sm80/warp.cuh"
#include "ops/conv/cost.hpp"
#include "ops/conv/direct/depthwise.cuh"
#include "ops/conv/direct/direct.hpp"
#include "ops/conv/lines.cuh"
#include "ops/conv/split.hpp"

namespace cortado::conv::direct {
namespace {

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

auto depthwise_kernel_for(const ConvTask& task, int width) {
  return dispatch_floating(task.x.type, [&]<class T>(T) {
    if (task.pass == ConvPass::wgrad) {
      return width == 1 ? depthwise_filter<T, 1> : depthwise_filter<T, kVectorWidth>;
    }
    return width == 1 ? depthwise_image<T, 1> : depthwise_image<T, kVectorWidth>;
  });
}

}  // namespace

Offer offer_depthwise(const ConvTask& task, const Device& device) {
  const ImplicitGemm gemm(task);
  const bool is_wgrad = task.pass == ConvPass::wgrad;
  const int width = images_move_in_vectors(task, kVectorWidth) ? kVectorWidth : 1;
  const int64_t taps = gemm.shape.taps();
  const int64_t staged_taps = is_wgrad ? 1 : taps;
  const int64_t vectors_that_fit =
      (kMostSharedBytes / staged_taps - int64_t{sizeof(Line)}) / (width * int64_t{sizeof(float)});
  if (vectors_that_fit < 1) return decline("the depthwise filter does not fit shared memory");
  // With channels apart in memory, threads follow the pixels instead.
  const ChannelBlocks layout(
      gemm.shape.c, width, gemm.source.channel == 1 ? std::min<int64_t>(vectors_that_fit, 64) : 1);
  const size_t shared_bytes =
      is_wgrad ? 0 : taps * (sizeof(Line) + layout.vectors * width * sizeof(float));

  const int64_t kinds =
      layout.blocks.value * (is_wgrad ? ceil_div(taps, kDepthwiseTaps) : gemm.phase_count());
  if (kinds > (1 << 24)) return decline("the problem needs more blocks than a launch has");
  const int64_t batches =
      ceil_div(gemm.shape.n * gemm.phase(0).pixels(), layout.lanes() * (is_wgrad ? 1 : kPixels));
  // Phases differ in cost, and more blocks than fit at once even that out.
  const int64_t slots = kDepthwiseResident * device.processors * (gemm.phase_count() > 1 ? 4 : 1);
  const int64_t wanted = count_workers(batches, kinds, slots);
  std::vector<int64_t> counts = {is_wgrad ? std::min(wanted, most_splits(task)) : wanted};
  if (is_wgrad && counts[0] > 1) counts.push_back(1);

  Offer result;
  for (const int64_t workers : counts) {
    const SplitTask split(task, is_wgrad ? workers : 1);
    const std::vector<LineMap> maps = LineMap::cover(split.gemm(), 1);
    const DepthwiseParams p = {
        .layout = layout,
        .workers = Divisor(workers),
        .split_stride = static_cast<uint32_t>(split.stride()),
        .source_channel_stride = static_cast<uint32_t>(gemm.source.channel),
        .target_channel_stride = static_cast<uint32_t>(gemm.target.channel),
        .addend_channel_stride = static_cast<uint32_t>(gemm.addend.channel),
        .filter_channel_stride = static_cast<uint32_t>(split.gemm().filter_group_stride)};
    // Instructions are the limit: a few to address each vector, and two for each of its elements.
    const double rounds = ceil_div(batches, workers);
    const double loads = is_wgrad ? kDepthwiseTaps : 1.0 * kPixels * taps / gemm.phase_count();
    const double instructions = loads * (8 + 2 * width) + (is_wgrad ? 40 : 60 * kPixels);
    const double round_seconds =
        instructions * kDepthwiseThreads * device.processors / (0.35 * device.fp32_flops);
    const double seconds = launch_seconds(
        {.blocks = 1.0 * kinds * workers,
         .resident = kDepthwiseResident,
         .busy_seconds = rounds * round_seconds,
         .latency_seconds = 2e-6 + rounds * (0.5e-6 + loads * 0.02e-6 + round_seconds),
         .bytes = split.bytes() * 1.2},
        device);
    const unsigned phase_blocks = kinds / gemm.phase_count() * workers;
    result.candidates.push_back(
        split.candidate("depthwise", seconds + (maps.size() - 1) * kLaunchSeconds, device,
                        [=, kernel = depthwise_kernel_for(task, width)](
                            const ConvOperands& operands, const Stream& stream) {
                          DepthwiseParams part = p;
                          for (const LineMap& map : maps) {
                            part.map = map;
                            launch(kernel,
                                   {phase_blocks * map.phase_count.value,
                                    {layout.vectors, layout.lanes()},
                                    shared_bytes,
                                    true},
                                   stream, part, operands);
                          }
                        }));
  }
  return result;
}

}  // namespace cortado::conv::direct
