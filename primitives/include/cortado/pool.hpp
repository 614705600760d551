// Pooling over one to three spatial axes. x is [N, C, spatial...]; x and y have one floating type
// and any strides.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

enum class PoolMode {
  max,             // ignores padding; the first maximum in row order wins, and NaN beats all
  average,         // padding counts towards the divisor; overhang beyond the padding does not
  average_inside,  // only real elements count
};

// A window that holds no real element gives 0 and takes no gradient.
struct PoolGeometry {
  PoolMode mode = PoolMode::max;
  Dims window;
  // One value a spatial axis. Empty means 1, 0 and `pad`.
  Dims stride;
  Dims pad;
  Dims pad_after;
};

// The sizes of y. `round_up` is Caffe's rule: windows may overhang the end, and if any axis is
// padded, a last window that starts past the input is dropped. The problems take either result.
Dims pool_output_sizes(const Dims& x, const PoolGeometry& geometry, bool round_up);
// The narrowest type that `indices` can have: u8 for windows of up to 255 elements, else i32.
DataType pool_index_type(const PoolGeometry& geometry);

struct PoolForward {
  Tensor x;
  Tensor y;
  // Optional, for max: the sizes of y. The winner's row-major position within its window.
  Tensor indices;
  PoolGeometry geometry;

  static const Operation& operation();
};

// Overwrites dx.
struct PoolBackward {
  Tensor dy;
  Tensor indices;  // for max: as PoolForward wrote them
  Tensor dx;
  PoolGeometry geometry;

  static const Operation& operation();
};

}  // namespace cortado
