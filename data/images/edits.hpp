// Draws the edits that the device makes to a sample. They are a pure function of their `dice`.
#pragma once

#include <cstdint>
#include <vector>

#include "cortado/image_edit.hpp"

namespace cortado::data {

// In the order in which they apply. docs/reference/augmentation.md says what each means.
struct Editing {
  bool reflect = false;
  bool vertical_flip = false;
  float rotate = 0, translate = 0, zoom = 0, shear = 0;
  float brightness = 0, contrast = 0, saturation = 0;
  bool trivial_augment = false;
  int rand_augment = 0, rand_magnitude = 0;
  int64_t cutout = 0;
  float erase = 0;
  float mixup = 0, cutmix = 0;

  bool warps() const { return rotate > 0 || translate > 0 || zoom > 0 || shear > 0; }
  bool mixes() const { return mixup > 0 || cutmix > 0; }
};

constexpr int kLargestMagnitude = 30;

// Where the crop lies in the stored image.
struct Placement {
  int top = 0, left = 0;
  bool mirror = false;
};

// Their number depends on `editing` alone. The first takes the crop, which is height x width.
std::vector<Edit> draw_edits(const Editing& editing, uint64_t dice, const Placement& placement,
                             int64_t height, int64_t width);

// How much of an image comes from the next one after this edit.
float mixed_share(const Edit& edit, int64_t height, int64_t width);

}  // namespace cortado::data
