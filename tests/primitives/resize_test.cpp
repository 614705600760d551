#include "cortado/resize.hpp"

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum Interpolation;

class Resize : public OnEachDevice {};
CORTADO_ON_EACH_DEVICE(Resize);

// As PyTorch's interpolate() gives them.
TEST_P(Resize, KnownValues) {
  const Tensor x = Tensor::packed(DataType::f32, {1, 1, 1, 2});
  const auto expect = [&](Interpolation how, const std::vector<double>& y) {
    const ResizeForward p{x, Tensor::packed(DataType::f32, {1, 1, 1, std::ssize(y)}), how};
    expect_values({p, {{"x", verify::listed({4, 8})}}}, device(), "y", y);
  };
  expect(nearest, {4, 4, 4, 8, 8});
  expect(bilinear, {4, 5, 7, 8});
  expect(bilinear, {6});
  expect(corners, {4, 5, 6, 7, 8});
  expect(corners, {4});
}

TEST_P(Resize, RandomProblems) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    Sampler s(seed);
    const DataType type = s.floating();
    const bool fast = s.one_in(2);
    const int64_t images = s.between(1, 3), channels = fast ? 8 * s.between(1, 3) : s.between(1, 5);
    const auto image = [&] {
      return s.layout(fast, type, {images, channels, s.between(1, 14), s.between(1, 14)});
    };
    const Tensor x = image(), y = image();
    const Interpolation how = s.pick({nearest, bilinear, corners});
    for (const Problem& problem :
         {Problem(ResizeForward{x, y, how}), Problem(ResizeBackward{y, x, how})}) {
      for (const std::string& fault :
           verify::check_all_engines({.problem = problem, .seed = seed}, device()))
        ADD_FAILURE() << fault;
    }
  }
}

TEST(ResizeReference, HasTheNumericGradient) {
  const Tensor x = Tensor::packed(DataType::f32, {1, 2, 3, 7}), dx = Tensor::like(x);
  const Tensor y = Tensor::packed(DataType::f32, {1, 2, 8, 4}), dy = Tensor::like(y);
  for (const Interpolation how : {nearest, bilinear, corners})
    expect_numeric_gradient(
        {{ResizeForward{x, y, how}}, {ResizeBackward{dy, dx, how}}, x, y, dy, dx});
}

}  // namespace
}  // namespace cortado::test
