// Which steps are timed on a card that the cost models were not fitted to.
#include "runtime/build_config.hpp"

#if CORTADO_WITH_CUDA

#include <algorithm>

#include "cortado/conv.hpp"
#include "cortado/pointwise.hpp"
#include "graph/passes/timing.hpp"
#include "runtime/cards.hpp"
#include "support/devices.hpp"
#include "support/scratch.hpp"

namespace cortado::test {
namespace {

// Two equal long convolutions, a short one, and a long sum.
Graph long_and_short_steps() {
  Graph graph;
  const auto external = [&](const Tensor& tensor) {
    graph.external(tensor);
    return tensor;
  };
  for (const int64_t batch : {64, 64, 4}) {
    const int64_t channels = 2 * batch;
    const Tensor x = external(Tensor::channels_last(DataType::f16, {batch, channels, 28, 28}));
    const Tensor w = external(Tensor::channels_last(DataType::f16, {channels, channels, 3, 3}));
    graph.add(ConvForward{x, w, external(Tensor::like(x)), {.pad = {1, 1}}});
  }
  graph.add(Reduce{external(Tensor::packed(DataType::f32, {1})),
                   external(Tensor::packed(DataType::f32, {1 << 26}))});
  return graph;
}

TEST(Contests, AreTheLongProductsEachOnce) {
  const Graph graph = long_and_short_steps();
  Program program(graph, Device::described("l4"), {});
  const std::vector<Contest> contests = list_contests(program);
  ASSERT_EQ(contests.size(), 1);
  expect_holds(contests[0].key, "conv_fprop x=f16[64x128x28x28]");
  const std::vector<Option>& rivals = contests[0].rivals;
  ASSERT_GT(rivals.size(), 1);
  EXPECT_EQ(rivals[0].choice.name(), program.estimate(contests[0].problem).name());
  EXPECT_TRUE(time_what_matters(program).empty());  // the card is not there
}

class TimedSteps : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    setenv("CORTADO_CACHE_DIR", std::filesystem::current_path().c_str(), 1);
    unsetenv("CORTADO_NO_TIMING");
  }
  void TearDown() override { setenv("CORTADO_CACHE_DIR", previous_.c_str(), 1); }

  static int64_t count_timed(const Device& card, const GraphOptions& options = {}) {
    const Executable executable(long_and_short_steps(), card, options);
    return std::ranges::count_if(executable.steps(), [](const Step& step) {
      return std::ranges::count(step.notes, "chosen by timing") > 0;
    });
  }

 private:
  const char* setting_ = std::getenv("CORTADO_CACHE_DIR");
  std::string previous_ = setting_ != nullptr ? setting_ : "";
  ScratchFolder folder_;
};
CORTADO_ON_GPU(TimedSteps);

TEST_P(TimedSteps, OnceAndOnlyOnOtherCards) {
  Device other = device();
  other.name = "Some other card";
  other.shared_bytes = std::min(other.shared_bytes, Device::described("l4").shared_bytes);
  other.architecture = std::min(other.architecture, 89);
  EXPECT_EQ(count_timed(other, {.plan = {.deterministic = true}}), 0);
  if (costs_are_fitted(device())) {
    EXPECT_EQ(count_timed(device()), 0);
  }
  EXPECT_FALSE(std::filesystem::exists("tuning"));

  EXPECT_EQ(count_timed(other), 2);
  reset_peak_memory(DeviceKind::cuda);
  EXPECT_EQ(count_timed(other), 2);
  const MemoryUse use = memory_use(DeviceKind::cuda);
  EXPECT_EQ(use.peak, use.now) << "it made scratch operands again";
}

}  // namespace
}  // namespace cortado::test

#endif
