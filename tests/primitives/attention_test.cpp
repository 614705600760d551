#include "cortado/attention.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::integers;
using verify::listed;
using verify::uniform;
using Fillers = std::map<std::string, verify::Filler>;

struct Sizes {
  int64_t batch, heads, key_heads, queries, keys, head_size;
  int64_t value_size = head_size;
};

// `make` gives each of q, k, v, y and their gradients.
AttentionBackward backward_of(const Sizes& s, const AttentionSettings& settings,
                              const std::function<Tensor(const Dims&)>& make) {
  const Dims q = {s.batch, s.heads, s.queries, s.head_size};
  const Dims k = {s.batch, s.key_heads, s.keys, s.head_size};
  const Dims v = {s.batch, s.key_heads, s.keys, s.value_size};
  const Dims y = {s.batch, s.heads, s.queries, s.value_size};
  const Tensor log_sums = Tensor::packed(f32, {s.batch, s.heads, s.queries});
  return {make(q), make(k), make(v), make(y), log_sums,
          make(y), make(q), make(k), make(v), settings};
}

AttentionBackward packed(DataType type, const Sizes& s, const AttentionSettings& settings = {}) {
  return backward_of(s, settings, [=](const Dims& sizes) { return Tensor::packed(type, sizes); });
}

AttentionForward forward_of(const AttentionBackward& p) {
  return {p.q, p.k, p.v, p.y, p.log_sums, p.settings};
}

// Any subset of the masks and dropout, and values for them.
AttentionSettings any_settings(Sampler& s, const Sizes& sizes, DataType type, Fillers& fillers) {
  AttentionSettings settings{
      .scale = s.pick({0.0F, 0.0F, 0.2F}),
      .causal = s.pick({Causal::none, Causal::top_left, Causal::bottom_right})};
  if (s.one_in(3)) {
    settings.query_lengths = s.any_layout(s.pick({i32, f32}), {sizes.batch});
    fillers["query_lengths"] = integers(-1, sizes.queries + 2);
  }
  if (s.one_in(3)) {
    settings.key_lengths = s.any_layout(s.pick({i32, f32}), {sizes.batch});
    fillers["key_lengths"] = integers(-1, sizes.keys + 2);
  }
  if (s.one_in(3)) {
    Dims mask = {sizes.batch, sizes.heads, sizes.queries, sizes.keys};
    for (int64_t& size : mask) size = s.one_in(3) ? 1 : size;
    settings.mask = s.any_layout(s.pick({f32, type}), mask);
    fillers["mask"] = [](int64_t index, std::mt19937_64& random) {
      return random() % 4 == 0 ? -HUGE_VAL : uniform(-2, 2)(index, random);
    };
  }
  if (s.one_in(4)) {
    settings.dropout = 0.3F;
    settings.random_key = Tensor::packed(i32, {4});
    settings.salt = s.between(0, 99);
  }
  return settings;
}

class Attention : public OnEachDevice {
 protected:
  // Tensor cores take the probabilities and the scores' gradients rounded to the operands' type.
  void expect_both_directions_match(const AttentionBackward& p, Fillers fillers = {}) const {
    const bool rounds = device().is_cuda() && (p.q.type != f32 || p.settings.math == Math::tf32);
    // TF32 has f16's precision, but rounds the operands too.
    const double tolerance = !rounds           ? 2e-5
                             : p.q.type == f16 ? 1e-3
                             : p.q.type == f32 ? 2e-3
                                               : 8e-3;
    fillers["q"] = uniform(-4, 4);
    const verify::Case forward = {forward_of(p), fillers, tolerance};
    expect_matches_reference(forward);
    verify::Trial trial(forward, Device::cpu());
    for (const Operand& operand : forward.problem.operands()) {
      // With the true y, a query that sees one key has a dq that is all rounding error.
      if (operand.name != "y") fillers[operand.name] = listed(trial.expected(operand.name));
    }
    expect_matches_reference({p, fillers, tolerance});
  }

