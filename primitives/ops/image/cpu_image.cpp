// ImageTransform on the CPU, a row of one channel at a time.
#include <algorithm>
#include <vector>

#include "ops/image/engines.hpp"
#include "runtime/numeric.hpp"
#include "runtime/parallel.hpp"

namespace cortado {
namespace {

void transform_rows(const ImageTransform& p, const Arguments& args, int64_t first, int64_t end) {
  const auto* x = args.data<const std::byte>(p.x);
  auto* y = args.data<std::byte>(p.y);
  const auto* placements = args.data<const int32_t>(p.placements);
  const auto* indices = args.data<const int32_t>(p.indices);
  const auto* mean = args.data<const float>(p.mean);
  const auto* scale = args.data<const float>(p.scale);
  const int64_t height = p.x.sizes[2], width = p.x.sizes[3];
  const int64_t rows = p.y.sizes[2], columns = p.y.sizes[3];
  const Dims& in = p.x.strides;
  const Dims& out = p.y.strides;
  std::vector<float> row(columns);

  for (int64_t at = first; at < end; ++at) {
    const int64_t n = at / rows, i = at % rows;
    const int64_t image = indices ? std::clamp<int64_t>(indices[n], 0, p.x.sizes[0] - 1) : n;
    const int64_t h = (placements ? placements[3 * n] : 0) + i;
    const int64_t left = placements ? placements[3 * n + 1] : 0;
    const int64_t near_h = std::clamp<int64_t>(h, 0, height - 1);
    // Columns [begin, begin + inside) of the window lie within the image.
    const int64_t begin = std::clamp<int64_t>(-left, 0, columns);
    const int64_t inside = h == near_h ? std::min(columns, width - left) - begin : 0;

    for (int64_t c = 0; c < p.x.sizes[1]; ++c) {
      std::fill(row.begin(), row.end(), 0.0F);
      if (inside > 0) {
        const int64_t from = image * in[0] + c * in[1] + h * in[2] + (left + begin) * in[3];
        to_floats(p.x.type, x + from * size_of(p.x.type), in[3], row.data() + begin, inside);
      }
      const float factor = scale ? scale[c] : 1;
      if (p.mean.rank() == 3) {
        const float* mean_row = mean + (c * height + near_h) * width;
        for (int64_t j = 0; j < columns; ++j) {
          row[j] = (row[j] - mean_row[std::clamp<int64_t>(left + j, 0, width - 1)]) * factor;
        }
      } else {
        const float shift = mean ? mean[c] : 0;
        for (float& value : row) value = (value - shift) * factor;
      }
      if (placements && placements[3 * n + 2] != 0) std::reverse(row.begin(), row.end());
      const int64_t to = n * out[0] + c * out[1] + i * out[2];
      from_floats(p.y.type, row.data(), y + to * size_of(p.y.type), out[3], columns);
    }
  }
}

}  // namespace

Offer cpu_image_transform(const ImageTransform& problem, const Device& device) {
  return offer(streaming_seconds(problem, device, 0.3), [p = problem](const Arguments& args) {
    constexpr int64_t kRowsPerThread = 64;
    parallel_for(p.y.sizes[0] * p.y.sizes[2], kRowsPerThread,
                 [&](int64_t first, int64_t end) { transform_rows(p, args, first, end); });
  });
}

}  // namespace cortado
