// Eigen's matrix product, built once for each instruction set. The header is bare because
// cpu_eigen_avx2.cpp must share no inline function with the rest of the library.
#pragma once

#include <cstdint>

namespace cortado::matmul {

// A matrix whose rows are consecutive and `pitch` apart, or whose columns are if it is transposed.
struct Panel {
  const float* data;
  int64_t pitch;
  bool transposed;
};

// c += a b on the calling thread. c is packed and row-major.
void multiply_portable(int64_t m, int64_t n, int64_t k, Panel a, Panel b, float* c);
void multiply_avx2(int64_t m, int64_t n, int64_t k, Panel a, Panel b, float* c);

}  // namespace cortado::matmul
