// The engines of matrix products, and the view of the operands that they share.
#pragma once

#include "cortado/matmul.hpp"
#include "ops/common/lines.hpp"

namespace cortado::matmul {

Offer cpu_matmul(const Matmul& p, const Device& device);
Offer cublas_matmul(const Matmul& p, const Device& device);
Offer convolution_matmul(const Matmul& p, const Device& device);
Offer small_matmul(const Matmul& p, const Device& device);
Offer general_matmul(const Matmul& p, const Device& device);

inline bool has_epilogue(const Matmul& p) {
  return p.bias || p.addend || p.activation != Activation::none;
}

// Makes c on the GPU from `products`, which is a b as packed f32; null stands for zeros.
void finish_products(const Matmul& p, const float* products, const Arguments& arguments);

// One operand as a batch of matrices. Plain data, which a kernel can take by value.
struct Matrices {
  Lines batches;  // a line starts at each matrix
  int64_t row_step = 0;
  int64_t column_step = 0;

  // The batch axes are broadcast to those of `c`.
  Matrices(const Tensor& tensor, const Tensor& c, void* data = nullptr);

  CORTADO_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(batches); }
  CORTADO_HOST_DEVICE int64_t at(int64_t batch, int64_t row, int64_t column) const {
    return batches.start(batch) + row * row_step + column * column_step;
  }
};

struct Shape {
  int64_t batch = 1, m, n, k;

  explicit Shape(const Matmul& p)
      : m(p.a.sizes.end()[-2]), n(p.c.sizes.back()), k(p.a.sizes.back()) {
    for (int axis = 0; axis + 2 < p.c.rank(); ++axis) batch *= p.c.sizes[axis];
  }

  double flops() const { return 2.0 * batch * m * n * k; }
};

}  // namespace cortado::matmul
