#include "cuda/kernel.cuh"
#include "ops/conv/channel_sums.hpp"
#include "plan/fitted.hpp"

namespace cortado::conv {
namespace {

constexpr int kSumChannels = 4;  // a block's, one warp each
constexpr int kSumRowsInFlight = 5;

struct SumTarget {
  float* data;
  int64_t stride;
  float alpha;
  float beta;

  CORTADO_DEVICE void store(int channel, double sum) const {
    if (data == nullptr) return;
    float& total = data[channel * stride];
    total = alpha * static_cast<float>(sum) + (beta == 0 ? 0 : beta * total);
  }
};

struct SumTargets {
  float* mean;  // written by fprop, read by dgrad
  float* variance;
  float* dscale;
  float* dshift;
  float epsilon;
  double pixels;
  SumTarget sums[2];  // of an epilogue's formulas
};

// Adds up the blocks' partial sums in a fixed order. It is pure latency, so all loads go out first.
__global__ void __launch_bounds__(kSumChannels* kWarpSize, 1)
    merge_partial_sums(const double2* partial, int rows, int channels, SumTargets to) {
  wait_for_previous_kernel();
  const int channel = blockIdx.x * kSumChannels + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (channel >= channels) return;
  const bool backward = to.dshift != nullptr;
  const float mean = to.dscale != nullptr ? to.mean[channel] : 0;
  const float variance = to.dscale != nullptr ? to.variance[channel] : 0;
  double2 sum{};
  for (int first = lane; first < rows; first += kSumRowsInFlight * kWarpSize) {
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
  if (lane != 0) return;
  if (to.sums[0].data != nullptr) {
    to.sums[0].store(channel, sum.x);
    to.sums[1].store(channel, sum.y);
  } else if (backward) {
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

}  // namespace

size_t partial_sums_bytes(const FusedTask& task, int64_t rows) {
  return task.takes_sums() ? rows * task.target().sizes[1] * sizeof(double2) : 0;
}

double sums_seconds(const FusedTask& task) {
  return task.takes_sums() ? fitted("output.sums_seconds", 3.8e-6) : 0;
}

void finish_sums(const FusedTask& task, int rows, const Arguments& arguments) {
  if (!task.takes_sums()) return;
  const int channels = static_cast<int>(task.target().sizes[1]);
  SumTargets targets{arguments.data<float>(task.mean),
                     arguments.data<float>(task.variance),
                     arguments.data<float>(task.dscale),
                     arguments.data<float>(task.dshift),
                     task.epsilon,
                     static_cast<double>(task.target().count() / channels)};
  for (SumTarget* to = targets.sums; const Reduce& sum : task.formulas.also.reductions)
    *to++ = {arguments.data<float>(sum.y), channels == 1 ? 0 : sum.y.strides[1], sum.alpha,
             sum.beta};
  launch(merge_partial_sums,
         {.grid = static_cast<unsigned>(ceil_div(channels, kSumChannels)),
          .block = kSumChannels * kWarpSize,
          .early = true},
         arguments.stream, static_cast<const double2*>(arguments.workspace), rows, channels,
         targets);
}

}  // namespace cortado::conv
