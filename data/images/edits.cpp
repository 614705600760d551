#include "data/images/edits.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "data/images/augment.hpp"
#include "data/random.hpp"

namespace cortado::data {
namespace {

int32_t whole(double value) {
  return static_cast<int32_t>(std::clamp<double>(value, INT32_MIN, INT32_MAX));
}
int32_t fixed_point(double value) { return whole(std::round(value * Edit::kOne)); }
double radians(double degrees) { return degrees * std::numbers::pi / 180; }

// Takes a pixel's column x and row y to those of the place that it is read from.
struct Affine {
  double xx = 1, xy = 0, x0 = 0;
  double yx = 0, yy = 1, y0 = 0;

  // This map, applied to the places that `inner` gives.
  Affine operator*(const Affine& inner) const {
    return {xx * inner.xx + xy * inner.yx,      xx * inner.xy + xy * inner.yy,
            xx * inner.x0 + xy * inner.y0 + x0, yx * inner.xx + yy * inner.yx,
            yx * inner.xy + yy * inner.yy,      yx * inner.x0 + yy * inner.y0 + y0};
  }
  // The same map, with its origin at this place.
  Affine about(double x, double y) const {
    return Affine{.x0 = x, .y0 = y} * *this * Affine{.x0 = -x, .y0 = -y};
  }
  Edit edit(bool reflect) const {
    return {Edit::warp,
            {fixed_point(xx), fixed_point(xy), fixed_point(x0), fixed_point(yx), fixed_point(yy),
             fixed_point(y0), reflect}};
  }
};

Affine rotation(double degrees, double scale = 1) {
  const double cosine = std::cos(radians(degrees)) / scale,
               sine = std::sin(radians(degrees)) / scale;
  return {cosine, sine, 0, -sine, cosine, 0};
}

// The strongest changes of a policy: torchvision's, for TrivialAugmentWide and RandAugment.
struct Strongest {
  double shear, shift_x, shift_y, degrees, factor, bits;
};

class EditDrawer {
 public:
  EditDrawer(const Editing& editing, uint64_t key, int64_t height, int64_t width)
      : e_(editing),
        dice_(key),
        key_(key),
        height_(static_cast<double>(height)),
        width_(static_cast<double>(width)) {}

  std::vector<Edit> draw(const Placement& placement) {
    std::vector<Edit> edits = {crop(placement)};
    for (const auto& [kind, range] : {std::pair(Edit::brightness, e_.brightness),
                                      {Edit::contrast, e_.contrast},
                                      {Edit::saturation, e_.saturation}}) {
      if (range > 0) edits.push_back({kind, {fixed_point(1 + either_way(range))}});
    }
    if (e_.trivial_augment)
      edits.push_back(any_change({0.99, 32, 32, 135, 0.99, 6}, dice_.up_to(kLargestMagnitude)));
    constexpr double kShift = 150.0 / 331;
    for (int i = 0; i < e_.rand_augment; ++i)
      edits.push_back(
          any_change({0.3, kShift * width_, kShift * height_, 30, 0.9, 4}, e_.rand_magnitude));
    if (e_.cutout > 0) edits.push_back(random_box(Edit::erase, e_.cutout, e_.cutout));
    if (e_.erase > 0) edits.push_back(dice_.uniform() < e_.erase ? erasure() : Edit());
    if (e_.mixes()) edits.push_back(mixture());
    return edits;
  }

 private:
  double either_way(double most) { return dice_.between(-most, most); }
  bool coin() { return dice_.uniform() < 0.5; }
  Affine centred(const Affine& map) const { return map.about((width_ - 1) / 2, (height_ - 1) / 2); }

  Edit crop(const Placement& placement) {
    const bool upside_down = e_.vertical_flip && coin();
    Affine map = Affine{.x0 = static_cast<double>(placement.left),
                        .y0 = static_cast<double>(placement.top)} *
                 centred({.xx = placement.mirror ? -1.0 : 1.0, .yy = upside_down ? -1.0 : 1.0});
    if (e_.warps()) {
      const Affine shift{.x0 = std::round(either_way(e_.translate * width_)),
                         .y0 = std::round(either_way(e_.translate * height_))};
      const Affine shear{.xy = std::tan(radians(either_way(e_.shear)))};
      const double degrees = either_way(e_.rotate);
      map = map * centred(shear * rotation(degrees, 1 + either_way(e_.zoom))) * shift;
    }
    return map.edit(e_.reflect);
  }

