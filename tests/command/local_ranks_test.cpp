// Ranks that the command starts itself: CPU processes, or NCCL ranks that share GPU 0 over
// loopback.
#include <algorithm>

#include "command/ranks.hpp"
#include "support/gpu.hpp"

namespace cortado::test {
namespace {

class LocalRanks : public RanksTest, public testing::WithParamInterface<DeviceKind> {
 protected:
  void SetUp() override {
    if (on_gpu()) need_gpu();
    RanksTest::SetUp();
  }

  static bool on_gpu() { return GetParam() == DeviceKind::cuda; }
  static std::string train(int ranks) {
    std::string device = on_gpu() ? "-gpu 0" : fmt::format("-cpu -cpu_ranks {}", ranks);
    for (int i = 1; i < ranks && on_gpu(); ++i) device += ",0";
    return fmt::format("'" CORTADO_COMMAND "' train -solver solver -precision fp32 {} ", device);
  }
  int launch(int ranks, const std::string& flags) {
    return shell("timeout 100 " + train(ranks) + flags);
  }

  // Starts two ranks, runs `action` once they train, and returns the command's status. In the
  // action, $job is the command's process id, and `rank N` prints that rank's.
  int disturb(const std::string& flags, const std::string& action) {
    return shell(fmt::format(R"sh(
      await() {{ for i in $(seq 6000); do grep -q "$1" out && return; sleep 0.01; done; }}
      : >out; {} >>out 2>&1 & job=$!
      await 'Test net output'; sleep 0.3
      ranks=$(grep -ls "^PPid:.$job\$" /proc/[0-9]*/status | cut -d/ -f3)
      rank() {{ for pid in $ranks; do grep -qz "^CORTADO_LOCAL_RANK=$1 " /proc/$pid/environ && echo $pid; done; }}
      {}
      wait $job; status=$?; cat out
      for pid in $ranks; do
        for i in $(seq 1000); do grep -qs '^State:.[RSTD]' /proc/$pid/status || continue 2; sleep 0.01; done
        echo "$pid lives on"; kill -KILL $pid
      done
      exit $status)sh",
                             train(2) + kEndless + flags, action));
  }
};
INSTANTIATE_TEST_SUITE_P(Cpu, LocalRanks, testing::Values(DeviceKind::cpu));
INSTANTIATE_TEST_SUITE_P(Gpu, LocalRanks, testing::Values(DeviceKind::cuda));

TEST_P(LocalRanks, TwoMatchOneProcessOnTheJoinedBatch) {
  ASSERT_EQ(launch(1, ""), 0) << log;
  const std::vector<double> logged = results(), scores = scores_of("toy_iter_8.caffemodel");
  std::filesystem::remove("toy_iter_8.caffemodel");
  ASSERT_EQ(launch(2, "-batch 6"), 0) << log;
  EXPECT_EQ(count_of("Optimization Done"), 1);
  expect_close(results(), logged);
  expect_close(scores_of("toy_iter_8.caffemodel"), scores);
}

TEST_P(LocalRanks, ThreeMatchOneWithClippingAndIterSize) {
  const std::string flags = "-set iter_size=2 -set clip_gradients=0.5 ";
  ASSERT_EQ(launch(1, flags), 0) << log;
  const std::vector<double> logged = results();
  ASSERT_EQ(launch(3, flags + "-batch 4"), 0) << log;
  expect_close(results(), logged);
}

// Ranks that ended with different weights would fail the run.
TEST_P(LocalRanks, GradientsInBf16RoundButStayEqual) {
  ASSERT_EQ(launch(2, "-batch 6"), 0) << log;
  const std::vector<double> exact = results();
  ASSERT_EQ(launch(2, "-batch 6 -reduce_bf16"), 0) << log;
  EXPECT_NE(results(), exact);
  expect_close(results(), exact, 0.01);
}

TEST_P(LocalRanks, LossScalingRecoversAlikeFromOverflow) {
  ASSERT_EQ(shell("sed -i 's/top: \"loss\"/& loss_weight: 200/' net"), 0);
  ASSERT_EQ(launch(2, "-precision fp16 -set base_lr=1e-4 -set max_iter=24"), 0) << log;
  EXPECT_LT(number_after("Test loss: "), results().front());
}

// The labels run 0, 1, 2, so rank 1 is the first to meet one that is out of range. Nothing makes
// the host look before the first snapshot is due.
TEST_P(LocalRanks, ACheckThatFailsOnOneRankHoldsBackEverySnapshot) {
  ASSERT_EQ(shell("sed 's/ shuffle: true//' -i net; sed 's/test_iter.*loss: true//' -i solver"), 0);
  EXPECT_EQ(launch(2, "-batch 2 -set classes=2 -set display=0 -set max_iter=1 -set snapshot=1"), 1);
  expect_holds(log, "cortado: rank 1: net:");
  EXPECT_EQ(count_of("cortado: "), 1) << log;
  EXPECT_EQ(count_of("Snapshotting") + snapshots(), 0) << log;
}

TEST_P(LocalRanks, ALossThatIsNotFiniteStopsAll) {
  EXPECT_EQ(launch(2, "-set base_lr=3e38"), 1);
  expect_holds(log, "the loss is");
  EXPECT_EQ(count_of("cortado: "), 1) << log;
  EXPECT_EQ(snapshots(), 0);
}

TEST_P(LocalRanks, ATraceHasEachBucketBeforeTheUpdate) {
  ASSERT_EQ(launch(2, "-trace trace"), 0) << log;
  log = data::read_file("trace");
  const std::vector<double> bytes = numbers_in(log, std::regex(R"("bytes": (\d+))"));
  // The pass, two buckets (their parameters start 64 floats apart), the status and the update.
  EXPECT_EQ(bytes, (std::vector<double>{0, 4 * (70016 + 704 + 2112 + 3), 4 * (64 + 4), 4, 0}));
  const std::vector<double> starts = numbers_in(log, std::regex(R"("ts": ([\d.]+))"));
  EXPECT_TRUE(std::is_sorted(starts.begin(), starts.end())) << log;
  expect_holds(log, "gradients up to wide backward");
}

TEST_P(LocalRanks, SignalsGiveOneSnapshotEachThatResumes) {
  ASSERT_EQ(disturb("", "kill -HUP $(rank 1); await solverstate; sleep 0.2; kill -INT $job"), 0)
      << log;
  EXPECT_EQ(count_of("stopped early"), 1);
  EXPECT_EQ(snapshots(), 2) << log;
  ASSERT_EQ(launch(1, kResumeAndEnd), 0) << log;
  expect_holds(log, "Resuming from");
}

// With NCCL, the other rank may notice first.
TEST_P(LocalRanks, AKilledRankEndsTheOthers) {
  EXPECT_EQ(disturb("", "kill -KILL $(rank 1)"), 1) << log;
  EXPECT_GE(count_of("rank 1 died of signal 9") + count_of("rank 0: NCCL failed"), 1) << log;
  EXPECT_EQ(count_of("lives on"), 0) << log;
}

TEST_P(LocalRanks, AStuckRankEndsTheOthers) {
  const int seconds = on_gpu() ? 12 : 4;  // it must cover the start too
  EXPECT_EQ(disturb(fmt::format("-rank_timeout {}", seconds), "kill -STOP $(rank 1)"), 1) << log;
  expect_holds(log, fmt::format("rank 0 waited {} s for the others to ", seconds));
  EXPECT_EQ(count_of("lives on"), 0) << log;
}

TEST_P(LocalRanks, NoneOutlivesTheCommand) {
  EXPECT_EQ(disturb("", "kill -KILL $job"), 128 + 9) << log;
  EXPECT_EQ(count_of("lives on"), 0) << log;
}

class GpuRanksUnderMpi : public RanksTest {
 protected:
  void SetUp() override {
    need_gpu();
    need_mpi();
    RanksTest::SetUp();
  }
};

TEST_F(GpuRanksUnderMpi, TwoMatchOneCpuProcess) {
  const std::string train = "'" CORTADO_COMMAND "' train -solver solver -precision fp32 ";
  ASSERT_EQ(shell(train + "-cpu"), 0) << log;
  const std::vector<double> logged = results();
  ASSERT_EQ(shell(kMpirun + "-n 2 " + train + "-gpu 0,0 -batch 6"), 0) << log;
  expect_close(results(), logged, 1e-4);
}

}  // namespace
}  // namespace cortado::test
