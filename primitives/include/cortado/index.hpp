// Operations that look values up by position. Indices are f32, as in Caffe, or i32. Tensors have
// any strides.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

// y[i, :] = table[indices[i], :], or zeros for an index out of range.
//   table: [V, D]    indices: [M]    y: [M, D], of any floating type
struct Gather {
  Tensor table;
  Tensor indices;
  Tensor y;

  static const Operation& operation();
};

// dtable[v, :] = beta * dtable[v, :] + the sum of dy[i, :] over the i whose index is v.
struct GatherBackward {
  Tensor dy;
  Tensor indices;
  Tensor dtable;
  float beta = 0;

  static const Operation& operation();
};

// The k largest values along an axis, largest first; k is the outputs' size at that axis. Of equal
// values the higher index comes first, and NaN counts as the largest. Either output may be absent.
struct TopK {
  Tensor x;
  Tensor values;
  Tensor indices;
  int64_t axis = 1;

  static const Operation& operation();
};

}  // namespace cortado
