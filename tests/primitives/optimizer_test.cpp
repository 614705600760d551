#include "cortado/optimizer.hpp"

#include <cmath>

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::listed;
using verify::uniform;

Update update_of(int64_t length, UpdateRule rule, std::vector<UpdateSegment> segments) {
  const auto vector = [&] { return Tensor::packed(f32, {length}); };
  return {.weights = vector(),
          .gradients = vector(),
          .history = vector(),
          .history2 = vector(),
          .rate = Tensor::packed(f32, {1}),
          .step = Tensor::packed(i32, {1}),
          .segments = std::move(segments),
          .rule = rule};
}

using Optimizer = OnEachDevice;
CORTADO_ON_EACH_DEVICE(Optimizer);

TEST_P(Optimizer, MatchesReference) {
  Sampler s(1);
  for (int i = 0; i < 54; ++i) {
    std::vector<UpdateSegment> segments;
    int64_t end = 0;
    for (int64_t n = s.between(1, 4); n > 0; --n) {
      segments.push_back({(end + 7) / 8 * 8 + s.pick({0, 8}), s.pick({0, 1, 10, 2048, 4099}),
                          s.pick({1.0F, 2.0F, 0.0F}), s.pick({1.0F, 0.0F})});
      if (i == 7 || i == 8) segments.back().count = 70001;
      end = segments.back().offset + segments.back().count;
    }
    Update p = update_of(end + s.between(0, 3), static_cast<UpdateRule>(i % 9), segments);
    p.rounded = s.maybe(Tensor::like(p.weights, s.pick({f16, bf16})));
    p.gradient_scale = s.maybe(Tensor::packed(f32, {1}));
    p.skip = Tensor::packed(i32, {1});
    p.momentum = s.pick({0.9F, 0.0F});
    p.delta = 1e-2F;
    p.decay = 0.1F;
    p.trust = 0.5F;
    p.l1 = s.one_in(3);
    if (s.one_in(4)) p.gradients.buffer_alignment = 4;
    expect_matches_reference({p,
                              {{"history", uniform(0, 1)},
                               {"history2", uniform(0, 1)},
                               {"rate", listed({0.25})},
                               {"step", listed({s.pick({0.0, 3.0, 1e5})})},
                               {"skip", listed({i % 11 == 10 ? 1.0 : 0.0})}}});
  }
}

// From w = 4, g = 2 and rate 1/2, with both momenta 3/4, worked by hand.
TEST_P(Optimizer, FollowsEachRule) {
  struct Row {
    UpdateRule rule;
    double history, delta, decay, weight;
  };
  using enum UpdateRule;
  for (const Row& row : {Row{sgd, 4, 0, 0.5, -1},
                         {nesterov, 4, 0, 0, 0},
                         {adagrad, 5, 1, 0, 3.75},
                         {rmsprop, 4, 0, 0, 3.5},
                         {adadelta, 4, 0, 0, 4},
                         {adam, 0, 1, 0, 3.75},
                         {adamw, 0, 2, 0.5, 2.75},
                         {lars, 0, 0, 0.5, 3},
                         {lamb, 0, 2, 0.5, 2}}) {
    Update p = update_of(1, row.rule, {{0, 1}});
    p.momentum = p.momentum2 = 0.75F;
    p.delta = row.delta;
    p.decay = row.decay;
    p.trust = 0.5F;
    const verify::Case c{p,
                         {{"*", listed({0})},
                          {"weights", listed({4})},
                          {"gradients", listed({2})},
                          {"history", listed({row.history})},
                          {"rate", listed({0.5})},
                          {"step", listed({0})}}};
    EXPECT_EQ(verify::Trial(c, device()).expected("weights")[0], row.weight)
        << c.problem.to_string();
    expect_matches_reference(c);
  }
}

TEST(OptimizerChecks, NameTheFault) {
  expect_invalid(update_of(16, UpdateRule::sgd, {{4, 4}}), "multiple of 8");
  expect_invalid(update_of(16, UpdateRule::sgd, {{8, 9}}), "within the 16 weights");
  expect_invalid(update_of(16, UpdateRule::sgd, {{8, 1}, {0, 9}}), "overlaps");
  Update adam = update_of(16, UpdateRule::adam, {});
  adam.history2 = {};
  expect_invalid(adam, "history2");
}

}  // namespace
}  // namespace cortado::test