  Edit any_change(const Strongest& most, double magnitude) {
    constexpr int kChanges = 14;
    const double strength = magnitude / kLargestMagnitude, amount = coin() ? strength : -strength;
    const auto enhance = [&](Edit::Kind kind) {
      return Edit{kind, {fixed_point(1 + amount * most.factor)}};
    };
    const auto warp = [&](const Affine& map) { return map.edit(e_.reflect); };
    switch (whole(dice_.up_to(kChanges - 1))) {
      case 0: return warp(Affine{.xy = amount * most.shear}.about(-0.5, -0.5));
      case 1: return warp(Affine{.yx = amount * most.shear}.about(-0.5, -0.5));
      case 2: return warp({.x0 = std::trunc(amount * most.shift_x)});
      case 3: return warp({.y0 = std::trunc(amount * most.shift_y)});
      case 4: return warp(centred(rotation(amount * most.degrees)));
      case 5: return enhance(Edit::brightness);
      case 6: return enhance(Edit::saturation);
      case 7: return enhance(Edit::contrast);
      case 8: return enhance(Edit::sharpness);
      case 9: return {Edit::posterize, {8 - whole(std::round(strength * most.bits))}};
      case 10:
        return {Edit::solarize, {whole(std::ceil(255 - 255 * magnitude / kLargestMagnitude))}};
      case 11: return {Edit::autocontrast};
      case 12: return {Edit::equalize};
      default: return {};
    }
  }

  // Its centre lies anywhere, and it is cut off at the image's edges.
  Edit random_box(Edit::Kind kind, double rows, double columns, int32_t share = 0) {
    const double top = dice_.up_to(height_ - 1) - std::floor(rows / 2);
    const double left = dice_.up_to(width_ - 1) - std::floor(columns / 2);
    return {kind,
            {whole(std::max(top, 0.0)), whole(std::max(left, 0.0)),
             whole(std::min(top + rows, height_)), whole(std::min(left + columns, width_)), share}};
  }

  // With the areas and shapes of torchvision's RandomErasing.
  Edit erasure() {
    constexpr int kTries = 10;
    for (int i = 0; i < kTries; ++i) {
      const double area = height_ * width_ * dice_.between(0.02, 0.33);
      const double aspect = std::exp(dice_.between(std::log(0.3), std::log(3.3)));
      const double rows = std::round(std::sqrt(area * aspect)),
                   columns = std::round(std::sqrt(area / aspect));
      if (rows >= height_ || columns >= width_) continue;
      const double top = dice_.up_to(height_ - rows), left = dice_.up_to(width_ - columns);
      return {Edit::erase, {whole(top), whole(left), whole(top + rows), whole(left + columns)}};
    }
    return {};
  }

  Edit mixture() {
    const bool cuts = e_.cutmix > 0 && (e_.mixup == 0 || coin());
    const double share = mixup_share(mix(key_, "share"), cuts ? e_.cutmix : e_.mixup);
    if (!cuts) return {Edit::mix, {0, 0, whole(height_), whole(width_), fixed_point(share)}};
    const auto side = [&](double size) { return 2 * std::floor(std::sqrt(share) * size / 2); };
    return random_box(Edit::mix, side(height_), side(width_), Edit::kOne);
  }

  const Editing& e_;
  Dice dice_;
  const uint64_t key_;
  const double height_, width_;
};

}  // namespace

std::vector<Edit> draw_edits(const Editing& editing, uint64_t dice, const Placement& placement,
                             int64_t height, int64_t width) {
  return EditDrawer(editing, dice, height, width).draw(placement);
}

float mixed_share(const Edit& edit, int64_t height, int64_t width) {
  if (edit.kind != Edit::mix) return 0;
  const double area = static_cast<double>(edit.v[2] - edit.v[0]) * (edit.v[3] - edit.v[1]);
  return static_cast<float>(area / static_cast<double>(height * width) * edit.v[4] / Edit::kOne);
}

}  // namespace cortado::data
