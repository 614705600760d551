// Depthwise 3x3 at stride 1 or 2, channels last, on CUDA cores.
//
// A thread holds the weights of 8 bytes of channels in registers. It loads the whole window under a
// small tile of pixels before it uses any, which keeps enough loads in flight to fill the memory
// bus. Which tap joins which two pixels is known at compile time.
#include "ops/conv/cost.hpp"
#include "ops/conv/direct/depthwise.cuh"
#include "ops/conv/direct/direct.hpp"
#include "ops/conv/split.hpp"

namespace cortado::conv::direct {
namespace {

constexpr int kSide = 3;
constexpr int kVectorBytes = 8;
constexpr int kMostVectors = 64;
constexpr int kSlidingResident = 3;

// One axis of a tile. A data gradient of stride 1 is a forward pass with the filter reversed, so
// only that of stride 2 is `kBackward`.
template <int kPixels, int kStride, bool kBackward = false>
struct TileAxis {
  static constexpr int kTargets = kPixels;
  static constexpr int kSources =
      kBackward ? kPixels / kStride + 1 : (kPixels - 1) * kStride + kSide;
  static constexpr int kSourceStep = kBackward ? kPixels / kStride : kPixels * kStride;

  // The tap between two pixels of the tile; they do not meet unless it is 0, 1 or 2.
  CORTADO_DEVICE static constexpr int tap(int target, int source) {
    return kBackward ? target - kStride * (source - 1) : source - kStride * target;
  }
};

template <class Height, class Width>
struct TileShape {
  using H = Height;
  using W = Width;
};
using Unstrided = TileShape<TileAxis<4, 1>, TileAxis<2, 1>>;
using Strided = TileShape<TileAxis<2, 2>, TileAxis<2, 2>>;
using StridedBackward = TileShape<TileAxis<4, 2, true>, TileAxis<4, 2, true>>;

struct SlidingAxis {
  Divisor tiles;
  int first_source;  // of the first tile
  int first_target;
  int source_size;
  int target_size;
  uint32_t filter_offset;
  uint32_t filter_stride;
};

struct SlidingParams {
  ChannelBlocks layout;
  SlidingAxis h;
  SlidingAxis w;
  PlaneStrides source;
  PlaneStrides target;
  PlaneStrides addend;
  uint32_t tiles;
  uint32_t workers;
  uint32_t split_stride;
  uint32_t filter_channel_stride;

  CORTADO_DEVICE uint32_t tap_offset(uint32_t tap) const {
    return h.filter_offset + tap / kSide * h.filter_stride + w.filter_offset +
           tap % kSide * w.filter_stride;
  }
};

template <class T, class Shape>
struct Tile {
  using H = typename Shape::H;
  using W = typename Shape::W;
  static constexpr int kWidth = kVectorBytes / sizeof(T);
  using Pixel = Vector<T, kWidth>;

  CORTADO_DEVICE Tile(const SlidingParams& p, const void* source, uint32_t index,
                      uint32_t channel) {
    const int across = p.w.tiles.split(index);
    const int down = p.h.tiles.split(index);
    image = index;
    top = p.h.first_target + down * H::kTargets;
    left = p.w.first_target + across * W::kTargets;
    load(window, source, p.source, channel, p.h.first_source + down * H::kSourceStep,
         p.w.first_source + across * W::kSourceStep, p.h.source_size, p.w.source_size);
  }

  template <int kHeight, int kLength>
  CORTADO_DEVICE void load(Pixel (&to)[kHeight][kLength], const void* data,
                           const PlaneStrides& strides, uint32_t channel, int y, int x, int height,
                           int width) const {
    const uint32_t corner = strides.at(image, y, x) + channel;
#pragma unroll
    for (int i = 0; i < kHeight; ++i) {
#pragma unroll
      for (int j = 0; j < kLength; ++j) {
        to[i][j] = within(y + i, height) & within(x + j, width)
                       ? Pixel::load(data, corner + strides.at(0, i, j))
                       : Pixel{};
      }
    }
  }

  // Calls term(row, column, tap, element, value) for each product of one row of the window.
  template <class Term>
  CORTADO_DEVICE void for_each_term(int y, Term term) const {
#pragma unroll
    for (int x = 0; x < W::kSources; ++x) {
#pragma unroll
      for (int target = 0; target < H::kTargets * W::kTargets; ++target) {
        const int r = H::tap(target / W::kTargets, y);
        const int s = W::tap(target % W::kTargets, x);
        if (r < 0 || r >= kSide || s < 0 || s >= kSide) continue;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          term(target / W::kTargets, target % W::kTargets, r * kSide + s, e, window[y][x][e]);
        }
      }
    }
  }

