// Cases with known answers, which hold the reference to account too, and problems that are refused.
#include "cortado/conv.hpp"

#include <cmath>
#include <limits>

#include "cortado/error.hpp"
#include "support/devices.hpp"

namespace cortado::test {
namespace {

using verify::integers;
using verify::listed;
using Numbers = std::vector<double>;
using Fillers = std::map<std::string, verify::Filler>;

class Conv : public OnEachDevice {
 protected:
  // Every engine must give exactly the reference's values, and those must be these.
  void expect_values(const std::string& line, const Fillers& fillers, const std::string& output,
                     const Numbers& values) const {
    const verify::Case test_case = {Problem::parse(line), fillers, 0};
    expect_matches_reference(test_case);
    EXPECT_EQ(verify::Trial(test_case, device()).expected(output), values) << line;
  }

  void expect_exact(const std::string& line) const {
    expect_matches_reference({Problem::parse(line), {{"*", integers(-2, 2)}}, 0});
  }

  // The three passes of one layer.
  void expect_exact(const std::string& x, const std::string& w, const std::string& y,
                    const std::string& settings) const {
    expect_exact("conv_fprop x=" + x + " w=" + w + " y=" + y + " " + settings);
    expect_exact("conv_dgrad dx=" + x + " w=" + w + " dy=" + y + " " + settings);
    expect_exact("conv_wgrad x=" + x + " dw=" + w + " dy=" + y + " " + settings);
  }
};
CORTADO_ON_EACH_DEVICE(Conv);

TEST_P(Conv, FollowsTheDefinition) {
  const Fillers ramp = {{"x", listed({1, 2, 3, 4})}, {"w", listed({1, 10})}};
  const std::string forward = "conv_fprop x=f32[1x1x4] w=f32[1x1x2] ";
  expect_values(forward + "y=f32[1x1x3]", ramp, "y", {21, 32, 43});
  expect_values(forward + "y=f32[1x1x3] flip=1", ramp, "y", {12, 23, 34});
  expect_values(forward + "y=f32[1x1x2] dilation=2", ramp, "y", {31, 42});
  expect_values(forward + "y=f32[1x1x3] stride=2 pad=1", ramp, "y", {10, 32, 4});
  expect_values("conv_fprop x=f32[1x1x4] w=f32[1x1x2x3] y=f32[1x1x3] unshared=1",
                {{"x", listed({1, 2, 3, 4})}, {"w", listed({1, 2, 3, 10, 20, 30})}}, "y",
                {21, 64, 129});
  expect_values("conv_dgrad dy=f32[1x1x2] w=f32[1x1x3] dx=f32[1x1x5] stride=2",
                {{"dy", listed({1, 2})}, {"w", listed({1, 10, 100})}}, "dx", {1, 10, 102, 20, 200});
  expect_values("conv_wgrad x=f32[1x1x4] dy=f32[1x1x3] dw=f32[1x1x2] alpha=2 beta=-1",
                {{"x", listed({1, 2, 3, 4})}, {"dy", listed({1, 10, 100})}, {"dw", listed({2})}},
                "dw", {640, 862});
}

TEST_P(Conv, AppliesTheActivationLast) {
  expect_values(
      "conv_fprop x=f32[1x1x3] w=f32[1x1x1] y=f32[1x1x3] bias=f32[1] addend=f32[1x1x3] alpha=2 "
      "beta=3 activation=relu6",
      {{"x", listed({-4, 0, 4})},
       {"w", listed({1})},
       {"y", listed({1})},
       {"bias", listed({-1})},
       {"addend", listed({2})}},
      "y", {0, 4, 6});
}

TEST_P(Conv, StrideAboveTheFilterWritesZerosBetween) {
  Numbers dx;
  for (int i = 0; i < 8 * 25; ++i) dx.push_back(i % 25 / 5 % 2 == 0 && i % 5 % 2 == 0 ? 8 : 0);
  for (const std::string type : {"f32", "bf16"}) {
    expect_values("conv_dgrad dy=" + type + "[1x8x3x3]:nhwc w=" + type +
                      "[8x8x1x1]:nhwc dx=" + type + "[1x8x5x5]:nhwc stride=2,2",
                  {{"*", listed({1})}}, "dx", dx);
  }
}

TEST_P(Conv, GroupsStayApartAtBatchOne) {
  Numbers eights(8, 0);
  eights.resize(16, 1);
  const verify::Filler last = listed({0, 0, 0, 1});
  expect_values("conv_fprop x=f16[1x4x1x1] w=f16[16x2x1x1] y=f16[1x16x1x1] groups=2",
                {{"x", last}, {"w", listed({1})}}, "y", eights);
  expect_values("conv_dgrad dy=f16[1x16x1x1] w=f16[16x2x1x1] dx=f16[1x4x1x1] groups=2",
                {{"dy", listed(eights)}, {"w", listed({1})}}, "dx", {0, 0, 8, 8});
  Numbers dw(16, 0);
  for (int k = 8; k < 16; ++k) dw.insert(dw.end(), {0, 1});
  expect_values("conv_wgrad x=f16[1x4x1x1] dy=f16[1x16x1x1] dw=f16[16x2x1x1] groups=2",
                {{"x", last}, {"dy", listed({1})}}, "dw", dw);
}

TEST_P(Conv, PadsEachBorderByItsOwnAmount) {
  Numbers y;
  for (int channel = 0; channel < 8; ++channel) {
    y.push_back(3);
    y.insert(y.end(), 61, 4);
    y.insert(y.end(), {3, 2});
  }
  const std::string images = "x=bf16[1x8x1x64]:nhwc y=bf16[1x8x1x64]:nhwc pad=0,1 pad_after=0,2 ";
  expect_values("conv_fprop " + images + "w=bf16[8x1x1x4]:nhwc groups=8", {{"*", listed({1})}}, "y",
                y);
  expect_values("conv_fprop " + images + "w=bf16[8x8x1x4]:nhwc",
                {{"x", listed({1})}, {"w", listed({0.125})}}, "y", y);
}

TEST_P(Conv, TakesOddChannelsAndAlignments) {
  expect_exact("f16[1x90x8x8]:nhwc", "f16[45x90x2x2]:nhwc", "f16[1x45x5x5]:nhwc",
               "stride=2,2 pad=1,1");
  expect_exact("bf16[3x1x28x28]:nhwc", "bf16[20x1x5x5]:nhwc", "bf16[3x20x24x24]:nhwc", "");
  expect_exact("f32[2x3x9x9]:nhwc", "f32[67x3x3x3]:nhwc", "f32[2x67x7x7]:nhwc", "math=tf32");
  expect_exact("f16[2x9x7x7]:nhwc", "f16[9x3x3x3]:nhwc", "f16[2x9x5x5]:nhwc", "groups=3");
  expect_exact("bf16[2x16x7x7]:nhwc@2", "bf16[16x16x3x3]:nhwc@4", "bf16[2x16x5x5]:nhwc@8", "");
}

TEST_P(Conv, SizeOneAxesChooseNoLayout) {
  expect_exact("f16[1x1x100x100]", "f16[64x1x3x3]:nhwc", "f16[1x64x98x98]", "");
  expect_exact("f16[1x16x1x9]:7,1,3,16", "f16[8x16x1x1]:16,1,5,3", "f16[1x8x1x9]:1,1,1,8", "");
}

TEST_P(Conv, LeavesGapsAlone) {
  expect_exact("f32[2x2x7x7]:160,80,11,1", "f32[3x2x3x3]:24,12,4,1", "f32[2x3x5x5]:120,40,8,1", "");
}

TEST_P(Conv, TakesEmptyOperands) {
  expect_exact("f32[0x2x4x4]", "f32[3x2x3x3]", "f32[0x3x2x2]", "");
  expect_exact("f32[2x0x4x4]", "f32[3x0x3x3]", "f32[2x3x2x2]", "");
  expect_exact("f32[2x2x4x4]", "f32[0x2x3x3]", "f32[2x0x2x2]", "");
  expect_exact("f32[2x2x0x4]", "f32[3x2x1x3]", "f32[2x3x2x2]", "pad=1,0");
}

TEST_P(Conv, TakesLargeStridesAndDilations) {
  expect_exact("bf16[2x8x40x40]:nhwc", "bf16[8x8x20x20]:nhwc", "bf16[2x8x2x2]:nhwc",
               "stride=20,20");
  expect_exact("bf16[2x8x30x30]:nhwc", "bf16[8x8x3x3]:nhwc", "bf16[2x8x30x30]:nhwc",
               "dilation=1000,24 pad=1000,24");
  expect_exact("bf16[1x8x3]:nhwc", "bf16[8x8x2]:nhwc", "bf16[1x8x3]:nhwc",
               "stride=1000000000 pad=1000000000");
}

TEST_P(Conv, InheritsNoGridLimit) {
  // The filters have gaps, so the im2col baseline declines, and does not launch 70000 times.
  expect_exact("f16[70000x2x2]:nhwc", "f16[2x2x2]:8,1,3", "f16[70000x2x1]:nhwc", "");
  expect_exact("f32[1x70000x2x2]:nhwc", "f32[70000x1x2x2]:8,8,3,1", "f32[1x70000x1x1]:nhwc",
               "groups=70000");
}

TEST_P(Conv, NanStaysNan) {
  const auto one_nan = [](int64_t index, std::mt19937_64& /*random*/) {
    return index == 40 ? std::numeric_limits<double>::quiet_NaN() : 1.0;
  };
  for (const std::string type : {"f32", "bf16", "f16"}) {
    const verify::Case test_case = {
        Problem::parse("conv_fprop x=" + type + "[1x16x9x9]:nhwc w=" + type +
                       "[16x16x3x3]:nhwc y=" + type + "[1x16x7x7]:nhwc math=tf32 activation=relu6"),
        {{"x", one_nan}, {"w", integers(-1, 1)}},
        0};
    expect_matches_reference(test_case);
    EXPECT_TRUE(std::isnan(verify::Trial(test_case, device()).expected("y")[3 * 7 + 3]));
  }
}

using ConvOnGpu = OnEachDevice;
CORTADO_ON_GPU(ConvOnGpu);

// One chain of 4,608 terms is out by 1.2e-6 of the typical result, and TF32 by 3e-4.
TEST_P(ConvOnGpu, LongSumsAndStemGradientsKeepFp32Accuracy) {
  for (const char* line :
       {"conv_dgrad dy=f32[1x512x7x7]:nhwc w=f32[512x32x3x3]:nhwc dx=f32[1x32x7x7]:nhwc pad=1,1",
        "conv_dgrad dy=f32[2x64x16x16]:nhwc w=f32[64x3x7x7]:nhwc dx=f32[2x3x32x32]:nhwc pad=3,3 "
        "stride=2,2 math=tf32"}) {
    const Problem problem = Problem::parse(line);
    const bool stem = problem.as<ConvBackwardData>()->math == Math::tf32;
    if (stem && device().architecture < 80) continue;
    verify::Trial trial({problem}, device());
    EXPECT_EQ(trial.run(Plan(problem, device(), {.engine = stem ? "direct" : "general"})), "");
    const Numbers got = trial.result("dx");
    const Numbers& want = trial.expected("dx");
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < want.size(); ++i) {
      error = std::hypot(error, got[i] - want[i]);
      size = std::hypot(size, want[i]);
    }
    EXPECT_LT(error / size, 3e-7) << line;
  }
}

TEST_P(Conv, InfinityStaysInfinite) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  expect_values(
      "conv_dgrad dy=f32[1x4x1x2]:nhwc w=f32[4x1x1x1]:nhwc dx=f32[1x1x1x2]:nhwc math=tf32",
      {{"dy", listed({kInfinity, 1, 1, 1, 1, 1, 1, 1})}, {"w", listed({-1})}}, "dx",
      {-kInfinity, -4});
}

