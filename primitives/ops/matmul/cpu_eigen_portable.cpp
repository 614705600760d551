// Renamed, so that a program's own Eigen, perhaps of another version, cannot be mixed with ours.
#define Eigen CortadoEigenPortable
#include "ops/matmul/eigen_product_body.hpp"

namespace cortado::matmul {

void multiply_portable(int64_t m, int64_t n, int64_t k, Panel a, Panel b, float* c) {
  multiply(m, n, k, a, b, c);
}

}  // namespace cortado::matmul
