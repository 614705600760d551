// graph_test.cpp holds the whole rewrite to the layers that it replaces.
#include "norm/expansion.hpp"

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
  for (const Dims& sizes : shapes) {
    const int64_t wide = sizes[0], narrow = sizes[1];
    const Tensor w = Tensor::packed(s.pick({bf16, f16}), sizes);
    const ExpansionState state{w,
                               floats({narrow}),
                               s.maybe(floats({wide})),
                               0.5F,
                               floats({wide}),
                               floats(sizes),
                               Tensor::like(w)};
    const ExpansionForward forward{state, floats({narrow, narrow}), s.maybe(floats({wide})),
                                   floats({wide}), floats({wide})};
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
    for (const auto& [u, tolerance] : {std::pair(listed({0}), 1e-5), {uniform(-1, 1), 0x1p-8}}) {
      expect_matches_reference({forward, {{"u", u}, {"products", products}}, tolerance});
      expect_matches_reference({backward, {{"u", u}, {"variance", uniform(0.5, 2)}}, tolerance});
    }
  }
}

}  // namespace
}  // namespace cortado::test