  // With any masks, and in a layout that tensor cores take.
  void expect_any_settings_match(Sampler& s, const Sizes& sizes, DataType type) const {
    Fillers fillers;
    AttentionSettings settings = any_settings(s, sizes, type, fillers);
    settings.math = Math::tf32;
    // Heads side by side in a longer row, as one projection leaves them, or each on its own.
    const auto make = [&](const Dims& of) {
      if (s.one_in(2)) return Tensor::packed(type, of);
      return Tensor::packed(type, {of[0], of[2], of[1] + 1, of[3]})
          .transpose(1, 2)
          .slice(1, 1, of[1]);
    };
    expect_both_directions_match(backward_of(sizes, settings, make), fillers);
  }

  // Which probabilities dropout keeps. With equal scores and v the identity, y shows them.
  std::vector<double> kept(int64_t batch, int64_t queries, int64_t keys, float rate,
                           const std::vector<double>& key, int64_t salt = 0) const {
    const AttentionForward p =
        forward_of(packed(f32, {batch, 1, 1, queries, keys, 1, keys},
                          {.dropout = rate, .random_key = Tensor::packed(i32, {4}), .salt = salt}));
    const auto identity = [=](int64_t index, std::mt19937_64&) {
      return index / keys % keys == index % keys;
    };
    verify::Trial trial(
        {p, {{"q", listed({0})}, {"v", identity}, {"random_key", listed(key)}}, 1e-6}, device());
    EXPECT_EQ(trial.run(Plan(p, device())), "");
    std::vector<double> y = trial.result("y");
    for (double& value : y) value = std::round(value * keys * (1 - rate) * 1e4) / 1e4;
    return y;
  }
};
CORTADO_ON_EACH_DEVICE(Attention);

TEST_P(Attention, MatchesReferenceInAnyLayout) {
  Sampler s(1);
  for (int i = 0; i < 60; ++i) {
    const int64_t key_heads = s.between(1, 2);
    Sizes sizes{s.between(1, 3),        key_heads * s.between(1, 3), key_heads,
                s.pick({1, 5, 33, 70}), s.pick({1, 7, 32, 67}),      s.pick({1, 3, 20, 40}),
                s.pick({1, 4, 20, 33})};
    if (i == 0) sizes = {1, 2, 1, 35, 40, 300, 140};
    if (i == 1) sizes = {1, 1, 1, 35, 40, 10, 270};
    Fillers fillers;
    const AttentionSettings settings = any_settings(s, sizes, s.floating(), fillers);
    const auto make = [&](const Dims& of) { return s.any_layout(s.floating(), of); };
    expect_both_directions_match(backward_of(sizes, settings, make), fillers);
  }
}

TEST_P(Attention, TakesEmptyTensors) {
  expect_both_directions_match(packed(bf16, {2, 2, 1, 3, 0, 8}));
  expect_both_directions_match(packed(bf16, {2, 2, 1, 0, 3, 8}));
  expect_both_directions_match(packed(f32, {0, 2, 1, 3, 3, 8}));
}

TEST_P(Attention, QueriesThatSeeNothingGiveZeros) {
  for (const DataType type : {f32, bf16}) {
    const AttentionBackward p =
        packed(type, {1, 1, 1, 8, 8, 8}, {.mask = Tensor::packed(f32, {1, 1, 8, 8})});
    std::vector<double> mask(64), y(64);
    for (int i = 0; i < 64; ++i) {
      mask[i] = i / 8 < 4 && i % 8 < 4 ? 0 : -HUGE_VAL;
      y[i] = i / 8 < 4 ? 3 : 0;
    }
    expect_values({forward_of(p), {{"mask", listed(mask)}, {"k", listed({0})}, {"v", listed({3})}}},
                  device(), "y", y);
    expect_both_directions_match(p, {{"mask", listed(mask)}});
  }
}

TEST_P(Attention, NanReachesOnlyItsOwnQuery) {
  std::vector<double> q(16, 0), y(16, 3);
  q[9] = NAN;
  std::fill(y.begin() + 8, y.end(), NAN);
  for (const DataType type : {f32, f16}) {
    expect_values(
        {forward_of(packed(type, {1, 1, 1, 2, 4, 8})), {{"q", listed(q)}, {"v", listed({3})}}},
        device(), "y", y);
  }
}

