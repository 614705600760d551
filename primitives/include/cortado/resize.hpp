// Scales images to another height and width, as PyTorch's `interpolate` does without antialiasing.
//
// x is [N, C, H, W] and y is [N, C, P, Q]. Both have one floating type and any strides. Outputs are
// overwritten.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

// Where row p of y lies in x. Columns go alike.
enum class Interpolation {
  nearest,   // on row floor(p H / P)
  bilinear,  // at (p + 1/2) H / P - 1/2, and no further out than the first and last rows
  corners,   // bilinear, at p (H - 1) / (P - 1): the corner pixels stay where they are
};

struct ResizeForward {
  Tensor x;
  Tensor y;
  Interpolation interpolation = Interpolation::bilinear;

  static const Operation& operation();
};

// Each element of dx gathers its terms in a fixed order, so the result repeats bit for bit.
struct ResizeBackward {
  Tensor dy;
  Tensor dx;
  Interpolation interpolation = Interpolation::bilinear;

  static const Operation& operation();
};

}  // namespace cortado
