// A 1x1 convolution that widens its input, followed by batch norm: the end of a bottleneck block.
// Its output x is the largest tensor of the block and crosses the memory bus six times, yet it need
// not exist. With a row for each of the m pixels, x = a W', and all that batch norm wants from x
// follows from the narrow input's mean u and covariance S. Below, r = 1 / sqrt(variance + epsilon),
// s = scale * r, and per-channel factors multiply the rows of W.
//
//   forward   mean = W u       variance = rowsum(W * (W S))
//             y = conv(a, s W) + shift - (s W) u
//   backward  P = g' a - dshift u'      dscale = r rowsum(W * P)      b = s r dscale
//             dW = s P - b (W S)        da = (g - dshift / m) (s W) - (a - u) (W' b W) / m
//
// S is centred: it is the mean of (a - u)' (a - u). The cheaper a' a / m - u' u gives the same row
// of W S unless its two terms nearly cancel(), and a row where they do is summed from a - u
// instead.
//
// In TF32, u must be the mean of a as the product rounds it. Otherwise a bias in that rounding
// would be magnified as the two terms cancel. The rounding of s W is left in y's mean, where it
// costs no more than that of a does.
//
// Convolutions make the passes over a and g (graph/fusion/expansions.cpp). The operations here do
// the rest, on matrices of W's size. Matrices are [wide, narrow] and f32 unless they say otherwise.
// Where no engine takes them, the graph runs their parts().
#pragma once

#include <vector>

#include "plan/engine.hpp"
#include "runtime/numeric.hpp"

namespace cortado {

// For a row w of W: `squares` is the sum of (w * u)^2. Past this ratio, a mean of 16 deviations,
// the error of FP32 sums over a large batch would outgrow what rounding x to f16 costs.
CORTADO_HOST_DEVICE bool cancels(float mean, float squares, float variance, float epsilon) {
  return mean * mean + squares > 256 * (variance + epsilon);
}

// What the forward step leaves for the backward one, with the inputs that both read.
struct ExpansionState {
  Tensor w;
  Tensor u;
  Tensor scale;  // optional
  float epsilon = 1e-5F;
  Tensor variance;
  Tensor ws;        // W S
  Tensor scaled_w;  // s W, of w's type
};

struct ExpansionForward {
  ExpansionState state;
  Tensor a;         // [N, narrow, ...], of w's type
  Tensor products;  // a' a / m, [narrow, narrow]
  Tensor shift;     // optional
  Tensor mean;
  Tensor bias;              // from scaled_w as it is stored, so that y's mean is exactly the shift
  Math math = Math::exact;  // of the product over a in parts()

  std::vector<Problem> parts() const;
  static const Operation& operation();
};

// da = g (s W) + a mixing + offsets
struct ExpansionBackward {
  ExpansionState state;
  Tensor products;  // g' a
  Tensor sum;       // of each channel of g
  float share = 1;  // 1 / m
  Tensor dscale;
  Tensor dshift;
  Tensor dw;
  float beta = 0;  // of dw
  Tensor mixing;   // [narrow, narrow], of w's type
  Tensor offsets;  // from mixing as it is stored

  std::vector<Problem> parts() const;
  static const Operation& operation();
};

namespace norm {

Offer expansion_forward(const ExpansionForward& p, const Device& device);
Offer expansion_backward(const ExpansionBackward& p, const Device& device);

}  // namespace norm
}  // namespace cortado
