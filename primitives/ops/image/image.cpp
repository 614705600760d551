// ImageTransform: its checks, reference and engines.
#include <algorithm>

#include "ops/image/engines.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

void fields(ImageTransform& p, Fields& f) {
  f.input("x", p.x);
  f.output("y", p.y);
  f.input("placements", p.placements);
  f.input("mean", p.mean);
  f.input("scale", p.scale);
  f.input("indices", p.indices);
}

void validate(const ImageTransform& p) {
  require((p.x.type == DataType::u8 || p.x.type == DataType::f32) && p.x.rank() == 4,
          "x is {}; it must be u8 or f32 with 4 axes", to_string(p.x));
  require_floating("y", p.y);
  const Dims& x = p.x.sizes;
  require(p.y.rank() == 4 && (p.indices || p.y.sizes[0] == x[0]) && p.y.sizes[1] == x[1],
          "y is {}; it must have 4 axes, with the images and channels of x ({})",
          to_string(p.y.sizes), to_string(x));
  require(x[2] > 0 && x[3] > 0, "x is {}; its images must have pixels", to_string(x));
  require(!p.indices || x[0] > 0, "x is {}; indices need images to point at", to_string(x));
  require_optional("indices", p.indices, DataType::i32, {p.y.sizes[0]});
  require_optional("placements", p.placements, DataType::i32, {p.y.sizes[0], 3});
  require_optional("mean", p.mean, DataType::f32,
                   p.mean.rank() == 3 ? Dims{x[1], x[2], x[3]} : Dims{x[1]});
  require_optional("scale", p.scale, DataType::f32, {x[1]});
  for (const Tensor* side : {&p.placements, &p.mean, &p.scale, &p.indices}) {
    require(!*side || side->is_packed(), "{} has gaps; all but x and y must be packed",
            to_string(*side));
  }
}

void reference(const ImageTransform& p, Values& values) {
  const std::vector<double>& x = values[p.x];
  const std::vector<double>& placements = values[p.placements];
  const std::vector<double>& mean = values[p.mean];
  const std::vector<double>& scale = values[p.scale];
  const std::vector<double>& indices = values[p.indices];
  std::vector<double>& y = values[p.y];
  const int64_t channels = p.x.sizes[1], height = p.x.sizes[2], width = p.x.sizes[3];
  const int64_t rows = p.y.sizes[2], columns = p.y.sizes[3];
  for (int64_t at = 0; at < p.y.count(); ++at) {
    const int64_t j = at % columns, i = at / columns % rows, plane = at / columns / rows;
    const int64_t c = plane % channels, n = plane / channels;
    const auto placed = [&](int field) {
      return p.placements ? static_cast<int64_t>(placements[3 * n + field]) : 0;
    };
    const int64_t h = placed(0) + i, w = placed(1) + (placed(2) != 0 ? columns - 1 - j : j);
    const int64_t near_h = std::clamp<int64_t>(h, 0, height - 1);
    const int64_t near_w = std::clamp<int64_t>(w, 0, width - 1);
    const int64_t image =
        p.indices ? std::clamp<int64_t>(static_cast<int64_t>(indices[n]), 0, p.x.sizes[0] - 1) : n;
    double value =
        h == near_h && w == near_w ? x[((image * channels + c) * height + h) * width + w] : 0;
    if (p.mean) value -= mean[p.mean.rank() == 3 ? (c * height + near_h) * width + near_w : c];
    y[at] = p.scale ? value * scale[c] : value;
  }
}

}  // namespace

const Operation& ImageTransform::operation() {
  static const Operation op = define<ImageTransform>({
      .name = "image_transform",
      .fields = fields,
      .validate = validate,
      .reference = reference,
      .engines =
          {
              {"cpu", DeviceKind::cpu, cpu_image_transform},
#if CORTADO_WITH_CUDA
              {"vector", DeviceKind::cuda, vector_image_transform},
              {"general", DeviceKind::cuda, general_image_transform},
#endif
          },
  });
  return op;
}

}  // namespace cortado
