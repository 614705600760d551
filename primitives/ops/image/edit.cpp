// ImageEdit: its checks, reference and engines.
#include <algorithm>
#include <cmath>

#include "ops/image/edit_pixels.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado::image_edit {
namespace {

void fields(ImageEdit& p, Fields& f) {
  f.input("x", p.x);
  f.output("y", p.y);
  f.input("edits", p.edits);
  f.input("fill", p.fill);
  f.input("indices", p.indices);
  f.setting("rgb", p.rgb);
  f.setting("masks", p.masks);
}

void validate(const ImageEdit& p) {
  constexpr int64_t kMostPixels = int64_t{1} << 28;
  for (const Tensor* images : {&p.x, &p.y}) {
    require(images->type == DataType::u8 && images->rank() == 4,
            "{} must be u8 with 4 axes, as x and y are", to_string(*images));
    require(images->sizes[2] * images->sizes[3] <= kMostPixels,
            "{} has images of more than 2^28 pixels", to_string(images->sizes));
  }
  const Dims &x = p.x.sizes, &y = p.y.sizes;
  require(x[1] <= kMostChannels, "x is {}; it may have at most {} channels", to_string(x),
          kMostChannels);
  require((p.indices || y[0] == x[0]) && y[1] == x[1] && y[0] <= INT32_MAX,
          "y is {}; it must have the images and channels of x ({})", to_string(y), to_string(x));
  require(p.x.count() > 0 || p.y.count() == 0, "x is {}; it must have pixels", to_string(x));
  require_tensor("edits", p.edits, DataType::i32, {y[0], Edit::kWords});
  require_optional("fill", p.fill, DataType::f32, {x[1]});
  require_optional("indices", p.indices, DataType::i32, {y[0]});
  require(p.edits.strides[1] == 1 && (!p.fill || p.fill.is_packed()) &&
              (!p.indices || p.indices.is_packed()),
          "fill, indices and each row of edits must be packed");
}

// The reference for one image.
class Original {
 public:
  Original(const ImageEdit& p, const double* pixels)
      : p_(p), pixels_(pixels), height_(p.x.sizes[2]), width_(p.x.sizes[3]) {}

  double at(int64_t c, double i, double j, bool reflect = false) const {
    const auto folded = [](double place, int64_t size) {
      return size == 1 ? 0 : std::abs(std::remainder(place, 2.0 * (size - 1)));
    };
    if (reflect) return at(c, folded(i, height_), folded(j, width_));
    if (i < 0 || j < 0 || i >= height_ || j >= width_) return 0;
    return pixels_[static_cast<int64_t>((c * height_ + i) * width_ + j)];
  }

  double grey(double i, double j) const {
    if (p_.x.sizes[1] != 3) return at(0, i, j);
    return std::round(
        (19595 * at(p_.rgb ? 0 : 2, i, j) + 38470 * at(1, i, j) + 7471 * at(p_.rgb ? 2 : 0, i, j)) /
        65536);
  }

  double mean_grey() const {
    double sum = 0;
    for (int64_t i = 0; i < height_; ++i) {
      for (int64_t j = 0; j < width_; ++j) sum += grey(i, j);
    }
    return std::round(sum / (height_ * width_));
  }

  double smooth(int64_t c, double i, double j) const {
    if (i < 1 || j < 1 || i > height_ - 2 || j > width_ - 2) return at(c, i, j);
    double sum = 0;
    for (const int di : {-1, 0, 1}) {
      for (const int dj : {-1, 0, 1}) sum += (di == 0 && dj == 0 ? 5 : 1) * at(c, i + di, j + dj);
    }
    return std::round(sum / 13);
  }

  // The engines keep 11 bits of a place's fraction.
  double bilinear(int64_t c, double i, double j, bool reflect) const {
    i = std::floor(i * 2048) / 2048;
    j = std::floor(j * 2048) / 2048;
    double sum = 0;
    for (const double row : {std::floor(i), std::floor(i) + 1}) {
      for (const double column : {std::floor(j), std::floor(j) + 1})
        sum += (1 - std::abs(row - i)) * (1 - std::abs(column - j)) * at(c, row, column, reflect);
    }
    return std::round(sum);
  }

