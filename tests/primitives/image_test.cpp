#include "cortado/image.hpp"

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using Image = OnEachDevice;
CORTADO_ON_EACH_DEVICE(Image);

TEST_P(Image, CropsPadsAndMirrors) {
  const ImageTransform problem{.x = Tensor::packed(DataType::u8, {2, 1, 2, 3}),
                               .y = Tensor::channels_last(DataType::f32, {2, 1, 2, 2}),
                               .placements = Tensor::packed(DataType::i32, {2, 3}),
                               .mean = Tensor::packed(DataType::f32, {1}),
                               .scale = Tensor::packed(DataType::f32, {1})};
  expect_values({problem,
                 {{"x", verify::listed({1, 2, 3, 4, 5, 6})},
                  {"placements", verify::listed({0, 1, 1, 1, -1, 0})},
                  {"mean", verify::listed({1})},
                  {"scale", verify::listed({2})}}},
                device(), "y", {4, 2, 10, 8, -2, 6, -2, -2});
}

TEST_P(Image, MatchesReference) {
  for (uint64_t seed = 0; seed < 80; ++seed) {
    Sampler draw(seed);
    const bool fast = seed % 2 == 0;
    const Dims x = {draw.between(1, 9), draw.between(1, 5), draw.between(1, 20),
                    draw.between(1, 20)};
    const bool indexed = seed % 3 == 0;
    const Dims y = {indexed ? draw.between(1, 9) : x[0], x[1], draw.between(1, 20),
                    draw.between(1, 20)};
    const Dims mean = draw.one_in(2) ? Dims{x[1]} : Dims{x[1], x[2], x[3]};
    const ImageTransform problem{
        .x = draw.any_layout(fast || draw.one_in(2) ? DataType::u8 : DataType::f32, x),
        .y = fast ? Tensor::channels_last(draw.floating(), y) : draw.any_layout(draw.floating(), y),
        .placements = draw.maybe(Tensor::packed(DataType::i32, {y[0], 3})),
        .mean = draw.maybe(Tensor::packed(DataType::f32, mean)),
        .scale = draw.maybe(Tensor::packed(DataType::f32, {x[1]})),
        .indices = indexed ? Tensor::packed(DataType::i32, {y[0]}) : Tensor()};
    verify::Case test_case{.problem = problem, .seed = seed};
    if (problem.placements) test_case.fillers["placements"] = verify::integers(-6, 6, 0.6);
    if (indexed) test_case.fillers["indices"] = verify::integers(-1, 9, 1);
    expect_matches_reference(test_case);
  }
}

TEST(ImageTransform, RefusesOperandsThatDoNotFit) {
  const Tensor x = Tensor::packed(DataType::u8, {2, 3, 4, 4});
  const Tensor y = Tensor::packed(DataType::f32, {2, 3, 2, 2});
  expect_invalid(ImageTransform{.x = x, .y = y.slice(1, 0, 1)}, "images and channels");
  expect_invalid(ImageTransform{.x = x, .y = y, .mean = Tensor::packed(DataType::f32, {3, 2, 2})},
                 "mean");
}

}  // namespace
}  // namespace cortado::test
