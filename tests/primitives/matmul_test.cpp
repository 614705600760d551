#include "cortado/matmul.hpp"

#include <cmath>

#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::integers;
using verify::listed;

Matmul sample(Sampler& s, bool dense, const Dims& batch, int64_t m, int64_t n, int64_t k) {
  const auto operand = [&](DataType type, int64_t rows, int64_t columns, bool broadcasts) {
    Dims sizes = batch;
    for (int64_t& size : sizes) size = broadcasts && s.one_in(3) ? 1 : size;
    const int row = static_cast<int>(sizes.size());
    sizes.insert(sizes.end(), {rows, columns});
    if (!dense) return s.any_layout(type, sizes);
    if (s.one_in(2)) return Tensor::packed(type, sizes);
    std::swap(sizes[row], sizes[row + 1]);
    return Tensor::packed(type, sizes).transpose(row, row + 1);
  };
  const DataType type = s.floating();
  Matmul p{operand(type, m, k, true), operand(type, k, n, true),
           operand(s.one_in(3) ? f32 : type, m, n, false)};
  p.alpha = s.pick({1.0F, -0.5F});
  p.beta = s.pick({0.0F, 0.0F, 2.0F});
  if (s.one_in(3)) return p;
  p.bias = s.maybe(s.layout(dense, f32, {n}));
  p.addend = s.maybe(s.one_in(4) ? p.c : operand(p.c.type, m, n, false));
  p.activation = s.activation();
  return p;
}

using Product = OnEachDevice;
CORTADO_ON_EACH_DEVICE(Product);

TEST_P(Product, MatchesReference) {
  Sampler s(1);
  for (int i = 0; i < 120; ++i) {
    const auto size = [&] { return s.pick<int64_t>({1, 3, 10, 16, 64, 65}); };
    const int64_t m = size(), n = size(), k = i % 20 == 0 ? 0 : size();
    expect_matches_reference({sample(s, i % 3 != 0, s.sizes(s.between(0, 2), 3), m, n, k)});
  }
}

TEST_P(Product, IsExactOnWholeNumbersAcrossTiles) {
  Sampler s(2);
  for (const Dims& d :
       {Dims{530, 40, 24}, {24, 1030, 40}, {32, 24, 1100}, {128, 10, 64}, {17, 10, 501}}) {
    for (int i = 0; i < 3; ++i) {
      Matmul p = sample(s, true, {}, d[0], d[1], d[2]);
      p.math = s.pick({Math::exact, Math::tf32});
      expect_matches_reference({p, {{"*", integers(-4, 4)}}, 0});
    }
  }
  expect_matches_reference({sample(s, true, {70000}, 1, 2, 2), {{"*", integers(-4, 4)}}, 0});
}

TEST_P(Product, ReluKeepsNan) {
  expect_values({Matmul{.a = Tensor::packed(f32, {3, 1}),
                        .b = Tensor::packed(f32, {1, 1}),
                        .c = Tensor::packed(f32, {3, 1}),
                        .activation = Activation::relu},
                 {{"a", listed({NAN, -2, 3})}, {"b", listed({2})}}},
                device(), "c", {NAN, 0, 6});
}

using LargeProduct = OnEachDevice;
CORTADO_ON_GPU(LargeProduct);

TEST_P(LargeProduct, MatchesReference) {
  Sampler s(3);
  for (int i = 0; i < 6; ++i) {
    expect_matches_reference({sample(s, true, {}, i % 2 == 0 ? 256 : 32, 1000, 512), {}, 3e-5});
  }
}

// Large enough for a generated epilogue, and the 16-bit ones for the convolution engines.
TEST_P(LargeProduct, FinishesLargeResults) {
  for (const DataType type : {f32, bf16, f16}) {
    const Tensor c = Tensor::packed(type, {2, 1030, 1024});
    const Matmul p{.a = Tensor::packed(type, {2, 1030, 24}),
                   .b = Tensor::packed(type, {1, 1024, 24}).transpose(1, 2),
                   .c = c,
                   .alpha = type == f16 ? 1.0F : -0.5F,
                   .beta = type == f16 ? 0.0F : 2.0F,
                   .bias = Tensor::packed(f32, {1024}),
                   .addend = type == f16 ? c : Tensor::like(c),
                   .activation = Activation::relu};
    expect_matches_reference({p, {{"*", integers(-4, 4)}}, 0});
  }
}

TEST(ProductChecks, NameTheFault) {
  const Tensor a = Tensor::packed(f32, {2, 3}), c = Tensor::packed(f32, {2, 2});
  expect_invalid(Matmul{a, a, c}, "as many columns as b has rows");
  expect_invalid(Matmul{a, a.transpose(0, 1), Tensor::like(c, f16)}, "f32, f32 and f16");
  expect_invalid(Matmul{c, Tensor::like(c), c}, "buffer of its own");
}

}  // namespace
}  // namespace cortado::test
