// The tensor-core engines with the graph's extra work in their epilogues, and on problems that keep
// every block busy for many tiles.
#include "ops/conv/fused.hpp"

#include <algorithm>

#include "ops/norm/mask.hpp"
#include "primitives/conv/random_problems.hpp"
#include "support/sampler.hpp"

namespace cortado::test {
namespace {

Tensor vector_for(const Tensor& image) { return Tensor::packed(DataType::f32, {image.sizes[1]}); }

// Small integers, so that the stored result is exact and only the sums are rounded.
verify::Case with_extras(const Problem& plain, Sampler& sampler) {
  verify::Case result{plain, {{"*", verify::integers(-2, 2)}}, 1e-5};
  if (const auto* conv = plain.as<ConvForward>()) {
    FusedConvForward fused{*conv};
    if (!conv->addend && conv->beta == 0 && !sampler.one_in(3)) {
      fused.mean = vector_for(conv->y);
      fused.variance = vector_for(conv->y);
    }
    if (!fused.mean || sampler.one_in(4)) fused.mask = mask_for(conv->y);
    if (conv->addend && sampler.one_in(2)) fused.addend_scale = vector_for(conv->y);
    result.problem = fused;
  } else if (const auto* gradient = plain.as<ConvBackwardData>()) {
    const Tensor& dx = gradient->dx;
    FusedConvBackwardData fused{*gradient, sampler.maybe(mask_for(dx))};
    if (!fused.mask || !sampler.one_in(4)) fused.dshift = vector_for(dx);
    if (fused.dshift && !sampler.one_in(4)) {
      fused.x = sampler.fast_layout(dx.type, dx.sizes);
      fused.mean = vector_for(dx);
      fused.variance = vector_for(dx);
      fused.dscale = vector_for(dx);
      result.fillers["variance"] = verify::uniform(0.5, 2);
    }
    result.problem = fused;
  }
  return result;
}

class TensorCoreConv : public OnEachDevice {
 protected:
  // Whether it is one of the engines that are meant for this card.
  bool is_native(const std::string& engine) const {
    return engine.starts_with(device().architecture == 90 ? "sm90" : "sm80");
  }
  // The type itself, unless the card's tensor cores lack it.
  DataType usable(DataType type) const { return device().architecture < 80 ? DataType::f16 : type; }

  // The number of runs of native engines.
  int check(const verify::Case& test_case, const Device& on) const {
    std::map<std::string, int> ran;
    for (const std::string& fault : verify::check_all_engines(test_case, on, &ran, false)) {
      ADD_FAILURE() << fault;
    }
    int runs = 0;
    for (const auto& [engine, count] : ran) runs += is_native(engine) ? count : 0;
    return runs;
  }

  void check_random(uint64_t first_seed, const Device& on) const {
    int runs = 0;
    for (uint64_t seed = first_seed; seed < first_seed + 250; ++seed) {
      const Problem plain = random_conv_case(seed, 4e7).problem;
      const std::vector<Choice> choices = list_choices(plain, on);
      const bool accepted = std::ranges::any_of(choices, [&](const Choice& choice) {
        return is_native(choice.engine) && choice.declined.empty();
      });
      if (!accepted || ConvTask::of(plain)->target().sizes[1] % 8 != 0) continue;
      Sampler sampler(seed);
      runs += check(with_extras(plain, sampler), on);
    }
    EXPECT_GT(runs, 100);
  }

