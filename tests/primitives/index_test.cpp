#include "cortado/index.hpp"

#include <cmath>

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::integers;
using verify::listed;

using Lookup = OnEachDevice;
CORTADO_ON_EACH_DEVICE(Lookup);

TEST_P(Lookup, GatherMatchesReference) {
  Sampler s(1);
  for (int i = 0; i < 40; ++i) {
    const int64_t v = s.pick({1, 5, 90}), d = s.pick({1, 7, 300}), m = s.pick({0, 1, 33, 100});
    const Tensor table = s.any_layout(s.floating(), {v, d});
    const Tensor indices = s.any_layout(s.pick({f32, i32}), {m});
    const Tensor rows = s.any_layout(s.floating(), {m, d});
    expect_matches_reference({Gather{table, indices, rows}, {{"indices", integers(-1, v)}}, 0});
    expect_matches_reference({GatherBackward{rows, indices, table, s.pick({0.0F, 0.5F})},
                              {{"indices", integers(-1, v)}}});
  }
}

TEST_P(Lookup, TopKMatchesReference) {
  Sampler s(2);
  for (int i = 0; i < 40; ++i) {
    Dims sizes = s.sizes(s.between(1, 4), 4);
    const int64_t axis = s.between(0, std::ssize(sizes) - 1);
    sizes[axis] = s.pick({1, 10, 33, 200});
    TopK p{.x = s.any_layout(s.floating(), sizes), .axis = axis};
    sizes[axis] = std::min(sizes[axis], s.between(1, 12));
    if (i % 3 != 0) p.values = s.any_layout(s.floating(), sizes);
    if (i % 3 != 1) p.indices = s.any_layout(s.pick({f32, i32}), sizes);
    expect_matches_reference({p, {{"x", integers(-20, 20)}}, 0});
  }
}

TEST_P(Lookup, TopKPutsNanAndLaterTiesFirst) {
  const Tensor x = Tensor::packed(f32, {1, 6});
  expect_values({TopK{.x = x, .indices = Tensor::like(x)},
                 {{"x", listed({0, NAN, -0.0, HUGE_VAL, -HUGE_VAL, -1})}}},
                device(), "indices", {1, 3, 2, 0, 5, 4});
}

TEST(LookupReference, HasTheNumericGradient) {
  const Tensor table = Tensor::packed(f32, {3, 2}), dtable = Tensor::like(table);
  const Tensor y = Tensor::packed(f32, {4, 2}), dy = Tensor::like(y);
  const Tensor indices = Tensor::packed(f32, {4});
  expect_numeric_gradient({{Gather{table, indices, y}},
                           {GatherBackward{dy, indices, dtable}},
                           table,
                           y,
                           dy,
                           dtable,
                           {{indices, {2, 0, 2, 3}}}});
}

TEST(LookupChecks, NameTheFault) {
  const Tensor x = Tensor::packed(f32, {2, 3});
  expect_invalid(TopK{x, Tensor::packed(f32, {2, 4})}, "k is 4");
  expect_invalid(TopK{x}, "no output");
  expect_invalid(Gather{x, Tensor::packed(bf16, {2}), Tensor::like(x)}, "f32 or i32");
}

}  // namespace
}  // namespace cortado::test
