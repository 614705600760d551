#include "cortado/softmax.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::integers;
using verify::listed;
using verify::uniform;

using Softmax = OnEachDevice;
CORTADO_ON_EACH_DEVICE(Softmax);

TEST_P(Softmax, MatchesReference) {
  Sampler s(1);
  for (int i = 0; i < 60; ++i) {
    Dims sizes = s.sizes(s.between(1, 4), 4);
    int64_t axis = s.between(0, std::ssize(sizes) - 1);
    sizes[axis] = s.pick({1, 2, 10, 33, 130, 1000});
    if (i == 0) sizes = {70000, 2}, axis = 1;
    if (i == 1) sizes = {2, 3, 9000}, axis = 1;
    Dims positions = sizes;
    positions[axis] = 1;
    const auto like = [&] { return s.any_layout(s.floating(), sizes); };
    const auto per_position = [&] { return s.any_layout(f32, positions); };
    const auto scores = s.pick({uniform(-4, 4), uniform(200, 210), uniform(-300, -290)});
    const auto labels = integers(-1, sizes[axis]);
    const CrossEntropySettings settings{
        axis, s.one_in(2) ? std::optional<int64_t>(1) : std::nullopt, s.pick({0.0F, 0.1F})};
    expect_matches_reference({SoftmaxForward{like(), like(), axis, s.one_in(2)}, {{"x", scores}}});
    expect_matches_reference({SoftmaxBackward{like(), like(), like(), axis, s.one_in(2)}});
    expect_matches_reference({CrossEntropyForward{like(), per_position(), per_position(), settings},
                              {{"x", scores}, {"labels", labels}}});
    expect_matches_reference(
        {CrossEntropyBackward{like(), per_position(), s.maybe(Tensor::packed(f32, {1})), like(),
                              settings, 0.5F},
         {{"x", scores}, {"labels", labels}}});
  }
}

TEST_P(Softmax, LossesMatchReferenceOnEveryPixelOfAnImage) {
  for (const auto& [type, classes, smoothing] : {std::tuple{DataType::bf16, 8, 0.0F},
                                                 {f32, 21, 0.1F},
                                                 {DataType::f16, 1, 0.0F},
                                                 {f32, 40, 0.0F}}) {
    const Tensor x = Tensor::channels_last(type, {2, classes, 51, 47});
    const Tensor labels = Tensor::packed(f32, {2, 1, 51, 47});
    const CrossEntropySettings settings{1, 2, smoothing};
    const std::map<std::string, verify::Filler> fillers = {{"x", uniform(90, 98)},
                                                           {"labels", integers(-1, classes)}};
    expect_matches_reference(
        {CrossEntropyForward{x, labels, Tensor::like(labels), settings}, fillers});
    expect_matches_reference(
        {CrossEntropyBackward{x, labels, Tensor::packed(f32, {1}), Tensor::like(x), settings, 0.5F},
         fillers});
  }
}

TEST_P(Softmax, MatchesReferenceOnLongRows) {
  Sampler s(2);
  for (const int64_t length : {128, 131, 1000, 8801, 50257, 130001}) {
    const Dims sizes = {length > 10000 ? 2 : 11, length};
    const auto like = [&] { return Tensor::packed(s.floating(), sizes); };
    for (const bool log : {false, true}) {
      expect_matches_reference({SoftmaxForward{like(), like(), 1, log}, {{"x", uniform(92, 108)}}});
      expect_matches_reference({SoftmaxBackward{like(), like(), like(), 1, log}});
    }
  }
}

TEST_P(Softmax, MaskedScoresGiveExactZeros) {
  const Tensor x = Tensor::packed(f32, {3, 4096});
  std::vector<double> scores(x.count(), -HUGE_VAL);
  std::vector<double> expected(x.count());
  scores[7] = scores[4000] = 0;
  expected[7] = expected[4000] = 0.5;
  scores.back() = NAN;  // the middle row is all -inf, and the last all NaN
  std::fill(expected.end() - 4096, expected.end(), NAN);
  expect_values({SoftmaxForward{x, Tensor::like(x)}, {{"x", listed(scores)}}}, device(), "y",
                expected);
}

TEST_P(Softmax, LossesAreCappedAndBadLabelsScoreNothing) {
  const Tensor labels = Tensor::packed(f32, {6, 1});
  expect_values({CrossEntropyForward{Tensor::packed(f32, {6, 2}), labels, Tensor::like(labels)},
                 {{"x", listed({0, -1000})}, {"labels", listed({1.9, -0.5, 2, 1456, NAN, -1e30})}}},
                device(), "losses", {-std::log(double{FLT_MIN}), 0, 0, 0, 0, 0});
}

TEST(SoftmaxReference, HasTheNumericGradients) {
  const Tensor x = Tensor::packed(f32, {2, 4, 2});
  const Tensor y = Tensor::like(x), dy = Tensor::like(x), dx = Tensor::like(x);
  for (const bool log : {false, true}) {
    expect_numeric_gradient(
        {{SoftmaxForward{x, y, 1, log}}, {SoftmaxBackward{y, dy, dx, 1, log}}, x, y, dy, dx});
  }
  const Tensor labels = Tensor::packed(f32, {2, 1, 2});
  const Tensor losses = Tensor::like(labels), weights = Tensor::like(labels);
  const CrossEntropySettings settings{.ignore = 2, .smoothing = 0.2F};
  expect_numeric_gradient({{CrossEntropyForward{x, labels, losses, settings}},
                           {CrossEntropyBackward{x, labels, {}, dx, settings, 3}},
                           x,
                           losses,
                           weights,
                           dx,
                           {{labels, {0, 3, 2, 1}}, {weights, {3, 3, 3, 3}}}});
}

TEST(SoftmaxChecks, NameTheFault) {
  const Tensor x = Tensor::packed(f32, {2, 3});
  expect_invalid(SoftmaxForward{x, Tensor::like(x), 2}, "axis is 2");
  expect_invalid(CrossEntropyForward{x, Tensor::like(x), Tensor::like(x)}, "labels");
}

}  // namespace
}  // namespace cortado::test
