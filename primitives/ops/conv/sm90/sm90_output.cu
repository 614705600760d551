#include "ops/conv/sm90/output.cuh"
#include "plan/fitted.hpp"

namespace cortado::sm90 {
namespace {

constexpr int kSumChannels = 4;  // a block's, one warp each
constexpr int kSumRowsInFlight = 5;

struct SumTargets {
  float* mean;  // written by fprop, read by dgrad
  float* variance;
  float* dscale;
  float* dshift;
  float epsilon;
  double pixels;
};

// Adds up the blocks' partial sums in a fixed order. It is pure latency, so all loads go out first.
__global__ void __launch_bounds__(kSumChannels* kWarpSize, 1)
    merge_partial_sums(const double2* partial, int rows, int channels, SumTargets to) {
  wait_for_previous_kernel();
  const int channel = blockIdx.x * kSumChannels + threadIdx.x / kWarpSize;
  const bool backward = to.dshift != nullptr;
  const float mean = to.dscale != nullptr ? to.mean[channel] : 0;
  const float variance = to.dscale != nullptr ? to.variance[channel] : 0;
  double2 sum{};
  for (int first = lane_index(); first < rows; first += kSumRowsInFlight * kWarpSize) {
    double2 loaded[kSumRowsInFlight];
#pragma unroll
    for (int i = 0; i < kSumRowsInFlight; ++i) {
      const int row = first + i * kWarpSize;
      loaded[i] = row < rows ? __ldcg(partial + row * channels + channel) : double2{};
    }
    for (const double2& part : loaded) sum = {sum.x + part.x, sum.y + part.y};
  }
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    sum.x += __shfl_xor_sync(kAllLanes, sum.x, distance);
    sum.y += __shfl_xor_sync(kAllLanes, sum.y, distance);
  }
  if (lane_index() != 0) return;
  if (backward) {
    to.dshift[channel] = static_cast<float>(sum.x);
    if (to.dscale == nullptr) return;
    to.dscale[channel] = static_cast<float>(sum.y - mean * sum.x) / sqrtf(variance + to.epsilon);
  } else {
    // The sums were centred while they were FP32. In double precision, the difference is safe.
    const double average = sum.x / to.pixels;
    const double spread = sum.y / to.pixels - average * average;
    to.mean[channel] = static_cast<float>(average);
    to.variance[channel] = static_cast<float>(spread < 0 ? 0 : spread);
  }
}

bool adds(const Task& task) { return task.addend || task.beta != 0; }

}  // namespace

PixelRows pixel_rows(const Tensor& image, const Arguments& arguments) {
  if (!image) return {};
  return {arguments.data<char>(image),
          static_cast<uint32_t>(pixel_pitch(image) * size_of(image.type))};
}

Extras extras_of(const Task& task) {
  if (task.pass == ConvPass::fprop && task.mean) return Extras::moments;
  const bool masked_or_summed = task.pass == ConvPass::dgrad && (task.mask || task.dshift);
  if (task.x.type == DataType::f32) return Extras::none;
  return adds(task) || masked_or_summed ? Extras::operands : Extras::none;
}

uint32_t epilogue_warp_bytes(const Task& task, Slabs slabs) {
  if (task.x.type == DataType::f32) return slabs.bytes();
  // The result is staged in the slab that held its addend.
  return slabs.bytes() * ((adds(task) ? slabs.depth() : 1) + (task.norm_x ? slabs.depth() : 0));
}

size_t partial_sums_bytes(const Task& task, int64_t rows) {
  return task.takes_sums() ? rows * task.result().sizes[1] * sizeof(double2) : 0;
}

double epilogue_cycles(const Task& task, Slabs slabs) {
  const double per_slab = fitted("output.slab_cycles", 590) +
                          (adds(task) ? fitted("output.addend_cycles", 900) : 0) +
                          (task.norm_x ? fitted("output.norm_cycles", 900) : 0);
  return (fitted("output.start_cycles", 1460) + slabs.count() * per_slab * slabs.width() / 64) *
         (task.x.type == DataType::f32 ? fitted("output.f32", 2.5) : 1);
}

double sums_seconds(const Task& task) {
  return task.takes_sums() ? fitted("output.sums_seconds", 3.8e-6) : 0;
}

OutputParams output_params(const Task& task, Slabs slabs, const Arguments& arguments) {
  return {.result = pixel_rows(task.result(), arguments),
          .addend = pixel_rows(task.beta != 0 ? task.result() : task.addend, arguments),
          .norm_x = pixel_rows(task.norm_x, arguments),
          .mask = pixel_rows(task.mask, arguments),
          .bias = arguments.data<float>(task.bias),
          .addend_scales = arguments.data<float>(task.addend_scale),
          .alpha = task.alpha,
          .addend_scale = task.beta != 0 ? task.beta : 1,
          .activation = task.activation,
          .partial_sums = task.takes_sums() ? static_cast<double2*>(arguments.workspace) : nullptr,
          .channels = static_cast<int>(task.result().sizes[1]),
          .warp_bytes = epilogue_warp_bytes(task, slabs)};
}

void finish_sums(const Task& task, int rows, const Arguments& arguments) {
  if (!task.takes_sums()) return;
  const int channels = static_cast<int>(task.result().sizes[1]);
  const SumTargets targets{arguments.data<float>(task.mean),
                           arguments.data<float>(task.variance),
                           arguments.data<float>(task.dscale),
                           arguments.data<float>(task.dshift),
                           task.epsilon,
                           static_cast<double>(task.result().count() / channels)};
  launch(merge_partial_sums,
         {.grid = channels / kSumChannels, .block = kSumChannels * kWarpSize, .early = true},
         arguments.stream, static_cast<const double2*>(arguments.workspace), rows, channels,
         targets);
}

}  // namespace cortado::sm90