// Each figure is held to six standard deviations of what independent draws would give.
TEST_P(Attention, DropoutIsLikeIndependentDraws) {
  constexpr int kSide = 32, kPlaces = kSide * kSide, kSamples = 1024;
  for (const float rate : {0.003F, 0.1F, 0.5F}) {
    std::vector<double> z = kept(kSamples, kSide, kSide, rate, {7, -1, 3, 2});
    ASSERT_TRUE(std::ranges::all_of(z, [](double value) { return value == 0 || value == 1; }));
    for (double& value : z) value = (value - (1 - rate)) / std::sqrt(rate * (1 - rate));
    const double deviation = 1 / std::sqrt(z.size());
    EXPECT_NEAR(std::accumulate(z.begin(), z.end(), 0.0) / z.size(), 0, 6 * deviation) << rate;
    if (rate < 0.1F) continue;  // pairs are too rare

    // Along a row, down a column, diagonally, and from block to block and sample to sample.
    for (const int distance : {1, 2, 3, 4, 8, 16, 31, 32, 33, 64, 128, 256, 264, 512, kPlaces}) {
      const double sum = std::inner_product(z.begin() + distance, z.end(), z.begin(), 0.0);
      EXPECT_NEAR(sum / z.size(), 0, 6 * deviation) << rate << ", " << distance;
    }
    // Any correlation within a sample would change the variance of its sum.
    double squares = 0;
    for (auto first = z.begin(); first != z.end(); first += kPlaces) {
      squares += std::pow(std::accumulate(first, first + kPlaces, 0.0), 2);
    }
    EXPECT_NEAR(squares / z.size(), 1, 6 * std::sqrt(2.0 / kSamples)) << rate;
  }
}

// The key's last word is the batch's first sample, so ranks that split a batch drop what one would.
TEST_P(Attention, DropoutFollowsTheKeyAndTheSalt) {
  const std::vector<double> all = kept(3, 5, 20, 0.5, {7, -1, 3, 0});
  EXPECT_EQ(kept(1, 5, 20, 0.5, {7, -1, 3, 2}), std::vector(all.begin() + 200, all.end()));
  EXPECT_NE(kept(3, 5, 20, 0.5, {8, -1, 3, 0}), all);
  EXPECT_NE(kept(3, 5, 20, 0.5, {7, -1, 4, 0}), all);
  EXPECT_NE(kept(3, 5, 20, 0.5, {7, -1, 3, 0}, 1), all);
}

// The log sum of such a row is the mask alone, so its gradients are rough in any precision.
TEST_P(Attention, AFiniteMaskOverAWholeRowLeavesGradientsFinite) {
  const AttentionBackward p =
      packed(bf16, {1, 1, 1, 64, 8, 8}, {.mask = Tensor::packed(f32, {1, 1, 64, 1})});
  const auto mask = [](int64_t query, std::mt19937_64&) { return -1e9 * (query + 1); };
  verify::Trial trial({p, {{"mask", mask}, {"log_sums", mask}}}, device());
  trial.run(Plan(p, device()));
  for (const char* gradient : {"dq", "dk", "dv"}) {
    EXPECT_TRUE(
        std::ranges::all_of(trial.result(gradient), [](double x) { return std::isfinite(x); }));
  }
}

using TensorCoreAttention = Attention;
CORTADO_ON_GPU(TensorCoreAttention);

TEST_P(TensorCoreAttention, MatchesReferenceOnWholeTiles) {
  for (const int64_t head_size : {64, 128}) {
    expect_both_directions_match(packed(bf16, {1, 1, 1, 128, 128, head_size}));
    expect_both_directions_match(packed(f16, {1, 2, 2, 256, 640, head_size}));
    expect_both_directions_match(packed(f32, {1, 1, 1, 128, 192, head_size}, {.math = Math::tf32}));
    expect_both_directions_match(
        packed(f16, {1, 1, 1, 384, 384, head_size}, {.causal = Causal::top_left}));
  }
}

