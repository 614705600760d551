// Described cards, and GPUs that are limited to one. None of this needs a GPU.
#include "runtime/cards.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>

#include "ops/conv/cost.hpp"
#include "plan/choice.hpp"
#include "runtime/build_config.hpp"

namespace cortado::test {
namespace {

std::string refusal_to_limit(const char* gpu, const char* card) {
  try {
    limited_to_card(Device::described(gpu), card);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

// The dense TFLOPS of NVIDIA's data sheets, with FP32 sums.
TEST(Cards, RatesAreSharesOfThePublishedPeaks) {
  for (const auto& [name, fp32, tensor] : {std::tuple{"t4", 8.1, 65.0},
                                           {"a100", 19.5, 312},
                                           {"l4", 30.3, 121},
                                           {"rtx4090", 82.6, 165.2},
                                           {"rtx5090", 104.8, 209.5}}) {
    const Device card = Device::described(name);
    EXPECT_NEAR(card.fp32_flops / (fp32 * 1e12), 0.8, 0.01) << name;
    EXPECT_NEAR(card.tensor_flops / (tensor * 1e12), 0.735, 0.01) << name;
    EXPECT_FALSE(costs_are_fitted(card)) << name;
  }
}

TEST(Cards, ALimitTakesInstructionsAndSharedMemoryAndLeavesTheRates) {
  const Device gpu = Device::described("b200");
  const Device limited = limited_to_card(gpu, "t4");
  EXPECT_EQ(limited.name, "NVIDIA B200 as T4");
  EXPECT_EQ(limited.architecture, 75);
  EXPECT_EQ(limited.code_architecture, 75);
  EXPECT_EQ(limited.shared_bytes, 65536);
  EXPECT_EQ(limited.processors, gpu.processors);
  EXPECT_EQ(limited.tensor_flops, gpu.tensor_flops);
  EXPECT_EQ(conv::cycle_seconds(limited), conv::cycle_seconds(gpu));
  EXPECT_FALSE(is_limited(gpu));
  EXPECT_EQ(unlimited(limited_to_ptx(limited)).name, gpu.name);
}

TEST(Cards, AGpuStandsInOnlyForALesserCard) {
  EXPECT_EQ(refusal_to_limit("rtx5090", "l4"), "");
  EXPECT_TRUE(refusal_to_limit("a100", "l4").ends_with("(sm_89, 99 KiB); choose from t4, a100"));
  EXPECT_TRUE(refusal_to_limit("l4", "a100").ends_with("choose from t4, l4, rtx4090"));
  EXPECT_TRUE(refusal_to_limit("b200", "h100").ends_with("from t4, a100, l4, rtx4090, b200"));
  EXPECT_TRUE(refusal_to_limit("b200", "L40").starts_with("no card is called 'L40'; choose from"));
}

#if CORTADO_WITH_HOPPER
const char* const kImages = "=f16[8x64x28x28]:nhwc";
const char* const kFilter = "=f16[64x64x3x3]:nhwc pad=1,1";

TEST(Cards, OnlyHopperIsOfferedItsEngines) {
  const Device h100 = Device::described("h100");
  EXPECT_TRUE(costs_are_fitted(h100));
  for (const std::string& line :
       {std::string("conv_fprop x") + kImages + " y" + kImages + " w" + kFilter,
        std::string("conv_dgrad dx") + kImages + " dy" + kImages + " w" + kFilter,
        std::string("conv_wgrad x") + kImages + " dy" + kImages + " dw" + kFilter,
        std::string("attention_fwd q=f16[2x4x512x64] k=f16[2x4x512x64] v=f16[2x4x512x64] "
                    "y=f16[2x4x512x64]")}) {
    const auto offers_sm90 = [&](const Device& card) {
      return std::ranges::any_of(list_choices(Problem::parse(line), card), [](const Choice& each) {
        return each.declined.empty() && each.engine.starts_with("sm90");
      });
    };
    EXPECT_TRUE(offers_sm90(h100)) << line;
    for (const Device& card : {Device::described("b200"), Device::described("rtx5090"),
                               limited_to_card(h100, "l4"), limited_to_ptx(h100)}) {
      EXPECT_FALSE(offers_sm90(card)) << card.name << ": " << line;
      EXPECT_FALSE(costs_are_fitted(card)) << card.name;
    }
  }
}

TEST(Cards, KernelsAreCompiledForEachCardsOwnArchitecture) {
  for (const char* name : {"l4", "b200", "rtx5090"}) {
    const int architecture = Device::described(name).architecture;
    const KernelText kernel = {
        "static_assert(__CUDA_ARCH__ == " + std::to_string(architecture) + "0);\n" +
            "#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n#error\n#endif\n__global__ void nothing() {}",
        "nothing"};
    EXPECT_EQ(compile(kernel, architecture).code.substr(1, 3), "ELF") << name;
  }
}

#endif

}  // namespace
}  // namespace cortado::test
