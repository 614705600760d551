// The body of eigen_product.hpp's functions, for the two files that compile it.
#pragma once

#define EIGEN_DONT_PARALLELIZE  // the engine gives each thread a tile of its own
#define EIGEN_NO_DEBUG
#include <Eigen/Core>

#include "ops/matmul/eigen_product.hpp"

namespace cortado::matmul {
namespace {

template <int kOrder>
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, kOrder>;

template <class F>
void with_map(Panel panel, int64_t rows, int64_t columns, const F& use) {
  using Pitch = Eigen::OuterStride<>;
  if (panel.transposed) {
    use(Eigen::Map<const Matrix<Eigen::ColMajor>, 0, Pitch>(panel.data, rows, columns,
                                                            panel.pitch));
  } else {
    use(Eigen::Map<const Matrix<Eigen::RowMajor>, 0, Pitch>(panel.data, rows, columns,
                                                            panel.pitch));
  }
}

inline void multiply(int64_t m, int64_t n, int64_t k, Panel a, Panel b, float* c) {
  Eigen::Map<Matrix<Eigen::RowMajor>> sums(c, m, n);
  with_map(a, m, k, [&](const auto& left) {
    with_map(b, k, n, [&](const auto& right) { sums.noalias() += left * right; });
  });
}

}  // namespace
}  // namespace cortado::matmul
