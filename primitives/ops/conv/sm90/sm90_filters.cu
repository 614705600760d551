#include "cuda/kernel.cuh"
#include "ops/conv/sm90/filters.hpp"

namespace cortado::sm90 {
namespace {

constexpr int kSide = kWarpSize;  // of the square that a block takes
constexpr int kSideWarps = 8;

// From (group, K, tap, C) to (group, C, tap, K).
struct Transposition {
  const float* from = nullptr;
  float* to = nullptr;
  int filters = 0;  // of one group, as is the next
  int channels = 0;
  Divisor taps;
  Divisor across;
  Divisor down;
  uint32_t blocks = 0;

  Transposition() = default;
  Transposition(const Tensor& w, int64_t groups, const Arguments& arguments, float* copy)
      : from(arguments.data<float>(w)),
        to(copy),
        filters(w.sizes[0] / groups),
        channels(w.sizes[1]),
        taps(w.count() / (w.sizes[0] * w.sizes[1])),
        across(ceil_div(channels, kSide)),
        down(ceil_div(filters, kSide)),
        blocks(groups * taps.value * across.value * down.value) {}
};

__global__ void __launch_bounds__(kSide* kSideWarps)
    transpose_filters(const __grid_constant__ Transposition first,
                      const __grid_constant__ Transposition second) {
  __shared__ float square[kSide][kSide + 1];
  const Transposition& p = blockIdx.x < first.blocks ? first : second;
  uint32_t group = blockIdx.x < first.blocks ? blockIdx.x : blockIdx.x - first.blocks;
  const int c = p.across.split(group) * kSide;
  const int k = p.down.split(group) * kSide;
  const int tap = p.taps.split(group);
  const int taps = p.taps.value;
  const int start = group * p.filters * taps * p.channels;
  const int lane = threadIdx.x;
  wait_for_previous_kernel();
  float values[kSide / kSideWarps];
#pragma unroll
  for (int i = 0; i < kSide / kSideWarps; ++i) {
    const int row = min(k + i * kSideWarps + static_cast<int>(threadIdx.y), p.filters - 1);
    values[i] = p.from[start + (row * taps + tap) * p.channels + min(c + lane, p.channels - 1)];
  }
#pragma unroll
  for (int i = 0; i < kSide / kSideWarps; ++i)
    square[i * kSideWarps + threadIdx.y][lane] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSide / kSideWarps; ++i) {
    const int row = i * kSideWarps + threadIdx.y;
    if (c + row < p.channels && k + lane < p.filters)
      p.to[start + ((c + row) * taps + tap) * p.filters + k + lane] = square[lane][row];
  }
}

}  // namespace

bool transposes_filter(const Task& task) {
  return task.pass == ConvPass::dgrad && task.w.type == DataType::f32;
}

size_t transposed_bytes(const Task& task) {
  if (!transposes_filter(task)) return 0;
  return task.w.bytes() + (task.second.w ? task.second.w.bytes() : 0);
}

Filters prepare_filters(const Task& task, const Arguments& arguments, size_t offset) {
  if (!transposes_filter(task))
    return {arguments.data<char>(task.w), arguments.data<char>(task.second.w)};
  float* copy = static_cast<float*>(arguments.workspace) + offset / sizeof(float);
  const Transposition first(task.w, task.shape.groups, arguments, copy);
  const Transposition second =
      task.second.w ? Transposition(task.second.w, 1, arguments, copy + task.w.count())
                    : Transposition();
  launch(transpose_filters,
         {.grid = first.blocks + second.blocks, .block = {kSide, kSideWarps}, .early = true},
         arguments.stream, first, second);
  return {first.to, second.to};
}

}  // namespace cortado::sm90
