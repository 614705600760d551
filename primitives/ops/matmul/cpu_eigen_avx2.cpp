// On x86-64 this file alone is compiled with -mavx2 -mfma, since Eigen picks its kernels by those
// flags. The linker keeps one copy of each inline function, so none from here may have a name that
// other files use: Eigen's namespace is renamed, and the file is always optimised, which inlines
// the little that Eigen takes from the standard library.
#define Eigen CortadoEigenAvx2
#include "ops/matmul/eigen_product_body.hpp"

namespace cortado::matmul {

void multiply_avx2(int64_t m, int64_t n, int64_t k, Panel a, Panel b, float* c) {
  multiply(m, n, k, a, b, c);
}

}  // namespace cortado::matmul
