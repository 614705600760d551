// One step of augmentation for a batch of images, with an edit of its own for each.
#pragma once

#include <cstdint>

#include "cortado/problem.hpp"

namespace cortado {

// Fractions are whole numbers of 1 / kOne, so every device gives the same bytes. The changes of
// colour are those of Pillow's ImageEnhance and ImageOps.
struct Edit {
  static constexpr int kWords = 8;
  static constexpr int32_t kOne = 1 << 16;

  enum Kind : int32_t {
    copy,  // and so does any number that is no kind
    // y[i, j] = x[v3 j + v4 i + v5, v0 j + v1 i + v2], bilinearly. Outside x is 0; or if v6 is not
    // 0, x is reflected there about its outer pixels.
    warp,
    // y = base + v0 (x - base). The base is black, the image's mean grey, the pixel's own grey, or
    // the smoothed image. v0 counts from 0 to 64.
    brightness,
    contrast,
    saturation,
    sharpness,
    posterize,  // keeps the upper v0 bits
    solarize,   // inverts the values from v0 up
    autocontrast,
    equalize,
    erase,  // paints rows v0 to v2 - 1, from column v1 to v3 - 1, with `fill`
    mix,    // blends the share v4 of the batch's next image into that box
  };

  int32_t kind = copy;
  int32_t v[kWords - 1] = {};
};

//   x: u8 [N, C, H, W], with 1 to 4 channels    y: u8 [N, C, P, Q]
//
// Both have any strides. Where y reaches past x, x counts as 0. With `indices`, x is a whole data
// set of any number of images, and y[n] comes from x[indices[n]].
struct ImageEdit {
  Tensor x;
  Tensor y;
  Tensor edits;      // i32 [N, Edit::kWords]; only its rows may have gaps
  Tensor fill;       // optional: packed f32 [C], which is rounded; else 0
  Tensor indices;    // optional: packed i32 [N]; one outside x counts as the nearest inside
  bool rgb = false;  // the order of three channels, else BGR
  // x holds labels. A warp then takes the nearest and never reflects, a mix takes the label with
  // the larger share, and the other edits copy.
  bool masks = false;

  static const Operation& operation();
};

}  // namespace cortado