TEST_P(Conv, RepeatsItsBits) {
  for (const std::string type : {"f32", "bf16"}) {
    const Problem problem =
        Problem::parse("conv_wgrad x=" + type + "[16x32x20x20]:nhwc dy=" + type +
                       "[16x32x18x18]:nhwc dw=f32[32x32x3x3]:nhwc");
    verify::Trial trial({problem, {}, 6e-5}, device());  // the sweep's bound for 5,184 terms
    std::vector<Numbers> results;
    for (int run = 0; run < 3; ++run) {
      EXPECT_EQ(trial.run(Plan(problem, device(), {.deterministic = true, .tune = true})), "");
      results.push_back(trial.result("dw"));
    }
    EXPECT_EQ(results[0], results[1]);
    EXPECT_EQ(results[0], results[2]);
  }
}

TEST(ConvSizes, InvertEachOther) {
  const ConvGeometry geometry = {.stride = {2, 3}, .dilation = {1, 2}, .pad = {1, 0}, .groups = 2};
  EXPECT_EQ(conv_output_sizes({5, 4, 10, 12}, {6, 2, 3, 2}, geometry), (Dims{5, 6, 5, 4}));
  EXPECT_EQ(conv_input_sizes({5, 6, 5, 4}, {6, 2, 3, 2}, geometry), (Dims{5, 4, 9, 12}));
  EXPECT_THROW(conv_input_sizes({5, 6, 1, 1}, {6, 2, 1, 1}, geometry), Error);
  EXPECT_THROW(conv_input_sizes({5, 7, 5, 4}, {6, 2, 3, 2}, geometry), Error);
}

