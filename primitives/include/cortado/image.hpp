// Turns a batch of stored images into a net's input: crop, pad, mirror, mean, scale, layout and
// type, in one pass.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

// y[n, c, i, j] = (x[n, c, top + i, left + (mirror ? Q - 1 - j : j)] - mean) * scale[c]
//
//   x: u8 or f32 [N, C, H, W]    y: floating [N, C, P, Q]
//
// The window may hang over the edge, where x counts as 0. A mean image is read at the source pixel,
// or at the nearest one inside. x and y have any strides; a channels-last y is the fast layout.
// With `indices`, x is a whole data set of any number of images, and y[n] comes from x[indices[n]].
struct ImageTransform {
  Tensor x;
  Tensor y;
  Tensor placements;  // optional: packed i32 [N, 3], each image's top, left and mirror
  Tensor mean;        // optional: packed f32 [C] or [C, H, W]
  Tensor scale;       // optional: packed f32 [C]
  Tensor indices;     // optional: packed i32 [N]; one outside x counts as the nearest inside

  static const Operation& operation();
};

}  // namespace cortado
