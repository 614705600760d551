#include "cortado/group_norm.hpp"

#include <algorithm>
#include <cmath>

#include "ops/group_norm/adding.hpp"
#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::listed;
using verify::uniform;

// With every optional tensor.
GroupNormForward forward_of(const Tensor& x, int64_t groups) {
  const Tensor channels = Tensor::packed(f32, {x.sizes[1]});
  const Tensor statistics = Tensor::packed(f32, {x.sizes[0], groups});
  return {.x = x,
          .y = Tensor::like(x),
          .groups = groups,
          .scale = channels,
          .shift = Tensor::like(channels),
          .mean = statistics,
          .inverse_deviation = Tensor::like(statistics)};
}

GroupNormBackward backward_of(const GroupNormForward& p) {
  const Tensor channels = Tensor::packed(f32, {p.x.sizes[1]});
  return {.x = p.x,
          .dy = Tensor::like(p.x),
          .dx = Tensor::like(p.x),
          .mean = p.centred ? p.mean : Tensor{},
          .inverse_deviation = p.inverse_deviation,
          .scale = p.scale,
          .dscale = channels,
          .dshift = Tensor::like(channels)};
}

class GroupNorm : public OnEachDevice {
 protected:
  // Drops and rearranges the small tensors at random.
  void expect_both_passes_match(Sampler& s, const Tensor& x, int64_t groups) const {
    GroupNormForward p = forward_of(x, groups);
    p.centred = !s.one_in(4);
    p.epsilon = 0.1F;
    p.mean = s.any_layout(f32, p.mean.sizes);
    GroupNormBackward b = backward_of(p);
    b.beta = s.pick({0.0F, 0.5F});
    for (Tensor* optional : {&p.scale, &p.shift, &p.mean, &b.scale, &b.dscale, &b.dshift}) {
      if (s.one_in(4)) *optional = {};
    }
    expect_matches_reference({p, {{"x", uniform(-1, 3)}}});
    expect_matches_reference({b});
  }
};
CORTADO_ON_EACH_DEVICE(GroupNorm);

TEST_P(GroupNorm, MatchesReferenceInAnyLayout) {
  Sampler s(1);
  for (int i = 0; i < 40; ++i) {
    const int64_t groups = s.between(1, 4);
    Dims sizes = s.sizes(s.between(2, 5), 5);
    sizes[1] = groups * s.pick({1, 3, 40});
    expect_both_passes_match(s, s.any_layout(s.floating(), sizes), groups);
  }
}

TEST_P(GroupNorm, MatchesReferenceOnRows) {
  Sampler s(2);
  for (const int64_t length : {8, 24, 64, 96, 200, 768, 12288, 1032, 4096, 8200, 16384}) {
    for (const DataType type : {f32, s.pick({f16, bf16})}) {
      const int64_t rows = length == 200 ? 2500 : s.between(1, 20);
      expect_both_passes_match(s, s.fast_layout(type, {rows, length}), 1);
    }
  }
}

TEST_P(GroupNorm, MatchesReferenceOnImages) {
  Sampler s(3);
  const std::pair<Dims, int64_t> shapes[] = {
      {{2, 64, 28, 28}, 32}, {{3, 80, 6, 12}, 8},  {{2, 24, 40}, 24},     {{1, 8, 100, 100}, 1},
      {{700, 16, 2, 4}, 2},  {{2, 6, 4, 4, 4}, 3}, {{2, 512, 3, 8}, 512}, {{0, 8, 8}, 2}};
  for (const auto& [sizes, groups] : shapes) {
    expect_both_passes_match(s, Tensor::packed(s.floating(), sizes), groups);
    expect_both_passes_match(s, Tensor::channels_last(s.floating(), sizes), groups);
  }
}

// The mean's own rounding is 2^-11, and the deviation is 0.58.
TEST_P(GroupNorm, KeepsTheVarianceAtALargeMean) {
  for (const Tensor& x : {Tensor::packed(f32, {4, 1024}), Tensor::packed(f32, {2, 8, 32, 32}),
                          Tensor::channels_last(f32, {2, 8, 32, 32})}) {
    expect_matches_reference({forward_of(x, 1), {{"x", uniform(9999, 10001)}}, 1e-3});
  }
}

TEST_P(GroupNorm, KeepsNaNInItsGroup) {
  const Tensor x = Tensor::packed(f32, {1, 2, 8});
  std::vector<double> values(16, 100), expected(16, 0);
  values[12] = NAN;
  std::fill(expected.begin() + 8, expected.end(), NAN);
  expect_values({GroupNormForward{x, Tensor::like(x), 2}, {{"x", listed(values)}}}, device(), "y",
                expected);
}

using LargeGroupNorm = GroupNorm;
CORTADO_ON_GPU(LargeGroupNorm);

// The first has more blocks than fit at once, and the second a slab that overflows all shared
// memory.
TEST_P(LargeGroupNorm, MatchesReference) {
  Sampler s(4);
  expect_both_passes_match(s, Tensor::channels_last(f32, {40, 64, 56, 56}), 32);
  const GroupNormForward p = forward_of(Tensor::channels_last(f32, {1, 32, 512, 512}), 32);
  expect_matches_reference({p, {{"x", uniform(-1, 3)}}});
  expect_matches_reference({backward_of(p)});
}

// Each block goes down several rows, and the last rows fill no block.
TEST_P(LargeGroupNorm, MatchesReferenceOnManyRows) {
  for (const Tensor& x : {Tensor::packed(bf16, {9001, 384}), Tensor::packed(f16, {2301, 1000}),
                          Tensor::packed(f32, {1201, 1024}), Tensor::packed(bf16, {301, 8200})}) {
    const AddingNormBackward p{backward_of(forward_of(x, 1)), Tensor::like(x)};
    std::map<std::string, int> ran;
    for (const std::string& fault : verify::check_all_engines({p}, device(), &ran, false))
      ADD_FAILURE() << fault;
    EXPECT_EQ(ran["rows"], 1);
  }
}

TEST(GroupNormReference, HasTheNumericGradients) {
  for (const bool centred : {true, false}) {
    GroupNormForward p = forward_of(Tensor::packed(f32, {2, 4, 3}), 2);
    p.centred = centred;
    const GroupNormBackward b = backward_of(p);
    for (const auto& [x, dx] : {std::pair{p.x, b.dx}, {p.scale, b.dscale}, {p.shift, b.dshift}}) {
      expect_numeric_gradient({{p}, {b}, x, p.y, b.dy, dx});
    }
  }
}

TEST(GroupNormChecks, NameTheFault) {
  const Tensor x = Tensor::packed(f32, {2, 6});
  expect_invalid(GroupNormForward{x, Tensor::like(x), 4}, "6 channels of x do not divide into 4");
  expect_invalid(GroupNormForward{x, x}, "overlaps");
  expect_invalid(GroupNormBackward{x, x, Tensor::like(x)}, "inverse_deviation");
}

}  // namespace
}  // namespace cortado::test
