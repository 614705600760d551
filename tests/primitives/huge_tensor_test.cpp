// Tensors past 2^31 elements, which are too large for the references. The inputs are formulas of
// the coordinates whose results are known exactly. The CPU runs the same steps on a small image.
#include "cortado/norm.hpp"
#include "cortado/pointwise.hpp"
#include "cortado/pool.hpp"
#include "support/devices.hpp"

namespace cortado::test {
namespace {

using enum DataType;
namespace f = formula;

class HugeTensors : public OnEachDevice {
 protected:
  void run(const Problem& problem) {
    for (const Operand& operand : problem.operands()) {
      if (bindings_.contains(operand.tensor)) continue;
      buffers_.emplace_back(device(), operand.tensor.bytes());
      bindings_.bind(operand.tensor, buffers_.back().data());
    }
    const Plan plan(problem, device());
    const Buffer workspace(device(), plan.workspace_bytes());
    Stream stream(device());
    plan.run(bindings_, workspace.data(), stream);
    stream.synchronize();
  }

  // Copied from the end of the buffer, so that no kernel's own offsets are trusted.
  float last_element(const Tensor& tensor) {
    uint32_t bits = 0;
    const size_t size = size_of(tensor.type);
    Stream stream(device());
    stream.copy(&bits, static_cast<std::byte*>(bindings_[tensor]) + tensor.bytes() - size, size);
    stream.synchronize();
    float value = 0;
    load_values(Tensor::packed(tensor.type, {1}), &bits, &value);
    return value;
  }

  float largest_error(const Tensor& tensor, const Expression& expected) {
    const Tensor error = Tensor::packed(f32, {1});
    run(Reduce{error, f::abs(tensor - expected), Reduction::max});
    return last_element(error);
  }

 private:
  Bindings bindings_;
  std::vector<Buffer> buffers_;
};
CORTADO_ON_EACH_DEVICE(HugeTensors);

TEST_P(HugeTensors, AreRightToTheLastElement) {
  const int64_t side = device().is_cuda() ? 4098 : 10;
  const Tensor x = Tensor::channels_last(bf16, {2, 64, side, side});
  if (device().is_cuda() && device().free_bytes() < 3 * x.bytes()) GTEST_SKIP() << "it needs 13 GB";
  const auto vector = [] { return Tensor::packed(f32, {64}); };
  const Tensor y = Tensor::like(x), mean = vector(), variance = vector();
  const Expression sign = 2 * f::index(0) - 1;

  run(assign(x, f::index(1) + sign));
  EXPECT_EQ(last_element(x), 64);
  run(Moments{x, mean, variance});
  EXPECT_LT(largest_error(mean, f::index(0)), 1e-3);
  EXPECT_LT(largest_error(variance, 1), 1e-3);
  run(BatchNormForward{x, mean, variance, y});
  EXPECT_EQ(last_element(y), 1);
  EXPECT_LT(largest_error(y, sign), 1e-2);

  const Tensor dscale = vector(), dshift = vector();
  const double m = 2.0 * side * side;
  run(BatchNormSums{x, y, mean, variance, dscale, dshift});
  EXPECT_LT(largest_error(dscale, m), 1e-3 * m);
  run(BatchNormBackward{x, y, mean, variance, dscale, dshift, y});
  EXPECT_LT(largest_error(y, 0), 1e-2);

  // Each window's values tie, so its first element takes the gradient.
  const PoolGeometry g{PoolMode::max, {2, 2}, {2, 2}};
  const Tensor pooled = Tensor::channels_last(bf16, pool_output_sizes(x.sizes, g, false));
  const Tensor indices = Tensor::like(pooled, u8);
  run(PoolForward{x, pooled, indices, g});
  EXPECT_EQ(last_element(pooled), 64);
  run(PoolBackward{pooled, indices, y, g});
  const auto even = [](int axis) {
    return f::equal(2 * f::floor(f::index(axis) * 0.5), f::index(axis));
  };
  EXPECT_EQ(largest_error(y, x * even(2) * even(3)), 0);
}

}  // namespace
}  // namespace cortado::test
