// Problems too large for the reference, checked at sampled elements.
#include <fmt/format.h>

#include "cortado/conv.hpp"
#include "primitives/conv/random_problems.hpp"
#include "support/devices.hpp"
#include "verify/workload.hpp"

namespace cortado::test {
namespace {

class ConvSampled : public OnEachDevice {
 protected:
  // Runs the cheapest choice of each engine that the options allow.
  void expect_samples_match(const Problem& problem, const PlanOptions& options = {}) const {
    if (problem.bytes() * 1.2 > device().free_bytes()) GTEST_SKIP() << "not enough memory";
    Stream stream(device());
    verify::Workload workload(problem, stream);
    const verify::ConvSamples samples(problem, workload, 128);
    std::map<std::string, int> runs;
    for (const Choice& choice : list_choices(problem, device(), options)) {
      if (!choice.declined.empty() || runs[choice.engine]++ > 0) continue;
      const Plan plan(problem, device(), {.engine = choice.name()});
      const Buffer workspace(device(), plan.workspace_bytes());
      workload.reset_outputs();
      plan.run(workload.bindings(), workspace.data(), stream);
      EXPECT_EQ(samples.check(workload), "") << problem.to_string() << " # " << choice.name();
    }
    EXPECT_FALSE(runs.empty()) << problem.to_string();
  }
};
CORTADO_ON_EACH_DEVICE(ConvSampled);

TEST_P(ConvSampled, AgreesWithEnginesThatMatchTheReference) {
  for (uint64_t seed = 1; seed <= 60; ++seed) {
    expect_samples_match(Problem::parse(random_conv_case(seed, 1e6).problem.to_string()));
  }
}

TEST_P(ConvSampled, NoticesAWrongResult) {
  const std::string line = "conv_fprop x=bf16[2x16x9x9] w=bf16[16x16x3x3] y=bf16[2x16x7x7]";
  Problem problem = Problem::parse(line);
  Stream stream(device());
  verify::Workload workload(problem, stream);
  const verify::ConvSamples samples(problem, workload, 16);
  workload.reset_outputs();
  EXPECT_NE(samples.check(workload), "");
  problem.as<ConvForward>()->alpha = 1.02F;
  Plan(problem, device(), {.workspace_limit = 0}).run(workload.bindings(), nullptr, stream);
  EXPECT_NE(samples.check(workload), "");
}

using ConvLarge = ConvSampled;
CORTADO_ON_GPU(ConvLarge);

TEST_P(ConvLarge, RunsWithNoWorkspace) {
  const std::string x = "x=bf16[1x256x120x192]:nhwc ";
  const std::string w = "w=bf16[256x256x3x3]:nhwc ";
  const std::string y = "y=bf16[1x256x120x192]:nhwc pad=1,1";
  for (const std::string& line : {"conv_fprop " + x + w + y, "conv_dgrad d" + x + w + "d" + y,
                                  "conv_wgrad " + x + "d" + w + "d" + y}) {
    expect_samples_match(Problem::parse(line), {.workspace_limit = 0, .tune = true});
  }
}

// With several jobs for each block, Hopper's patches pass through registers. Edges are ragged.
TEST_P(ConvLarge, FewChannelsOverManyPixels) {
  for (const auto& [c, k, side] : {std::tuple{16, 24, 3}, {24, 64, 3}, {32, 8, 1}, {64, 32, 3}}) {
    const std::string x = fmt::format("x=bf16[19x{}x61x67]:nhwc ", c);
    const std::string w = fmt::format("w=bf16[{0}x{1}x{2}x{2}]:nhwc ", k, c, side);
    const std::string y = fmt::format("y=bf16[19x{0}x61x67]:nhwc pad={1},{1}", k, side / 2);
    for (const std::string& line : {"conv_fprop " + x + w + y, "conv_dgrad d" + x + w + "d" + y,
                                    "conv_wgrad " + x + "d" + w + "d" + y}) {
      const Problem problem = Problem::parse(line);
      expect_samples_match(problem);
      for (const Choice& choice : list_choices(problem, device())) {
        if (choice.engine == "sm90_patch" && choice.declined.empty())
          expect_samples_match(problem, {.engine = choice.name()});
      }
    }
  }
}

TEST_P(ConvLarge, IsRightPastTwoBillionElements) {
  for (const char* line : {
           "conv_fprop x=f16[1x32x8192x8193] w=f16[1x32x1x1] y=f16[1x1x8192x8193]",
           "conv_dgrad dx=f16[1x32x8192x8193] w=f16[1x32x1x1] dy=f16[1x1x8192x8193]",
           "conv_fprop x=bf16[1100x64x256x256]:nhwc w=bf16[64x64x1x1]:nhwc "
           "y=bf16[1100x64x256x256]:nhwc",
           "conv_dgrad dx=bf16[520x64x256x256]:nhwc w=bf16[64x64x3x3]:nhwc "
           "dy=bf16[520x64x128x128]:nhwc stride=2,2 pad=1,1",
           "conv_wgrad x=bf16[1100x64x256x256]:nhwc dw=f32[64x64x3x3]:nhwc "
           "dy=bf16[1100x64x32x32]:nhwc stride=8,8",
           "conv_fprop x=bf16[1x1x4400000000] w=bf16[8x1x3] y=bf16[1x8x4400000] stride=1000",
       }) {
    expect_samples_match(Problem::parse(line));
  }
}

}  // namespace
}  // namespace cortado::test
