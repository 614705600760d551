#include "cortado/pointwise.hpp"

#include <cmath>
#include <numeric>

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::integers;
using verify::listed;
namespace f = formula;

// An input that broadcasts to these sizes.
Tensor input(Sampler& s, bool fast, Dims sizes) {
  if (s.one_in(8)) return Tensor::packed(f32, {1});
  if (s.one_in(3)) {
    for (int64_t& size : sizes) size = s.one_in(2) ? 1 : size;
  }
  return s.layout(fast, s.pick({f32, f16, bf16, bf16, u8, i32}), sizes);
}

// Exact in f32 on whole numbers, so that every layout can be held to equality.
Expression exact_formula(Sampler& s, bool fast, const Dims& sizes) {
  const Expression a = s.layout(fast, s.floating(), sizes);
  const Expression b = input(s, fast, sizes);
  const Expression shared = a - b;
  switch (s.between(0, 4)) {
    case 0: return a;
    case 1: return f::max(shared, input(s, fast, sizes)) + f::abs(shared) * 2;
    case 2: return f::select(f::equal(f::index(s.between(0, std::ssize(sizes) - 1)), 1), a, b);
    case 3: return f::select(f::uniform(s.any_layout(i32, {4}), s.between(0, 9)) < 0.5, shared, 0);
    default: return f::activate(Activation::relu, shared);
  }
}

Dims sizes_for(Sampler& s, bool fast) {
  Dims sizes = s.sizes(s.between(fast ? 2 : 1, 5), 5);
  sizes[fast ? 1 : s.between(0, std::ssize(sizes) - 1)] =
      fast ? s.pick({8, 24, 136}) : s.pick({2, 19, 530});
  return sizes;
}

using Formulas = OnEachDevice;
CORTADO_ON_EACH_DEVICE(Formulas);

TEST_P(Formulas, ACopyKeepsEveryBitOfAnInteger) {
  // As floats, the last three would be a signalling NaN, a quiet one and a subnormal.
  const std::vector<double> row = {16777217, INT32_MAX,  INT32_MIN, -123456789,
                                   0,        0x7f800001, -1,        1};
  const Tensor x = Tensor::packed(i32, {8, 8});
  std::vector<double> values;
  for (int i = 0; i < 8; ++i) values.insert(values.end(), row.begin(), row.end());
  for (const Tensor& y : {Tensor::like(x), Tensor::like(x).transpose(0, 1)})
    expect_values({assign(y, x), {{"in0", listed(row)}}}, device(), "y", values);
}

TEST_P(Formulas, PointwiseMatchesReference) {
  Sampler s(1);
  for (int i = 0; i < 60; ++i) {
    const bool fast = i % 2 == 0;
    const Dims sizes = sizes_for(s, fast);
    Pointwise p;
    for (int64_t n = s.between(1, 2); n > 0; --n) {
      p.outputs.push_back({s.layout(fast, s.pick({f32, f16, bf16, u8, i32}), sizes),
                           exact_formula(s, fast, sizes)});
    }
    expect_matches_reference({p, {{"*", integers(-9, 9)}}, 0});
  }
}

TEST_P(Formulas, ReduceMatchesReference) {
  Sampler s(2);
  for (int i = 0; i < 60; ++i) {
    const bool fast = i % 2 == 0;
    const Dims sizes = sizes_for(s, fast);
    Dims kept = sizes;
    for (int64_t& size : kept) size = s.one_in(2) ? 1 : size;
    const Reduce p{s.any_layout(s.floating(), s.one_in(6) ? Dims{1} : kept),
                   exact_formula(s, fast, sizes), s.pick({Reduction::sum, Reduction::max}),
                   s.pick({1.0F, 0.5F}), s.pick({0.0F, 2.0F})};
    expect_matches_reference({p, {{"*", integers(-9, 9)}}, 0});
  }
}

TEST_P(Formulas, LongSumsAreCutIntoParts) {
  for (const Tensor& x :
       {Tensor::channels_last(bf16, {33, 24, 17, 19}), Tensor::packed(f32, {33, 3, 40, 41})}) {
    for (const Dims& kept : {Dims{1}, Dims{1, x.sizes[1], 1, 1}, Dims{33, 1, 1, 1}}) {
      expect_matches_reference({Reduce{Tensor::packed(f32, kept), x * x}});
    }
  }
}