TEST_P(TensorCoreAttention, MatchesReferenceOnRaggedTiles) {
  Sampler s(2);
  for (int i = 0; i < 48; ++i) {
    const int64_t key_heads = s.between(1, 2);
    Sizes sizes{
        s.between(1, 2),           key_heads * s.between(1, 2), key_heads,
        s.pick({1, 50, 129, 270}), s.pick({1, 64, 197, 290}),   s.pick({8, 40, 64, 72, 128})};
    if (s.one_in(4)) sizes.value_size = s.pick({16, 64, 96});
    expect_any_settings_match(s, sizes, s.pick({f16, bf16, f32}));
  }
}

// Dropout takes new seeds every 512 columns, and a mask's stage is used again at every step.
TEST_P(TensorCoreAttention, MatchesReferenceOnLongRowsWithDropoutAndAMask) {
  for (const auto& [type, mask_type] : {std::pair{bf16, bf16}, {f16, f32}, {f32, f32}}) {
    for (const int64_t head_size : {8, 72}) {
      expect_both_directions_match(
          packed(type, {1, 2, 1, 650, 700, head_size, 8},
                 {.causal = head_size == 8 ? Causal::top_left : Causal::none,
                  .mask = Tensor::packed(mask_type, {1, 2, 650, 700}),
                  .dropout = 0.2F,
                  .random_key = Tensor::packed(i32, {4}),
                  .math = Math::tf32}));
    }
  }
}

TEST_P(TensorCoreAttention, MatchesReferenceWithEveryBroadcastOfAMask) {
  for (int axes = 0; axes < 16; ++axes) {
    const Sizes sizes = axes % 3 == 0 ? Sizes{2, 2, 2, 140, 270, 8} : Sizes{2, 2, 2, 140, 70, 8};
    Dims mask = {sizes.batch, sizes.heads, sizes.queries, sizes.keys};
    for (int axis = 0; axis < 4; ++axis) mask[axis] = (axes >> axis & 1) != 0 ? 1 : mask[axis];
    expect_both_directions_match(packed(f16, sizes, {.mask = Tensor::packed(f16, mask)}));
  }
}

TEST_P(TensorCoreAttention, MatchesReferenceWithMoreJobsThanProcessors) {
  const Tensor lengths = Tensor::packed(i32, {device().processors + 9});
  expect_both_directions_match(packed(f16, {lengths.count(), 2, 1, 70, 140, 8, 72}));
  expect_both_directions_match(packed(f16, {lengths.count(), 1, 1, 260, 260, 8},
                                      {.causal = Causal::bottom_right, .key_lengths = lengths}),
                               {{"key_lengths", integers(0, 300)}});
}

TEST_P(TensorCoreAttention, MatchesReferenceOnShortSequences) {
  expect_both_directions_match(packed(bf16, {2, 3, 3, 197, 197, 64}));
  expect_both_directions_match(packed(f16, {1, 2, 2, 208, 33, 40, 64}));
  expect_both_directions_match(packed(f16, {1, 1, 1, 5, 144, 64, 16}));
  // More heads than blocks.
  expect_both_directions_match(packed(bf16, {2 * device().processors + 9, 1, 1, 17, 113, 8}));
  expect_both_directions_match(packed(f16, {3 * device().processors + 9, 1, 1, 33, 197, 8},
                                      {.mask = Tensor::packed(f16, {1, 1, 33, 197}),
                                       .dropout = 0.2F,
                                       .random_key = Tensor::packed(i32, {4})}));
}

TEST_P(TensorCoreAttention, MatchesReferenceOnShortSequencesWithAnyMasks) {
  Sampler s(3);
  for (int i = 0; i < 40; ++i) {
    const auto length = [&] { return s.pick({2, 16, 17, 49, 65, 81, 128, 145, 197, 208, 256}); };
    const Sizes sizes{
        2, 2, s.pick({2, 2, 2, 1}), length(), length(), s.pick({8, 32, 64}), s.pick({8, 64})};
    expect_any_settings_match(s, sizes, s.pick({f16, bf16}));
  }
}