TEST(ConvCost, CountsOnlyThePixelsThatAreRead) {
  const Problem forward =
      Problem::parse("conv_fprop x=bf16[2x8x10x10] w=bf16[4x8x1x1] y=bf16[2x4x5x5] stride=2,2");
  EXPECT_EQ(forward.flops(), 2 * 2 * 25 * 8 * 4);
  EXPECT_EQ(forward.bytes(), 2 * (2 * 8 * 25 + 32 + 2 * 4 * 25));
  const Problem backward =
      Problem::parse("conv_dgrad dx=bf16[2x8x10x10] w=bf16[4x8x1x1] dy=bf16[2x4x5x5] stride=2,2");
  EXPECT_EQ(backward.bytes(), 2 * (2 * 8 * 100 + 32 + 2 * 4 * 25));
}

TEST(ConvChecks, NameWhatIsWrong) {
  const std::string good = "conv_fprop x=f32[1x4x4x4] w=f32[2x4x3x3] y=f32[1x2x2x2] ";
  const std::pair<std::string, std::string> cases[] = {
      // Rounding -1/2 toward zero would give this one a 1x1 output.
      {"conv_fprop x=f32[1x1x4x4] w=f32[1x1x3x3] y=f32[1x1x1x1] dilation=2,2 stride=2,2",
       "spans 5 pixels"},
      {"conv_fprop x=f32[1x30x4] w=f32[8x7x1] y=f32[1x8x4] groups=4", "30 input channels do not"},
      {"conv_fprop x=f32[1x8x4] w=f32[6x2x1] y=f32[1x6x4] groups=4", "6 filters do not"},
      {"conv_fprop x=f32[1x8x4] w=f32[6x2x1] y=f32[1x6x4]", "reads 2 channels"},
      {"conv_fprop x=f32[1x8] w=f32[6x8] y=f32[1x6]", "one to three spatial axes"},
      {"conv_fprop x=f32[1x8x4] w=f32[6x8x0] y=f32[1x6x5]", "filter's size is 0"},
      {"conv_fprop x=f32[1x8x4] w=f32[6x8x1] y=f32[1x6x3]", "1x6x4"},
      {"conv_fprop x=f32[1x8x4] w=f16[6x8x1] y=f32[1x6x4]", "f16"},
      {"conv_fprop x=u8[1x8x4] w=u8[6x8x1] y=u8[1x6x4]", "u8"},
      {"conv_fprop x=f32[1x8x4] w=f32[6x8x1x3] y=f32[1x6x4] unshared=1", "3 positions"},
      {"conv_wgrad x=f16[1x8x4] dw=bf16[6x8x1] dy=f16[1x6x4]", "dw is bf16"},
      {"conv_dgrad dx=f32[1x8x4] w=f32[6x8x1] dy=f32[1x6x4] bias=f32[6]", "bias"},
      {good + "stride=0,1", "stride is 0"},
      {good + "stride=1", "1 values for 2"},
      {good + "pad=-1,0", "pad is -1"},
      {good + "dilation=4611686018427387904,1", "dilation is"},
      {good + "groups=0", "groups is 0"},
      {good + "unshared=1", "needs 6 axes"},
      {good + "addend=f32[1x2x2x1]", "addend"},
  };
  for (const auto& [line, words] : cases) expect_invalid(Problem::parse(line), words);

  const Tensor image = Tensor::packed(DataType::f32, {1, 4, 5});
  const Tensor w = Tensor::packed(DataType::f32, {2, 2, 1});
  const Tensor apart = Tensor::packed(DataType::f32, {1, 2, 5});
  expect_invalid(ConvForward{image.slice(1, 0, 2), w, image.slice(1, 1, 2)}, "y overlaps x");
  expect_invalid(
      ConvForward{.x = apart, .w = w, .y = image.slice(1, 0, 2), .addend = image.slice(1, 1, 2)},
      "addend overlaps y");
  EXPECT_NO_THROW(Problem(ConvForward{image.slice(1, 0, 2), w, image.slice(1, 2, 2)}).validate());
}

}  // namespace
}  // namespace cortado::test