TEST_P(Formulas, EveryFunctionMatchesReference) {
  const Tensor a = Tensor::packed(f32, {7, 40}), b = Tensor::like(a);
  Pointwise p;
  for (const Expression& formula :
       {-a,           f::abs(a),  f::exp(a),    f::expm1(a),    f::log(a),
        f::log1p(a),  f::sqrt(a), f::rsqrt(a),  f::tanh(a),     f::sigmoid(a),
        f::erf(a),    f::cos(a),  f::floor(a),  a + b,          a - b,
        a * b,        a / b,      f::min(a, b), f::max(a, b),   f::pow(a, b),
        f::pow(a, 2), a < b,      a <= b,       f::equal(a, b), f::select(a, b, 3)}) {
    p.outputs.push_back({Tensor::like(a), formula});
  }
  expect_matches_reference({p, {{"*", verify::uniform(-3, 3)}}, 1e-6});
  expect_matches_reference({p,
                            {{"in0", listed({NAN, HUGE_VAL, -HUGE_VAL, 0, 1, -2, 0.5})},
                             {"in1", listed({NAN, HUGE_VAL, -HUGE_VAL, 0, 1, -2, 0.5, 3})}},
                            1e-6});
}

// For a result of 16 bits, a GPU takes shorter ways to these.
TEST_P(Formulas, BriefFunctionsMatchReference) {
  const Tensor a = Tensor::packed(f16, {50, 40});
  const Expression share = 0.5 + 0.5 * f::erf(a);
  Pointwise p;
  for (const Expression& formula : {f::exp(-f::abs(a)), f::sigmoid(a), f::erf(a), share})
    p.outputs.push_back({Tensor::like(a), formula});
  expect_matches_reference({p, {{"*", verify::uniform(-6, 6)}}});
  expect_matches_reference({p, {{"*", listed({NAN, HUGE_VAL, -HUGE_VAL, 0, 30, -30, 6e4, -6e4})}}});
  const Tensor far = Tensor::packed(f16, {2});
  expect_values(
      {assign(Tensor::like(far), far * (0.5 + 0.5 * f::erf(far))), {{"*", listed({-6e4, 6e4})}}},
      device(), "y", {0, 6e4});
}

// Below about -87 its value is denormal.
TEST(CpuFormulas, SigmoidIsAccurateEverywhere) {
  const Tensor x = Tensor::packed(f32, {20000});
  const Problem problem = assign(Tensor::like(x), f::sigmoid(x));
  verify::Trial trial({problem, {{"*", verify::uniform(-87, 100)}}}, Device::cpu());
  EXPECT_EQ(trial.run(Plan(problem, Device::cpu())), "");
  const std::vector<double> got = trial.result("y"), want = trial.expected("y");
  for (size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i] / want[i], 1, 0x1p-21) << want[i];
}

// Results of 8 MiB or more are written past the caches.
TEST(CpuFormulas, WriteLargeResultsThatStartAnywhere) {
  const Tensor x = Tensor::channels_last(f32, {1, 7, 550, 550});
  const Tensor gain = Tensor::packed(f32, {7}).along(1, 4);
  const Region region = {{{Tensor::like(x), x * gain}}, {{Tensor::like(gain), x}}};
  for (const std::string& fault :
       verify::check_all_engines({region, {{"*", verify::integers(-2, 2)}}, 0}, Device::cpu())) {
    ADD_FAILURE() << fault;
  }
}

TEST_P(Formulas, OutputsAreReadBeforeTheyAreWritten) {
  const Tensor a = Tensor::packed(f32, {2000}), b = Tensor::like(a);
  expect_matches_reference({Pointwise{{{a, b}, {b, a}}}, {}, 0});
  expect_matches_reference({assign(a, a * a + a)});
}

TEST_P(Formulas, IntegersRoundToEvenAndSaturate) {
  const Tensor x = Tensor::packed(f32, {6});
  const auto values = listed({0.5, 1.5, -3, 300, 1e20, NAN});
  expect_values({assign(Tensor::like(x, u8), x), {{"*", values}}}, device(), "y",
                {0, 2, 0, 255, 255, 0});
  expect_values({assign(Tensor::like(x, i32), x), {{"*", values}}}, device(), "y",
                {0, 2, -3, 300, INT32_MAX, 0});
}