  uint32_t image;
  int top;
  int left;
  Pixel window[H::kSources][W::kSources];
};

template <class T, class Shape>
__global__ void __launch_bounds__(kDepthwiseThreads, kSlidingResident)
    depthwise_3x3_image(const __grid_constant__ SlidingParams p,
                        const __grid_constant__ ConvOperands operands) {
  using H = typename Shape::H;
  using W = typename Shape::W;
  constexpr int kWidth = Tile<T, Shape>::kWidth;
  __shared__ float staged[kDepthwiseTaps * kMostVectors * kWidth];
  const ChannelThread<kWidth> thread(p.layout);
  wait_for_previous_kernel();
  thread.template stage_filter<T>(staged, operands.filter, p.filter_channel_stride, kDepthwiseTaps,
                                  [&](uint32_t tap) { return p.tap_offset(tap); });
  __syncthreads();
  if (!thread.active()) return;
  float weights[kDepthwiseTaps][kWidth];
#pragma unroll
  for (int i = 0; i < kDepthwiseTaps * kWidth; ++i) {
    weights[i / kWidth][i % kWidth] =
        staged[i / kWidth * thread.pitch + threadIdx.x * kWidth + i % kWidth];
  }

  const uint32_t channel = thread.channel();
  const TargetWriter<T, kWidth> writer(operands, channel);
  for (uint32_t index = thread.rest * blockDim.y + threadIdx.y; index < p.tiles;
       index += p.workers * blockDim.y) {
    const Tile<T, Shape> tile(p, operands.source, index, channel);
    float sums[H::kTargets][W::kTargets][kWidth] = {};
#pragma unroll
    for (int y = 0; y < H::kSources; ++y) {
      tile.for_each_term(y, [&](int i, int j, int tap, int e, float value) {
        sums[i][j][e] += value * weights[tap][e];
      });
    }
#pragma unroll
    for (int i = 0; i < H::kTargets; ++i) {
#pragma unroll
      for (int j = 0; j < W::kTargets; ++j) {
        const int y = tile.top + i;
        const int x = tile.left + j;
        if (!within(y, p.h.target_size) || !within(x, p.w.target_size)) continue;
        writer.store(p.target.at(tile.image, y, x) + channel,
                     p.addend.at(tile.image, y, x) + channel, sums[i][j]);
      }
    }
  }
}

template <class T, class Shape>
__global__ void __launch_bounds__(kDepthwiseThreads, kSlidingResident)
    depthwise_3x3_filter(const __grid_constant__ SlidingParams p,
                         const __grid_constant__ ConvOperands operands) {
  constexpr int kWidth = Tile<T, Shape>::kWidth;
  const ChannelThread<kWidth> thread(p.layout);
  wait_for_previous_kernel();
  float sums[kDepthwiseTaps][kWidth] = {};
  const uint32_t end = thread.active() ? p.tiles : 0;
  for (uint32_t index = thread.rest * blockDim.y + threadIdx.y; index < end;
       index += p.workers * blockDim.y) {
    const Tile<T, Shape> tile(p, operands.source, index, thread.channel());
    Vector<T, kWidth> dy[Shape::H::kTargets][Shape::W::kTargets];
    tile.load(dy, operands.target, p.target, thread.channel(), tile.top, tile.left, p.h.target_size,
              p.w.target_size);
#pragma unroll
    for (int y = 0; y < Shape::H::kSources; ++y) {
      tile.for_each_term(y, [&](int i, int j, int tap, int e, float value) {
        sums[tap][e] += value * dy[i][j][e];
      });
    }
  }
  thread.store_filter_sums(sums, operands, thread.rest * p.split_stride, p.filter_channel_stride,
                           kDepthwiseTaps, [&](uint32_t tap) { return p.tap_offset(tap); });
}

template <class Pixels>
SlidingAxis sliding_axis(const ImplicitGemm& gemm, int axis) {
  const ConvShape& shape = gemm.shape;
  const int pad = shape.pad[axis];
  SlidingAxis a = {.first_source = -pad,
                   .first_target = 0,
                   .source_size = static_cast<int>(gemm.source_size[axis]),
                   .target_size = static_cast<int>(shape.output[axis])};
  bool reversed = shape.flip;
  if (gemm.pass == ConvPass::dgrad) {
    a.target_size = shape.input[axis];
    if (shape.stride[axis] == 1) {
      a.first_source = pad - (kSide - 1);
      reversed = !reversed;
    } else {  // tiles start on the even pixels of the padded input
      a.first_source = pad / 2 - 1;
      a.first_target = -(pad % 2);
    }
  }
  a.tiles = Divisor(ceil_div(a.target_size - a.first_target, Pixels::kTargets));
  a.filter_offset = reversed ? (kSide - 1) * gemm.filter.spatial[axis] : 0;
  a.filter_stride = reversed ? -gemm.filter.spatial[axis] : gemm.filter.spatial[axis];
  return a;
}

template <class Shape>
Offer offer_tiles(const ConvTask& task, const Device& device) {
  using H = typename Shape::H;
  using W = typename Shape::W;
  const bool is_wgrad = task.pass == ConvPass::wgrad;
  const int width = kVectorBytes / size_of(task.x.type);
  const ImplicitGemm gemm(task);
  const ChannelBlocks layout(gemm.shape.c, width, kMostVectors);
  const int64_t tiles =
      gemm.shape.n * sliding_axis<H>(gemm, 1).tiles.value * sliding_axis<W>(gemm, 2).tiles.value;
  const int64_t batches = ceil_div(tiles, layout.lanes());
  int64_t workers =
      count_workers(batches, layout.blocks.value, kSlidingResident * device.processors);
  if (is_wgrad) workers = std::min(workers, most_splits(task));

  const SplitTask split(task, is_wgrad ? workers : 1);
  const SlidingParams p = {
      .layout = layout,
      .h = sliding_axis<H>(split.gemm(), 1),
      .w = sliding_axis<W>(split.gemm(), 2),
      .source = PlaneStrides(gemm.source),
      .target = PlaneStrides(gemm.target),
      .addend = PlaneStrides(gemm.addend),
      .tiles = static_cast<uint32_t>(tiles),
      .workers = static_cast<uint32_t>(workers),
      .split_stride = static_cast<uint32_t>(split.stride()),
      .filter_channel_stride = static_cast<uint32_t>(split.gemm().filter_group_stride)};
  const auto kernel = dispatch_floating(task.x.type, [&]<class T>(T) {
    if constexpr (!std::is_same_v<Shape, StridedBackward>) {
      if (is_wgrad) return &depthwise_3x3_filter<T, Shape>;
    }
    return &depthwise_3x3_image<T, Shape>;
  });

  const double rounds = ceil_div(batches, workers);
  const double round_seconds =
      (200 + 120.0 * width) * kDepthwiseThreads * device.processors / (0.35 * device.fp32_flops);
  const double seconds =
      launch_seconds({.blocks = 1.0 * layout.blocks.value * workers,
                      .resident = kSlidingResident,
                      .busy_seconds = rounds * round_seconds,
                      .latency_seconds = 2e-6 + rounds * (0.7e-6 + round_seconds),
                      .bytes = split.bytes()},
                     device);
  const Launch how = {.grid = layout.blocks.value * p.workers,
                      .block = {layout.vectors, layout.lanes()},
                      .early = true};
  return {.candidates = {split.candidate("depthwise3x3", seconds, device,
                                         [=](const ConvOperands& operands, const Stream& stream) {
                                           launch(kernel, how, stream, p, operands);
                                         })}};
}

}  // namespace

Offer offer_depthwise_3x3(const ConvTask& task, const Device& device) {
  const ConvShape& shape = task.shape;
  const auto suits = [&](int axis) {
    return shape.filter[axis] == kSide && shape.dilation[axis] == 1 &&
           shape.stride[axis] == shape.stride[1] && shape.stride[axis] <= 2;
  };
  if (!is_planar(shape) || !suits(1) || !suits(2)) return decline("not 3x3 at stride 1 or 2");
  if (!images_move_in_vectors(task, kVectorBytes / size_of(task.x.type))) {
    return decline("the channels do not come in aligned runs of 8 bytes");
  }
  if (shape.stride[1] == 1) return offer_tiles<Unstrided>(task, device);
  return task.pass == ConvPass::dgrad ? offer_tiles<StridedBackward>(task, device)
                                      : offer_tiles<Strided>(task, device);
}

}  // namespace cortado::conv::direct
