// Matrix products on the CPU. Each thread takes tiles of c, has Eigen sum them in f32, and finishes
// them while they are in cache. Operands that Eigen cannot address are converted a panel at a time.
#include <algorithm>
#include <vector>

#include "ops/common/activation_bounds.hpp"
#include "ops/matmul/eigen_product.hpp"
#include "ops/matmul/engines.hpp"
#include "runtime/parallel.hpp"

namespace cortado::matmul {
namespace {

constexpr int64_t kMaxTile = 512;
constexpr int64_t kMinTile = 16;
constexpr int64_t kPanelDepth = 512;
constexpr double kFlopsPerThread = 5e5;  // fewer are not worth waking a thread for

struct Tile {
  int64_t batch, row, column, rows, columns;
};

std::byte* address(const Matrices& x, int64_t batch, int64_t row, int64_t column) {
  return static_cast<std::byte*>(x.batches.data) +
         x.at(batch, row, column) * size_of(x.batches.type);
}

Panel panel_of(const Matrices& x, const Tile& t, std::vector<float>& scratch) {
  const DataType type = x.batches.type;
  const bool transposed = x.column_step != 1 && (x.row_step == 1 || x.row_step < x.column_step);
  const int64_t step = transposed ? x.row_step : x.column_step;
  const int64_t pitch = transposed ? x.column_step : x.row_step;
  const int64_t length = transposed ? t.rows : t.columns;
  const int64_t lines = transposed ? t.columns : t.rows;
  const std::byte* corner = address(x, t.batch, t.row, t.column);
  if (type == DataType::f32 && step == 1 && pitch >= length) {
    return {reinterpret_cast<const float*>(corner), pitch, transposed};
  }
  scratch.resize(lines * length);
  for (int64_t line = 0; line < lines; ++line) {
    to_floats(type, corner + line * pitch * size_of(type), step, &scratch[line * length], length);
  }
  return {scratch.data(), length, transposed};
}

void finish(const Matmul& p, const Matrices& c, const Matrices& addend, Vector bias, const Tile& t,
            float* sums) {
  const ActivationBounds bounds(p.activation);
  const float alpha = p.alpha;
  float biases[kMaxTile];
  float other[kMaxTile];
  for (int64_t j = 0; j < t.columns; ++j) biases[j] = bias.value_or(t.column + j, 0);
  for (int64_t row = t.row; row < t.row + t.rows; ++row, sums += t.columns) {
    const auto add = [&](const Matrices& x, float weight) {
      to_floats(p.c.type, address(x, t.batch, row, t.column), x.column_step, other, t.columns);
      for (int64_t j = 0; j < t.columns; ++j) sums[j] += weight * other[j];
    };
    for (int64_t j = 0; j < t.columns; ++j) sums[j] = alpha * sums[j] + biases[j];
    if (p.beta != 0) add(c, p.beta);
    if (addend) add(addend, 1);
    if (p.activation != Activation::none) {
      for (int64_t j = 0; j < t.columns; ++j) sums[j] = bounds.apply(sums[j]);
    }
    from_floats(p.c.type, sums, address(c, t.batch, row, t.column), c.column_step, t.columns);
  }
}

void run(const Matmul& p, const Arguments& args) {
  const Shape s(p);
  const Matrices a(p.a, p.c, args.data(p.a));
  const Matrices b(p.b, p.c, args.data(p.b));
  const Matrices c(p.c, p.c, args.data(p.c));
  const Matrices addend(p.addend, p.c, args.data(p.addend));
  const Vector bias(args, p.bias);
  const auto multiply = cpu_isa() == CpuIsa::portable ? multiply_portable : multiply_avx2;

  // Cuts the tiles' longer side until the threads can share them evenly.
  const auto threads =
      static_cast<int64_t>(std::clamp<double>(s.flops() / kFlopsPerThread, 1, cpu_threads()));
  int64_t down = ceil_div(s.m, kMaxTile);
  int64_t across = ceil_div(s.n, kMaxTile);
  while ((s.batch * down * across) % threads != 0 && s.batch * down * across < 4 * threads &&
         std::max(s.m / down, s.n / across) >= 2 * kMinTile) {
    ++(s.m / down > s.n / across ? down : across);
  }

  const int64_t tiles = s.batch * down * across;
  parallel_for(tiles, std::max<int64_t>(tiles / threads, 1), [&](int64_t first, int64_t end) {
    std::vector<float> sums, left, right;
    for (int64_t index = first; index < end; ++index) {
      const int64_t i = index / across % down;
      const int64_t j = index % across;
      Tile t{index / across / down, s.m * i / down, s.n * j / across};
      t.rows = s.m * (i + 1) / down - t.row;
      t.columns = s.n * (j + 1) / across - t.column;
      sums.assign(t.rows * t.columns, 0);
      for (int64_t k = 0; k < s.k; k += kPanelDepth) {
        const int64_t depth = std::min(kPanelDepth, s.k - k);
        multiply(t.rows, t.columns, depth, panel_of(a, {t.batch, t.row, k, t.rows, depth}, left),
                 panel_of(b, {t.batch, k, t.column, depth, t.columns}, right), sums.data());
      }
      finish(p, c, addend, bias, t, sums.data());
    }
  });
}

}  // namespace

Offer cpu_matmul(const Matmul& p, const Device& device) {
  return offer(streaming_seconds(p, device) + Shape(p).flops() / device.fp32_flops,
               [p](const Arguments& args) { run(p, args); });
}

}  // namespace cortado::matmul
