// Matrix products.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

// c = activation(alpha * a b + beta * c + bias + addend)
//
//   a: [batch..., M, K]    b: [batch..., K, N]    c: [batch..., M, N]
//
// All have one rank and any strides, so a transposed operand is a view: `w.transpose(0, 1)`. A
// batch axis of size 1 in a or b broadcasts. a and b have one floating type; c has theirs or f32.
struct Matmul {
  Tensor a;
  Tensor b;
  Tensor c;
  Math math = Math::exact;
  float alpha = 1;
  float beta = 0;
  Tensor bias;    // optional: f32 [N]
  Tensor addend;  // optional: the type and sizes of c
  Activation activation = Activation::none;

  static const Operation& operation();
};

}  // namespace cortado
