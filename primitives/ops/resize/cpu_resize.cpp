// Resize on the CPU: all the channels of one target pixel at a time.
#include <algorithm>
#include <vector>

#include "ops/common/lines.hpp"
#include "ops/resize/weights.hpp"
#include "runtime/parallel.hpp"

namespace cortado::resize {

Offer cpu_resize(const Task& task, double bytes, const Device& device) {
  return offer(kLaunchSeconds + 2 * bytes / device.bytes_per_second, [task](const Arguments& args) {
    const Lines source(args, task.source, 1), target(args, task.target, 1);
    const Dims &from = task.source.sizes, &to = task.target.sizes;
    parallel_for(target.count, ceil_div(4096, target.length), [&](int64_t first, int64_t end) {
      std::vector<float> sums(target.length), scratch(target.length);
      for (int64_t pixel = first; pixel < end; ++pixel) {
        const int64_t image = pixel / (to[2] * to[3]);
        std::ranges::fill(sums, 0);
        for_each_source(task.rows, task.columns, pixel / to[3] % to[2], pixel % to[3],
                        [&](int64_t row, int64_t column, float weight) {
                          const float* x = source.read((image * from[2] + row) * from[3] + column,
                                                       1, scratch.data());
                          for (size_t c = 0; c < sums.size(); ++c) sums[c] += weight * x[c];
                        });
        target.write(pixel, 1, sums.data());
      }
    });
  });
}

}  // namespace cortado::resize
