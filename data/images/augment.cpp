#include "data/images/augment.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/random.hpp"

namespace cortado::data {
namespace {

uint8_t to_byte(float value) {
  return static_cast<uint8_t>(std::min(std::max(value + 0.5F, 0.0F), 255.0F));
}

// BT.601's luma of each pixel, or the first plane of an image without colour.
std::vector<float> grey_of(const uint8_t* pixels, int64_t channels, int64_t area, bool rgb) {
  std::vector<float> grey(pixels, pixels + area);
  if (channels != 3) return grey;
  const float first = rgb ? 0.299F : 0.114F, last = rgb ? 0.114F : 0.299F;
  for (int64_t i = 0; i < area; ++i) {
    grey[i] = first * grey[i] + 0.587F * pixels[area + i] + last * pixels[2 * area + i];
  }
  return grey;
}

void jitter(const Augmentation& settings, Dice& dice, const Dims& sizes, uint8_t* pixels) {
  const int64_t channels = sizes[0], area = sizes[1] * sizes[2];
  // Moves each pixel away from its base, or towards it.
  const auto stretch = [&](float range, const std::vector<float>& bases) {
    const auto factor = static_cast<float>(dice.between(1 - range, 1 + range));
    const float* base = bases.data();
    for (int64_t c = 0; c < channels; ++c) {
      uint8_t* plane = pixels + c * area;
      for (int64_t i = 0; i < area; ++i)
        plane[i] = to_byte(base[i] + factor * (plane[i] - base[i]));
    }
  };
  if (settings.brightness > 0) stretch(settings.brightness, std::vector<float>(area));
  if (settings.contrast > 0) {
    const std::vector<float> grey = grey_of(pixels, channels, area, settings.rgb);
    const auto mean = static_cast<float>(std::accumulate(grey.begin(), grey.end(), 0.0) / area);
    stretch(settings.contrast, std::vector<float>(area, mean));
  }
  if (settings.saturation > 0 && channels == 3) {
    stretch(settings.saturation, grey_of(pixels, channels, area, settings.rgb));
  }
}

void cut_out(const Augmentation& settings, Dice& dice, const Dims& sizes, uint8_t* pixels) {
  const auto span = [&](int64_t size) {
    const int64_t first = static_cast<int64_t>(dice.up_to(size - 1)) - settings.cutout / 2;
    return std::pair(std::max<int64_t>(first, 0), std::min(first + settings.cutout, size));
  };
  const auto [top, bottom] = span(sizes[1]);
  const auto [left, right] = span(sizes[2]);
  const std::vector<float>& filler = settings.filler;
  for (int64_t c = 0; c < sizes[0]; ++c) {
    const uint8_t value = filler.empty() ? 0 : to_byte(filler[c % filler.size()]);
    for (int64_t i = top; i < bottom; ++i) {
      std::fill_n(pixels + (c * sizes[1] + i) * sizes[2] + left, right - left, value);
    }
  }
}

}  // namespace

View random_region(uint64_t key, int64_t height, int64_t width, double min_area, int64_t crop) {
  constexpr double kAspect = 4.0 / 3;
  constexpr int kTries = 10;
  Dice dice(key);
  const auto h = static_cast<double>(height), w = static_cast<double>(width);
  for (int i = 0; i < kTries; ++i) {
    const double area = h * w * dice.between(min_area, 1);
    const double aspect = std::pow(kAspect, dice.between(-1, 1));
    const double rows = std::round(std::sqrt(area / aspect));
    const double columns = std::round(std::sqrt(area * aspect));
    if (rows < 1 || columns < 1 || rows > h || columns > w) continue;
    return {dice.up_to(h - rows), dice.up_to(w - columns), rows, columns, crop, crop};
  }
  // The image is long and thin: its largest central region of an allowed shape.
  const double rows = std::min(h, w * kAspect), columns = std::min(w, h * kAspect);
  return {(h - rows) / 2, (w - columns) / 2, rows, columns, crop, crop};
}

View resized_crop(uint64_t key, int64_t height, int64_t width, int64_t shorter, int64_t crop,
                  bool random) {
  Dice dice(key);
  const auto span = [&](int64_t size) {
    const int64_t resized = size * shorter / std::min(height, width);
    const auto slack = static_cast<double>(resized - crop);
    const double scale = static_cast<double>(size) / resized;
    // torchvision rounds a half to even.
    return std::pair((random ? dice.up_to(slack) : std::nearbyint(slack / 2)) * scale,
                     crop * scale);
  };
  const auto [top, rows] = span(height);
  const auto [left, columns] = span(width);
  return {top, left, rows, columns, crop, crop};
}

void augment(const Augmentation& augmentation, uint64_t key, const Dims& sizes, uint8_t* pixels) {
  Dice dice(key);
  jitter(augmentation, dice, sizes, pixels);
  if (augmentation.cutout > 0) cut_out(augmentation, dice, sizes, pixels);
}

// Johnk's method, in logarithms so that a small alpha cannot underflow.
double mixup_share(uint64_t key, double alpha) {
  for (Dice dice(key);;) {
    const double x = std::log(dice.uniform()) / alpha, y = std::log(dice.uniform()) / alpha;
    if (std::exp(x) + std::exp(y) <= 1) return 1 / (1 + std::exp(y - x));
  }
}

}  // namespace cortado::data
