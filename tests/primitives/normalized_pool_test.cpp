#include "ops/pool/normalized_pool.hpp"

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::integers;
using verify::listed;

using NormalizedPool = OnEachDevice;
CORTADO_ON_GPU(NormalizedPool);

TEST_P(NormalizedPool, MatchesReference) {
  Sampler s(1);
  for (int i = 0; i < 24; ++i) {
    const int64_t window = s.between(2, 3);
    const PoolGeometry g{
        PoolMode::max, {window, window}, {2, 2}, {s.between(0, 1), s.between(0, 1)}};
    const Dims sizes =
        i == 0 ? Dims{2, 64, 112, 112}
               : Dims{s.between(1, 3), s.pick({8, 24}), s.between(3, 12), s.between(3, 12)};
    const Dims pooled = pool_output_sizes(sizes, g, s.one_in(2));
    const DataType type = s.floating();
    const auto vector = [&] { return Tensor::packed(f32, {sizes[1]}); };
    const int largest = s.pick({4, 200});  // with many ties, or few
    expect_matches_reference(
        {PoolWinners{s.fast_layout(type, sizes), s.maybe(vector()), s.fast_layout(type, pooled),
                     s.maybe(s.fast_layout(u8, pooled)), g},
         {{"*", integers(-largest, largest)}},
         0});
    expect_matches_reference(
        {NormalizedPoolBackward{s.fast_layout(type, sizes), s.fast_layout(type, pooled),
                                s.fast_layout(u8, pooled), vector(), vector(), vector(), vector(),
                                s.fast_layout(type, sizes), 1e-3F, s.maybe(vector()), g},
         {{"variance", verify::uniform(0.5, 2)},
          {"indices", listed({0, 3, 0, 1, 8, 2, 4, 5, 7, 6, 3})}}});
  }
}

TEST(NormalizedPoolReference, GivesTheGradientsOfItsParts) {
  const PoolGeometry g{PoolMode::max, {3, 3}, {2, 2}, {1, 1}};
  const Tensor x = Tensor::packed(f32, {2, 8, 5, 6});
  const Tensor y = Tensor::packed(f32, {2, 8, 3, 3}), dy = Tensor::like(y),
               winners = Tensor::like(y);
  const auto vector = [] { return Tensor::packed(f32, {8}); };
  const Tensor mean = vector(), variance = vector(), scale = vector(), shift = vector();
  const Tensor dscale = vector(), dshift = vector(), indices = Tensor::like(y, u8);
  const Tensor normalized = Tensor::like(x), spread = Tensor::like(x), dx = Tensor::like(x);
  const Tensor mask = Tensor::packed(u8, {2, 1, 5, 6}),
               pooled_mask = Tensor::packed(u8, {2, 1, 3, 3});
  const auto run = [&](const std::vector<Problem>& problems) {
    Values values;
    std::mt19937_64 random(1);
    for (const Tensor& input : {x, dy, scale, shift}) {
      for (double& value : values[input]) value = verify::uniform(-4, 4)(0, random);
    }
    run_reference(Moments{x, mean, variance}, values);
    for (const Problem& problem : problems) {
      problem.validate();
      run_reference(problem, values);
    }
    return values;
  };
  Values parts =
      run({BatchNormForward{
               x, mean, variance, normalized, 0, scale, shift, {}, Activation::relu6, mask},
           PoolForward{normalized, y, indices, g}, PoolBackward{dy, indices, spread, g},
           BatchNormSums{x, spread, mean, variance, dscale, dshift, 0, mask},
           BatchNormBackward{x, spread, mean, variance, dscale, dshift, dx, 0, scale, mask}});
  const Tensor gated = Tensor::like(y);
  Values fused = run(
      {PoolWinners{x, scale, winners, indices, g},
       BatchNormForward{
           winners, mean, variance, y, 0, scale, shift, {}, Activation::relu6, pooled_mask},
       BatchNormSums{winners, dy, mean, variance, dscale, dshift, 0, pooled_mask, gated},
       NormalizedPoolBackward{x, gated, indices, mean, variance, dscale, dshift, dx, 0, scale, g}});
  EXPECT_LT(std::ranges::min(fused[scale]), 0);
  for (const Tensor& output : {y, dscale, dshift, dx}) {
    for (size_t i = 0; i < parts[output].size(); ++i)
      EXPECT_NEAR(fused[output][i], parts[output][i], 1e-6);
  }
}

}  // namespace
}  // namespace cortado::test