TEST_P(TensorCoreAttention, RepeatsBitForBitOnRequest) {
  const AttentionBackward p = packed(bf16, {1, 2, 1, 300, 520, 64});
  verify::Trial trial({p, {}, 8e-3}, device());
  const Plan plan(p, device(), {.deterministic = true});
  const auto run = [&] {
    EXPECT_EQ(trial.run(plan), "");
    return std::vector{trial.result("dq"), trial.result("dk"), trial.result("dv")};
  };
  const auto first = run();
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(run() == first);
}

TEST(AttentionReference, HasTheForwardPassesGradients) {
  const Tensor lengths = Tensor::packed(i32, {2}), key = Tensor::packed(i32, {4});
  const AttentionBackward p = packed(f32, {2, 4, 2, 3, 5, 3, 2},
                                     {.causal = Causal::bottom_right,
                                      .key_lengths = lengths,
                                      .mask = Tensor::packed(f32, {1, 4, 3, 5}),
                                      .dropout = 0.25,
                                      .random_key = key});
  for (const auto& [x, dx] : {std::pair{p.q, p.dq}, {p.k, p.dk}, {p.v, p.dv}}) {
    expect_numeric_gradient(
        {{forward_of(p)}, {p}, x, p.y, p.dy, dx, {{lengths, {5, 2}}, {key, {1, 2, 3, 4}}}});
  }
}

TEST(AttentionPlans, UseTensorCoresAndLinearMemory) {
  const auto choose = [](const char* card, DataType type, int64_t length,
                         const PlanOptions& options = {}) {
    return list_choices(packed(type, {4, 16, 16, length, length, 128}), Device::described(card),
                        options)[0];
  };
  if (list_choices(packed(f32, {1, 1, 1, 1, 1, 1}), Device::described("t4")).empty()) {
    GTEST_SKIP() << "this build has no CUDA engines";
  }
  EXPECT_EQ(choose("h100", bf16, 4096).engine, "sm90");
  EXPECT_EQ(choose("h100", bf16, 4096).config, "one_pass");
  EXPECT_EQ(choose("h100", bf16, 4096, {.deterministic = true}).config, "two_pass");
  const Problem many_short = packed(bf16, {256, 12, 12, 197, 197, 64});
  EXPECT_EQ(list_choices(many_short, Device::described("h100"))[0].engine, "sm90_whole_head");
  for (const char* card : {"h100", "a100", "l4"}) {
    const AttentionBackward p = packed(f32, {4, 16, 16, 512, 512, 128}, {.math = Math::tf32});
    EXPECT_EQ(list_choices(p, Device::described(card))[0].engine, "sm80") << card;
    EXPECT_EQ(list_choices(forward_of(p), Device::described(card))[0].engine, "sm80") << card;
  }
  EXPECT_EQ(choose("a100", f16, 4096).engine, "sm80");
  EXPECT_EQ(choose("h100", f32, 4096).engine, "general");
  EXPECT_EQ(choose("t4", f16, 4096).name(), "sm80:narrow");
  EXPECT_EQ(choose("t4", bf16, 4096).engine, "general");
  EXPECT_EQ(choose("h100", bf16, 65536).workspace_bytes,
            16 * choose("h100", bf16, 4096).workspace_bytes);
}

TEST(AttentionChecks, NameWhatIsWrong) {
  const auto with = [](const AttentionSettings& settings) {
    return packed(f32, {2, 4, 2, 3, 5, 8}, settings);
  };
  expect_invalid(packed(f32, {2, 4, 3, 3, 5, 8}), "not a multiple of k's 3");
  expect_invalid(packed(f32, {2, 4, 2, 3, 5, 0}), "batch x heads x length x head size");
  expect_invalid(with({.scale = -1}), "scale is -1");
  expect_invalid(with({.key_lengths = Tensor::packed(i32, {3})}), "key_lengths");
  expect_invalid(with({.mask = Tensor::packed(f32, {2, 2, 3, 5})}), "the scores are 2x4x3x5");
  expect_invalid(with({.dropout = 1}), "dropout is 1");
  expect_invalid(with({.dropout = 0.5}), "random_key");
  AttentionBackward p = with({});
  p.log_sums = {};
  expect_invalid(p, "log_sums is missing");
}

}  // namespace
}  // namespace cortado::test