  // With few multiprocessors, small problems wrap the rings many times.
  Device small_card(int processors) const {
    Device card = device();
    card.processors = processors;
    return card;
  }
};
CORTADO_ON_GPU(TensorCoreConv);

TEST_P(TensorCoreConv, RandomExtras) { check_random(10000, device()); }
TEST_P(TensorCoreConv, RandomExtrasOnThreeProcessors) { check_random(20000, small_card(3)); }
TEST_P(TensorCoreConv, RandomExtrasOnSixProcessors) { check_random(30000, small_card(6)); }

TEST_P(TensorCoreConv, PlainOnTwoProcessors) {
  int runs = 0;
  const uint64_t end = device().architecture < 80 ? 40300 : 40200;  // only a third are f16
  for (uint64_t seed = 40000; seed < end; ++seed)
    runs += check(random_conv_case(seed, 4e7), small_card(2));
  EXPECT_GT(runs, 100);
}

TEST_P(TensorCoreConv, SecondProducts) {
  Sampler s(5);
  for (int i = 0; i < 60; ++i) {
    const DataType type = usable(s.floating());
    const int64_t images = s.between(1, 4);
    const int64_t side = s.between(3, 20);
    const auto image = [&] { return s.fast_layout(type, {images, 8 * s.between(1, 24), side, 9}); };
    const auto filter = [&](const Tensor& y, const Tensor& x) {
      return Tensor::channels_last(type, {y.sizes[1], x.sizes[1], 1, 1});
    };
    const Tensor first = image();
    const Tensor second = image();
    const Tensor result = image();
    const Tensor bias = s.maybe(vector_for(result));
    const Tensor addend = s.maybe(Tensor::like(result));
    verify::Case test_case = with_extras(
        i % 2 == 0 ? Problem(ConvForward{
                         first, filter(result, first), result, {}, Math::tf32, 1, 0, bias, addend})
                   : Problem(ConvBackwardData{
                         first, filter(first, result), result, {}, Math::tf32, 1, 0, bias, addend}),
        s);
    if (auto* forward = test_case.problem.as<FusedConvForward>()) {
      forward->second = {second, filter(result, second)};
    } else {
      test_case.problem.as<FusedConvBackwardData>()->second = {second, filter(second, result)};
    }
    EXPECT_GT(check(test_case, small_card(4)), 0) << test_case.problem.to_string();
  }
}

TEST_P(TensorCoreConv, StridedSecondProducts) {
  Sampler s(6);
  for (int i = 0; i < 90; ++i) {
    const DataType type = usable(s.floating());
    Dims sizes = {s.between(1, 4), 8 * s.between(1, 24)};
    Dims stride;
    for (int axis = i % 3; axis >= 0; --axis) {
      sizes.push_back(s.between(1, 13));
      stride.push_back(s.between(1, 3));
    }
    const Tensor dx = s.fast_layout(type, sizes);
    const auto gradient = [&](int64_t side, const Dims& by) {
      Dims filter = {8 * s.between(1, 20), sizes[1]};
      filter.resize(sizes.size(), side);
      const ConvGeometry geometry{.stride = by, .pad = Dims(stride.size(), side / 2)};
      return ConvBackwardData{s.fast_layout(type, conv_output_sizes(sizes, filter, geometry)),
                              Tensor::channels_last(type, filter), dx, geometry, Math::tf32};
    };
    const ConvBackwardData second = gradient(1, stride);
    verify::Case test_case =
        with_extras(s.one_in(2) ? gradient(1, {}) : gradient(s.pick({1, 3}), stride), s);
    test_case.problem.as<FusedConvBackwardData>()->second = {second.dy, second.w, stride};
    EXPECT_GT(check(test_case, small_card(4)), 0) << test_case.problem.to_string();
  }
}

TEST_P(TensorCoreConv, WeightGradientsSumDy) {
  Sampler s(7);
  for (int i = 0; i < 30; ++i) {
    const DataType type = usable(s.floating());
    const int64_t groups = s.pick({1, 1, 2});
    const int64_t side = s.pick({1, 1, 3});
    const Tensor x = s.fast_layout(
        type, {s.between(2, 5), groups * 8 * s.between(1, 40 / side / groups), 15, 17});
    const Tensor dw = Tensor::channels_last(
        DataType::f32, {groups * 8 * s.between(1, 40 / groups), x.sizes[1] / groups, side, side});
    const ConvGeometry geometry{.groups = groups};
    const Tensor dy = s.fast_layout(type, conv_output_sizes(x.sizes, dw.sizes, geometry));
    const FusedConvBackwardFilter fused{{x, dy, dw, geometry, Math::tf32, s.pick({1.0F, 0.25F})},
                                        vector_for(dy)};
    EXPECT_GT(check({fused, {{"*", verify::integers(-2, 2)}}, 0}, device()), 0)
        << Problem(fused).to_string();
  }
}

TEST_P(TensorCoreConv, WeightGradientsNormalizeX) {
  Sampler s(8);
  for (int i = 0; i < 45; ++i) {
    const DataType type = usable(s.floating());
    const Dims sizes = {s.between(2, 9), 8 * s.between(1, i % 2 == 0 ? 16 : 40), 15, 17};
    const Tensor y = s.fast_layout(type, sizes);
    const Tensor dy =
        i % 2 == 0 ? Tensor{} : s.fast_layout(type, {sizes[0], 8 * s.between(1, 40), 15, 17});
    const int64_t filters = (dy ? dy : y).sizes[1];
    const BatchNormForward norm{s.fast_layout(type, sizes),
                                vector_for(y),
                                vector_for(y),
                                y,
                                0,
                                vector_for(y),
                                s.maybe(vector_for(y)),
                                {},
                                s.activation(),
                                s.maybe(mask_for(y))};
    const NormalizingConvBackwardFilter fused{
        norm,
        dy,
        Tensor::channels_last(DataType::f32, {filters, sizes[1], 1, 1}),
        i % 4 == 3 ? Tensor{} : Tensor::packed(DataType::f32, {filters}),
        0.5F,
        Math::tf32};
    const verify::Case test_case{
        fused, {{"*", verify::integers(-2, 2)}, {"variance", verify::listed({1, 4, 0.25})}}, 0};
    EXPECT_GT(check(test_case, i % 3 == 0 ? device() : small_card(30)) +
                  (dy ? 0 : check(test_case, small_card(2))),
              0)
        << Problem(fused).to_string();
  }
}

// Recomputing batch norm inside the weight gradient must change no bit. Half of these values lie
// midway between two TF32 numbers.
TEST_P(TensorCoreConv, NormalizingRoundsToTf32AsLoadingDoes) {
  if (device().architecture != 90) GTEST_SKIP() << "needs a Hopper GPU";
  const Tensor y = Tensor::channels_last(DataType::f32, {4, 32, 8, 8});
  const NormalizingConvBackwardFilter fused{
      .norm = {Tensor::like(y), vector_for(y), vector_for(y), y, 0},
      .dy = Tensor::like(y),
      .dw = Tensor::channels_last(DataType::f32, {32, 32, 1, 1}),
      .dshift = vector_for(y),
      .math = Math::tf32};
  const verify::Filler x = [](int64_t i, std::mt19937_64& /*random*/) {
    return 1 + static_cast<double>(i % 37) * 0x1p-11;
  };
  const auto gradient = [&](const Problem& problem) {
    verify::Case test_case{problem, {{"x", x}, {"dy", verify::listed({1, 0, 2})}}, 0x1p-11};
    if (problem.as<NormalizingConvBackwardFilter>() != nullptr)
      test_case.fillers.insert({{"mean", verify::listed({0})}, {"variance", verify::listed({1})}});
    verify::Trial trial(test_case, device());
    EXPECT_EQ(trial.run(Plan(problem, device(), {.engine = "sm90"})), "");
    return trial.result("dw");
  };
  EXPECT_EQ(gradient(fused), gradient(fused.gradient()));
}

// Cutting the operands down to TF32 would shrink these sums by 7e-4.
TEST_P(TensorCoreConv, WeightGradientsInTf32HaveNoBias) {
  if (device().architecture != 90) GTEST_SKIP() << "needs a Hopper GPU";
  const Tensor x = Tensor::channels_last(DataType::f32, {8, 32, 32, 32});
  const FusedConvBackwardFilter fused{
      {x, Tensor::like(x), Tensor::channels_last(x.type, {32, 32, 1, 1}), {}, Math::tf32},
      vector_for(x)};
  verify::Trial trial({fused, {{"*", verify::uniform(1, 2)}}, 5e-5}, device());
  EXPECT_EQ(trial.run(Plan(fused, device(), {.engine = "sm90"})), "");
}

// Ragged tiles leave gaps between a warp's rows.
TEST_P(TensorCoreConv, StemsTakeStatisticsAndMasks) {
  Sampler s(9);
  for (int i = 0; i < 24; ++i) {
    const DataType type = usable(s.floating());
    const int64_t side = s.pick({3, 5, 7}), stride = s.between(1, 2);
    const ConvGeometry geometry{.stride = {stride, stride}, .pad = {side / 2, side / 2}};
    const Tensor x = Tensor::channels_last(
        type, {s.between(1, 5), s.between(1, 4), s.between(7, 45), s.between(7, 45)});
    const Tensor w = Tensor::channels_last(type, {8 * s.between(1, 11), x.sizes[1], side, side});
    const Tensor y = s.fast_layout(type, conv_output_sizes(x.sizes, w.sizes, geometry));
    const verify::Case test_case =
        with_extras(ConvForward{.x = x,
                                .w = w,
                                .y = y,
                                .geometry = geometry,
                                .math = Math::tf32,
                                .bias = s.maybe(vector_for(y)),
                                .addend = s.one_in(3) ? Tensor::like(y) : Tensor(),
                                .activation = s.activation()},
                    s);
    const Device card = small_card(s.pick({1, 40}));
    EXPECT_EQ(verify::Trial(test_case, card)
                  .run(Plan(test_case.problem, card, {.engine = "direct:stem"})),
              "")
        << test_case.problem.to_string();
  }
}

// y is 2048 + 2i for i in -1..1, which f16 holds exactly. Plain FP32 sums of squares would be out
// by more than the variance itself.
TEST_P(TensorCoreConv, StatisticsSurviveALargeMean) {
  for (const DataType type : {DataType::f16, usable(DataType::f32)}) {
    const Tensor y = Tensor::channels_last(type, {16, 64, 30, 30});
    const FusedConvForward fused{{.x = Tensor::channels_last(type, {16, 8, 30, 30}),
                                  .w = Tensor::channels_last(type, {64, 8, 1, 1}),
                                  .y = y,
                                  .math = Math::tf32,
                                  .bias = vector_for(y)},
                                 vector_for(y),
                                 vector_for(y)};
    const verify::Case test_case{fused,
                                 {{"x", verify::integers(-1, 1)},
                                  {"w", verify::listed({2, 0, 0, 0, 0, 0, 0, 0})},
                                  {"bias", verify::listed({2048})}},
                                 1e-5};
    EXPECT_GT(check(test_case, small_card(2)), 1);
  }
}

TEST(FusedConv, ReferenceMasksAndSums) {
  const Tensor dx = Tensor::channels_last(DataType::bf16, {1, 8, 1, 2});
  const FusedConvBackwardData fused{
      .conv = {Tensor::like(dx), Tensor::channels_last(DataType::bf16, {8, 8, 1, 1}), dx},
      .mask = mask_for(dx),
      .dshift = vector_for(dx)};
  verify::Trial trial(
      {fused, {{"*", verify::listed({1})}, {"mask", verify::listed({0b11, 0b110})}}},
      Device::cpu());
  EXPECT_EQ(trial.expected("dshift"), (std::vector<double>{8, 16, 8, 0, 0, 0, 0, 0}));
  const std::string line = Problem(fused).to_string();
  EXPECT_EQ(Problem::parse(line).to_string(), line);
}

}  // namespace
}  // namespace cortado::test
