// graph_test.cpp holds the whole rewrite to the layers that it replaces.
#include "ops/norm/expansion.hpp"

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::listed;
using verify::uniform;

using Expansions = OnEachDevice;
CORTADO_ON_GPU(Expansions);

Tensor floats(const Dims& sizes) { return Tensor::packed(f32, sizes); }

TEST_P(Expansions, MatchTheirReference) {
  Sampler s(1);
  const Dims shapes[] = {{8, 8},      {144, 24}, {256, 64}, {264, 136},
                         {1024, 256}, {72, 248}, {2048, 8}};
  for (size_t run = 0; run < 2 * std::size(shapes); ++run) {
    const Dims& sizes = shapes[run / 2];
    const int64_t wide = sizes[0], narrow = sizes[1];
    const Tensor w = Tensor::packed(run % 2 == 0 ? s.pick({bf16, f16}) : f32, sizes);
    const ExpansionState state{w,
                               floats({narrow}),
                               s.maybe(floats({wide})),
                               0.5F,
                               floats({wide}),
                               floats(sizes),
                               Tensor::like(w)};
    const ExpansionForward forward{state,
                                   Tensor::channels_last(w.type, {2, narrow, 3, 5}),
                                   floats({narrow, narrow}),
                                   s.maybe(floats({wide})),
                                   floats({wide}),
                                   floats({wide})};
    const ExpansionBackward backward{
        state,           floats(sizes),        floats({wide}),
        0.25F,           floats({wide}),       floats({wide}),
        floats(sizes),   s.pick({0.0F, 2.0F}), Tensor::packed(w.type, {narrow, narrow}),
        floats({narrow})};
    // Heavy on the diagonal, as a covariance is.
    const verify::Filler products = [&](int64_t i, std::mt19937_64& random) {
      return uniform(-1, 1)(i, random) +
             (i % (narrow + 1) == 0 ? 2.0 * static_cast<double>(narrow) : 0);
    };
    // The bias and the offsets sum rounded values times u, and one may round the other way.
    for (const auto& [u, tolerance] :
         {std::pair(listed({0}), 1e-5), {uniform(-1, 1), w.type == f32 ? 1e-5 : 0x1p-8}}) {
      expect_matches_reference({forward, {{"u", u}, {"products", products}}, tolerance});
      expect_matches_reference({backward, {{"u", u}, {"variance", uniform(0.5, 2)}}, tolerance});
    }
  }
}

// Here a' a / m, rounded to f32, has lost the covariance of the channels with a large mean.
TEST_P(Expansions, CentreTheRowsWhoseMeanIsLarge) {
  for (const auto& [type, channels] :
       {std::pair(f16, 8), {f16, 24}, {f16, 64}, {f16, 136}, {f16, 256}, {f32, 24}, {f32, 256}}) {
    constexpr int64_t kWide = 24;
    const int64_t narrow = channels;
    const int64_t pixels = 3 * (600'000 / narrow / 3) + 3;  // more than one run, and ragged
    const Tensor w = Tensor::packed(type, {kWide, narrow});
    const ExpansionForward forward{
        {w, floats({narrow}), {}, 1e-5F, floats({kWide}), floats(w.sizes), Tensor::like(w)},
        Tensor::channels_last(type, {1, narrow, 3, pixels / 3}),
        floats({narrow, narrow}),
        {},
        floats({kWide}),
        floats({kWide})};
    // Each channel's variance is 2. Every third row of W sees channel 0, the large one.
    const auto mean = [](int64_t channel) { return channel == 0 ? 2000.0 : 0.0; };
    const verify::Filler a = [&](int64_t i, std::mt19937_64& random) {
      return mean(i / pixels) + verify::integers(-2, 2)(i, random);
    };
    const verify::Filler u = [&](int64_t i, std::mt19937_64& /*random*/) { return mean(i); };
    const verify::Filler products = [&](int64_t i, std::mt19937_64& /*random*/) {
      return mean(i / narrow) * mean(i % narrow) + (i > 0 && i % (narrow + 1) == 0 ? 2 : 0);
    };
    const verify::Filler weights = [&](int64_t i, std::mt19937_64& random) {
      return i % narrow != 0 ? uniform(-0.25, 0.25)(i, random) : i / narrow % 3 == 0 ? 1.0 : 0.0;
    };
    // The bias sums rounded values times u, as above.
    const verify::Case test_case{
        forward, {{"a", a}, {"u", u}, {"products", products}, {"w", weights}}, 0x1p-10};
    expect_matches_reference(test_case);
    EXPECT_GT(verify::Trial(test_case, device()).expected("ws")[0], 1.5);
  }
}

}  // namespace
}  // namespace cortado::test
