// What can be checked of the memory-bound CUDA engines with no GPU: that the fast ones are chosen,
// and that generated kernels compile.
#include "core/build_config.hpp"

#if CORTADO_WITH_CUDA

#include "cortado/matmul.hpp"
#include "pointwise/kernel_source.hpp"
#include "pool/normalized_pool.hpp"
#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
namespace f = formula;

Choice choice_on_h100(const Problem& problem, const PlanOptions& options = {}) {
  return Plan(problem, Device::described("h100"), options).choice();
}

TEST(GpuPlanning, ChannelsLastTakesTheFastEngines) {
  for (const Dims& sizes :
       {Dims{256, 64, 112, 112}, {128, 16, 32, 32}, {32, 144, 8, 8}, {2048, 256, 112, 112}}) {
    const Tensor x = Tensor::channels_last(bf16, sizes), y = Tensor::like(x);
    const Tensor c = Tensor::packed(f32, {sizes[1]});
    const PoolGeometry g{PoolMode::max, {3, 3}, {2, 2}, {1, 1}};
    const Tensor pooled = Tensor::channels_last(bf16, pool_output_sizes(sizes, g, false));
    const Tensor indices = Tensor::like(pooled, u8);
    for (const Problem& problem : std::vector<Problem>{
             Moments{x, c, Tensor::like(c)}, BatchNormForward{x, c, c, y},
             BatchNormSums{x, y, c, c, Tensor::like(c), Tensor::like(c)},
             BatchNormBackward{x, y, c, c, c, c, y}, LrnForward{x, y},
             PoolForward{x, pooled, indices, g}, PoolBackward{pooled, indices, x, g},
             PoolWinners{x, c, pooled, indices, g}}) {
      EXPECT_EQ(choice_on_h100(problem).engine, "nhwc") << problem.to_string();
      EXPECT_EQ(choice_on_h100(problem, {.workspace_limit = 0}).workspace_bytes, 0);
    }
  }
}

TEST(GpuPlanning, OddChannelsAndNchwPoolOutsideTheGeneralEngine) {
  const PoolGeometry g{PoolMode::max, {2, 2}, {2, 2}};
  for (const Tensor& x :
       {Tensor::channels_last(bf16, {64, 20, 24, 24}), Tensor::packed(bf16, {64, 32, 24, 24})}) {
    const Tensor y = Tensor::packed(bf16, pool_output_sizes(x.sizes, g, false));
    EXPECT_EQ(choice_on_h100(PoolForward{x, y, Tensor::like(y, u8), g}).engine, "plane");
    EXPECT_EQ(choice_on_h100(PoolBackward{y, Tensor::like(y, u8), x, g}).engine, "plane");
  }
}

TEST(GpuPlanning, ProductsTakeCublasUnlessTinyOrFusible) {
  const auto engine = [](int64_t m, int64_t n, int64_t k, bool biased) {
    return choice_on_h100(Matmul{.a = Tensor::packed(bf16, {m, k}),
                                 .b = Tensor::packed(bf16, {n, k}).transpose(0, 1),
                                 .c = Tensor::packed(bf16, {m, n}),
                                 .bias = biased ? Tensor::packed(f32, {n}) : Tensor{}})
        .engine;
  };
  EXPECT_EQ(engine(256, 1000, 2048, false), "cublas");
  EXPECT_EQ(engine(16384, 3072, 768, true), "convolution");
  EXPECT_EQ(engine(128, 10, 64, true), "small");
  EXPECT_EQ(engine(64, 10, 500, true), "small");
}

TEST(GeneratedKernels, ServeEverySizeOfOneFormula) {
  const auto text = [](const Dims& sizes, double slope) {
    const Tensor x = Tensor::channels_last(bf16, sizes);
    const Expression biased = x + Tensor::packed(f32, {sizes[1]}).along(1, 4);
    return pointwise::generate(assign(Tensor::like(x), f::max(biased, biased * slope))).text;
  };
  EXPECT_EQ(text({8, 64, 56, 56}, 0.1), text({256, 24, 7, 7}, 0.2));
  EXPECT_NE(text({8, 64, 56, 56}, 0.1).find("kWidth = 8"), std::string::npos);
}

TEST(GeneratedKernels, CompileForTuringAndHopper) {
  const Tensor x = Tensor::channels_last(bf16, {4, 16, 5, 5});
  const Tensor huge = Tensor::packed(f16, {3, 1, int64_t{1} << 31, 1});
  const Tensor bias = Tensor::packed(f32, {16}).along(1, 4);
  const Expression noise = f::uniform(Tensor::packed(i32, {4}), 3) + f::index(2);
  const Expression smooth =
      f::erf(f::tanh(f::sigmoid(f::expm1(f::log1p(f::cos(f::exp(f::log(bias))))))));
  const Expression rough =
      f::select(f::equal(x, 1) < f::floor(x), f::min(-x, f::abs(x)), f::max(x / 3, x <= 2));
  const Pointwise all{{{Tensor::like(x, f16), smooth * f::pow(f::sqrt(bias), f::rsqrt(bias))},
                       {Tensor::like(x, u8), rough - noise},
                       {Tensor::packed(i32, x.sizes), Tensor::like(x, u8) + Tensor::like(x, i32)},
                       {x, f::pow(x, 2)}}};
  for (const char* card : {"t4", "h100"}) {
    const Device device = Device::described(card);
    for (const pointwise::KernelSource& source :
         {pointwise::generate(all),
          pointwise::generate(Reduce{.y = bias, .formula = x, .beta = 1}, device, true),
          pointwise::generate(Reduce{Tensor::packed(f32, {3, 1, 1, 1}), huge, Reduction::max},
                              device, true)}) {
      EXPECT_EQ(pointwise::compile(source, device.architecture).substr(1, 3), "ELF");
    }
  }
}

}  // namespace
}  // namespace cortado::test

#endif