TEST_P(Formulas, ReductionsKeepNanAndTakeEmptyInputs) {
  const Tensor y = Tensor::packed(f32, {2, 1});
  expect_values(
      {Reduce{y, Tensor::packed(f32, {2, 2}), Reduction::max}, {{"*", listed({NAN, 1, -4, -3})}}},
      device(), "y", {NAN, -3});
  expect_values({Reduce{y, Tensor::packed(f32, {2, 0})}}, device(), "y", {0, 0});
  expect_values({Reduce{Tensor::packed(f32, {}), 5}}, device(), "y", {5});
}

TEST_P(Formulas, CheckRangeReportsTheFirstFailure) {
  const auto check = [&](const Dims& sizes, std::map<int64_t, double> bad, double before,
                         const std::vector<double>& status) {
    const CheckRange p{Tensor::channels_last(f32, sizes),
                       Tensor::packed(i32, {1}),
                       Tensor::strided(i32, {4}, {2}),
                       7,
                       0,
                       3,
                       255};
    const auto values = [&](int64_t i, std::mt19937_64&) {
      return bad.contains(i) ? bad[i] : i % 3;
    };
    expect_values({p, {{"values", values}, {"step", listed({12})}, {"status", listed({before})}}},
                  device(), "status", status);
  };
  check({2, 3, 4}, {{3, 255}}, 0, {0, 0, 0, 0});
  check({2, 3, 4}, {{3, 3}, {4, -1}}, 0, {7, 12, 3, 0x40400000});
  check({2, 3, 4}, {{3, 3}}, 1, {1, 1, 1, 1});
  check({2, 3, 20000}, {{70000, NAN}, {110000, 5}}, 0, {7, 12, 70000, 0x7fc00000});
}

using LargeFormulas = OnEachDevice;
CORTADO_ON_GPU(LargeFormulas);

TEST_P(LargeFormulas, MatchReference) {
  const Tensor x = Tensor::channels_last(bf16, {19, 192, 27, 27});
  const Tensor bias = Tensor::packed(f32, {192}).along(1, 4);
  expect_matches_reference({assign(Tensor::like(x), f::activate(Activation::relu, x + bias))});
  expect_matches_reference({assign(Tensor::packed(f32, x.sizes), x), {}, 0});
  expect_matches_reference({Reduce{bias, x}});
  expect_matches_reference({Reduce{Tensor::packed(f32, {1}), x * x}});
}

TEST(RandomNumbers, AreUniformAndFollowTheSample) {
  const Tensor key = Tensor::packed(i32, {4});
  const auto draw = [&](int64_t samples, std::vector<double> words, int64_t salt) {
    const Tensor y = Tensor::packed(f32, {samples, 5000});
    Values values;
    values[key] = std::move(words);
    run_reference(assign(y, f::uniform(key, salt)), values);
    return values[y];
  };
  const std::vector<double> whole = draw(2, {1, -2, 3, 0}, 4);
  EXPECT_EQ(draw(1, {1, -2, 3, 1}, 4), std::vector<double>(whole.begin() + 5000, whole.end()));
  std::vector<int> bins(10);
  for (const double value : whole) ++bins.at(static_cast<size_t>(value * 10));
  for (const int count : bins) EXPECT_NEAR(count, 1000, 120);
  for (const auto& other : {draw(2, {2, -2, 3, 0}, 4), draw(2, {1, -1, 3, 0}, 4),
                            draw(2, {1, -2, 4, 0}, 4), draw(2, {1, -2, 3, 0}, 5)}) {
    EXPECT_NEAR(std::inner_product(whole.begin(), whole.end(), other.begin(), 0.0), 2500, 90);
  }
}

TEST(FormulaChecks, NameTheFault) {
  const Tensor y = Tensor::packed(f32, {3, 3});
  expect_invalid(Pointwise{}, "no output");
  expect_invalid(assign(y, Tensor::packed(f32, {3})), "Tensor::along");
  expect_invalid(assign(y, Tensor::packed(f32, {3, 2})), "does not broadcast");
  expect_invalid(assign(y, y.transpose(0, 1)), "another view");
  expect_invalid(assign(y, f::index(2)), "index(2)");
  expect_invalid(Reduce{Tensor::packed(f32, {2, 1}), y}, "does not broadcast");
}

}  // namespace
}  // namespace cortado::test
