// ImageEdit on the GPU. The blocks (n, 0..) share image n, so all threads of a block take one
// branch.
//
// A block keeps a histogram and a table in 5 KiB of shared memory. Where the edit needs them, each
// of an image's blocks counts the whole image for itself, which spares a launch and a workspace.
#include <algorithm>

#include "cuda/kernel.cuh"
#include "ops/image/edit_pixels.hpp"

namespace cortado::image_edit {
namespace {

constexpr int kEditThreads = 256;

__global__ void __launch_bounds__(kEditThreads) edit_images(Job job) {
  __shared__ uint32_t histogram[kTableSize];
  __shared__ uint8_t table[kTableSize];
  const Sample s = job.sample(blockIdx.x);
  const int thread = threadIdx.x;
  if (needs_histogram(s.edit)) {
    for (int bin = thread; bin < kTableSize; bin += kEditThreads) histogram[bin] = 0;
    __syncthreads();  // the bins are clear
    for (int at = thread; at < s.x.height * s.x.width; at += kEditThreads)
      count_pixel(s, at / s.x.width, at % s.x.width,
                  [&](int bin) { atomicAdd(&histogram[bin], 1U); });
    __syncthreads();  // they are full
  }
  if (uses_table(s.edit)) {
    for (int at = thread; at < s.channels * kValues; at += kEditThreads)
      table[at] = static_cast<uint8_t>(table_entry(s, histogram, at / kValues, at % kValues));
    __syncthreads();  // the table is whole
  }
  for (int at = blockIdx.y * kEditThreads + thread; at < s.y.height * s.y.width;
       at += gridDim.y * kEditThreads)
    edit_pixel(s, table, at / s.y.width, at % s.y.width);
}

}  // namespace

Offer general_edit(const ImageEdit& problem, const Device& device) {
  // Enough blocks to fill the card, and no more, since each may repeat the count.
  const Dims& sizes = problem.y.sizes;
  const int64_t parts = std::min(ceil_div(int64_t{8} * device.processors, sizes[0]),
                                 ceil_div(sizes[2] * sizes[3], int64_t{kEditThreads}));
  const Launch how{.grid = dim3(static_cast<unsigned>(sizes[0]), static_cast<unsigned>(parts)),
                   .block = dim3(kEditThreads)};
  return offer(streaming_seconds(problem, device, 0.1), [p = problem, how](const Arguments& args) {
    launch(edit_images, how, args.stream, Job(p, args));
  });
}

}  // namespace cortado::image_edit