  std::vector<double> sorted(int64_t c) const {
    std::vector<double> plane(pixels_ + c * height_ * width_, pixels_ + (c + 1) * height_ * width_);
    std::ranges::sort(plane);
    return plane;
  }

 private:
  const ImageEdit& p_;
  const double* pixels_;
  int64_t height_, width_;
};

void reference_plane(const ImageEdit& p, const Original& x, const Original& next,
                     const double* edit, int64_t c, double fill, double* y) {
  constexpr double kOne = Edit::kOne;
  const double* v = edit + 1;
  auto kind = static_cast<int32_t>(edit[0]);
  if (p.masks && kind != Edit::warp && kind != Edit::mix) kind = Edit::copy;
  const std::vector<double> sorted = x.sorted(c);
  const auto below = [&](double value) {
    return static_cast<double>(std::ranges::lower_bound(sorted, value) - sorted.begin());
  };
  const double mean = x.mean_grey(), range = sorted.back() - sorted[0];
  const double step = std::floor(below(sorted.back()) / 255),
               level = std::exp2(8 - std::clamp(v[0], 0.0, 8.0));
  const double share = p.masks ? v[4] > kOne / 2 : std::clamp(v[4] / kOne, 0.0, 1.0);
  const auto pixel = [&](double i, double j) {
    const double value = x.at(c, i, j);
    const auto from = [&](double base) {
      return base + std::clamp(v[0] / kOne, 0.0, 64.0) * (value - base);
    };
    const double row = (v[3] * j + v[4] * i + v[5]) / kOne,
                 column = (v[0] * j + v[1] * i + v[2]) / kOne;
    const bool in_box = i >= v[0] && j >= v[1] && i < v[2] && j < v[3];
    switch (kind) {
      case Edit::warp:
        return p.masks ? x.at(c, std::floor(row + 0.5), std::floor(column + 0.5))
                       : x.bilinear(c, row, column, v[6] != 0);
      case Edit::brightness: return from(0);
      case Edit::contrast: return from(mean);
      case Edit::saturation: return p.x.sizes[1] == 3 ? from(x.grey(i, j)) : value;
      case Edit::sharpness: return from(x.smooth(c, i, j));
      case Edit::posterize: return std::floor(value / level) * level;
      case Edit::solarize: return value >= v[0] ? 255 - value : value;
      case Edit::autocontrast: return range == 0 ? value : (value - sorted[0]) * 255 / range;
      case Edit::equalize: return step == 0 ? value : (std::floor(step / 2) + below(value)) / step;
      case Edit::erase: return in_box ? fill + 0.5 : value;
      case Edit::mix: return in_box ? value + share * (next.at(c, i, j) - value) + 0.5 : value;
      default: return value;
    }
  };
  for (int64_t i = 0; i < p.y.sizes[2]; ++i) {
    for (int64_t j = 0; j < p.y.sizes[3]; ++j)
      *y++ = std::clamp(std::floor(pixel(i, j)), 0.0, 255.0);
  }
}

void reference(const ImageEdit& p, Values& values) {
  const int64_t samples = p.y.sizes[0], channels = p.y.sizes[1], area = p.y.sizes[2] * p.y.sizes[3];
  const auto image = [&](int64_t n) {
    if (p.indices)
      n = std::clamp<int64_t>(static_cast<int64_t>(values[p.indices][n]), 0, p.x.sizes[0] - 1);
    return Original(p, &values[p.x][n * channels * p.x.sizes[2] * p.x.sizes[3]]);
  };
  for (int64_t n = 0; n < samples && area > 0; ++n) {
    for (int64_t c = 0; c < channels; ++c) {
      reference_plane(p, image(n), image((n + 1) % samples), &values[p.edits][n * Edit::kWords], c,
                      p.fill ? values[p.fill][c] : 0, &values[p.y][(n * channels + c) * area]);
    }
  }
}

}  // namespace
}  // namespace cortado::image_edit

const cortado::Operation& cortado::ImageEdit::operation() {
  static const Operation op = define<ImageEdit>({
      .name = "image_edit",
      .fields = image_edit::fields,
      .validate = image_edit::validate,
      .reference = image_edit::reference,
      .engines =
          {
              {"cpu", DeviceKind::cpu, image_edit::cpu_edit},
#if CORTADO_WITH_CUDA
              {"general", DeviceKind::cuda, image_edit::general_edit},
#endif
          },
  });
  return op;
}
