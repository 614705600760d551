#include <algorithm>

#include "ops/conv/split.hpp"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv {
namespace {

constexpr int64_t kMostWorkspaceBytes = 32 << 20;
constexpr int kMergeThreads = 256;
constexpr int kBatch = 16;  // loads that a thread has in flight together

struct Merge {
  uint32_t count;
  int splits;
  Divisor channels;
  Divisor filter[kConvAxes];
  ConvStrides strides;
};

// Threads along x take elements of the filter, and threads along y take every so many splits.
__global__ void __launch_bounds__(kMergeThreads)
    merge_filter_splits(const Merge merge, const float* partial, const ConvOperands operands) {
  __shared__ float lane_sums[kMergeThreads];
  wait_for_previous_kernel();
  uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int first = threadIdx.y; index < merge.count && first < merge.splits;
       first += kBatch * blockDim.y) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = first + i * blockDim.y;
      values[i] = split < merge.splits ? partial[split * merge.count + index] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum += values[i];
  }
  lane_sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || index >= merge.count) return;
  for (unsigned lane = 1; lane < blockDim.y; ++lane) {
    sum += lane_sums[lane * blockDim.x + threadIdx.x];
  }
  int64_t offset = merge.channels.split(index) * merge.strides.channel;
#pragma unroll
  for (int axis = kConvAxes - 1; axis >= 0; --axis) {
    offset += merge.filter[axis].split(index) * merge.strides.spatial[axis];
  }
  store_filter(operands, offset + index * merge.strides.outer, sum);
}

ConvTask with_dense_filter(ConvTask task) {
  task.w = Tensor::channels_last(DataType::f32, task.w.sizes);
  return task;
}

}  // namespace

SplitTask::SplitTask(const ConvTask& task, int64_t splits)
    : task_(task), splits_(splits), gemm_(splits > 1 ? with_dense_filter(task) : task) {}

Candidate SplitTask::candidate(std::string config, double seconds, const Device& device,
                               std::function<KernelText()> text,
                               std::function<Launcher()> build) const {
  const auto operands_of = [task = task_, code = FormulaCode(task_)](const Arguments& arguments) {
    ConvOperands operands(task, arguments);
    operands.formulas = code.operands(arguments);
    return operands;
  };
  if (splits_ == 1) {
    return {.config = std::move(config),
            .seconds = seconds,
            .build = [=]() -> Kernel {
              return [=, launcher = build()](const Arguments& arguments) {
                launcher(operands_of(arguments), arguments);
              };
            },
            .text = std::move(text)};
  }
  const ConvShape& shape = task_.shape;
  const Merge merge = {
      .count = static_cast<uint32_t>(stride()),
      .splits = static_cast<int>(splits_),
      .channels = Divisor(shape.group_c()),
      .filter = {Divisor(shape.filter[0]), Divisor(shape.filter[1]), Divisor(shape.filter[2])},
      .strides = conv_strides(task_.w, shape)};
  unsigned lanes = 1;
  while (lanes < 32 && lanes * kBatch < splits_) lanes *= 2;
  const Launch how = {.grid = ceil_div(merge.count, kMergeThreads / lanes),
                      .block = {kMergeThreads / lanes, lanes},
                      .early = true};
  return {.config = config + "/" + std::to_string(splits_),
          .seconds = seconds + kLaunchSeconds + workspace_bytes() / device.bytes_per_second,
          .workspace_bytes = workspace_bytes(),
          .build = [=]() -> Kernel {
            return [=, launcher = build()](const Arguments& arguments) {
              const ConvOperands operands = operands_of(arguments);
              ConvOperands partial = operands;
              partial.filter = arguments.workspace;
              partial.filter_type = DataType::f32;
              partial.alpha = 1;
              partial.beta = 0;
              launcher(partial, arguments);
              launch(merge_filter_splits, how, arguments.stream, merge,
                     static_cast<const float*>(arguments.workspace), operands);
            };
          },
          .text = std::move(text)};
}

int64_t most_splits(const ConvTask& task) {
  if (task.pass != ConvPass::wgrad || task.shape.unshared) return 1;
  return std::max<int64_t>(kMostWorkspaceBytes / int64_t{sizeof(float)} / task.w.count(), 1);
}

std::vector<int64_t> split_counts(const ConvTask& task, int64_t blocks, int64_t steps,
                                  int64_t slots) {
  constexpr int64_t kFewestSteps = 2;
  const int64_t most = std::min(most_splits(task), steps / kFewestSteps);
  std::vector<int64_t> counts = {1};
  for (const int64_t filled : {slots / 2, slots, 2 * slots, 4 * slots}) {
    const int64_t count = std::min(filled / blocks, most);
    if (count > counts.back()) counts.push_back(count);
  }
  return counts;
}

}  // namespace cortado::conv
