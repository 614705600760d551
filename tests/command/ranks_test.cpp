// Training under mpirun, held to one process on the joined batch.
#include "command/ranks.hpp"

namespace cortado::test {
namespace {

const std::string kTrain = "'" CORTADO_COMMAND "' train -cpu -solver solver ";

class Ranks : public RanksTest {
 protected:
  void SetUp() override {
    need_mpi();
    RanksTest::SetUp();
  }

  int launch(int ranks, const std::string& flags) {
    return shell(fmt::format("{}-n {} {}{}", kMpirun, ranks, kTrain, flags));
  }

  // Starts three ranks, runs `action` once they train, and returns mpirun's status. In the action,
  // `rank N` prints that rank's process id.
  int disturb(const std::string& flags, const std::string& action,
              const std::string& mpirun_flags = "") {
    put_file("rank.sh", "echo $$ >pid$OMPI_COMM_WORLD_RANK; echo $PPID >pidmpirun; exec " + kTrain +
                            kEndless + flags);
    return shell(fmt::format(R"sh(
      rank() {{ cat "pid$1"; }}
      await() {{ for i in $(seq 6000); do grep -q "$1" out && return; sleep 0.01; done; }}
      : >out; {}-n 3 sh rank.sh >>out 2>&1 & job=$!
      await 'Test net output'; {}
      wait $job; status=$?; cat out
      for n in 0 1 2; do
        for i in $(seq 500); do grep -qs '^State:.[RSTD]' /proc/$(rank $n)/status || continue 2; sleep 0.01; done
        echo "rank $n lives on"; kill -KILL $(rank $n)
      done
      exit $status)sh",
                             kMpirun + mpirun_flags, action));
  }
};

TEST_F(Ranks, TwoAndThreeMatchOneProcessOnTheJoinedBatch) {
  for (const std::string flags :
       {"", "-set iter_size=2 -set clip_gradients=0.5 -set max_iter=0 -set epochs=3"}) {
    ASSERT_EQ(shell(kTrain + flags), 0) << log;
    const std::vector<double> logged = results();
    const std::string weights = flags.empty() ? "toy_iter_8.caffemodel" : "toy_iter_9.caffemodel";
    const std::vector<double> scores = scores_of(weights);
    for (const int ranks : {2, 3}) {
      SCOPED_TRACE(fmt::format("{} ranks {}", ranks, flags));
      std::filesystem::remove(weights);
      ASSERT_EQ(launch(ranks, fmt::format("{} -batch {}", flags, 12 / ranks)), 0) << log;
      EXPECT_EQ(count_of("Optimization Done"), 1);
      expect_close(results(), logged);
      expect_close(scores_of(weights), scores);
    }
  }
}

TEST_F(Ranks, ASnapshotResumesOnAnotherNumberOfRanks) {
  ASSERT_EQ(shell(kTrain), 0) << log;
  const std::vector<double> scores = scores_of("toy_iter_8.caffemodel");
  ASSERT_EQ(shell("rm toy_iter_*"), 0);
  ASSERT_EQ(launch(3, "-batch 4 -resume -set max_iter=3"), 0) << log;
  ASSERT_EQ(launch(2, "-batch 6 -resume -set max_iter=6"), 0) << log;
  expect_holds(log, "Resuming from toy_iter_3.solverstate");
  ASSERT_EQ(shell(kTrain + "-snapshot toy_iter_6.solverstate"), 0) << log;
  expect_close(scores_of("toy_iter_8.caffemodel"), scores);
}

// Ranks that ended with different weights would fail the run.
TEST_F(Ranks, StayEqualWithNoSeedAndWithOverflowingGradients) {
  ASSERT_EQ(shell("sed -i 's/top: \"loss\"/& loss_weight: 200/' net"), 0);
  ASSERT_EQ(launch(3,
                   "-precision fp16 -set random_seed=-1 -set base_lr=1e-4 -set max_iter=24 "
                   "-metrics lines -log_dir ."),
            0)
      << log;
  EXPECT_LT(number_after("Test loss: "), results().front());
  // MPI may print warnings of its own, which are no part of the log's file.
  data::write_file("printed", log);
  EXPECT_EQ(shell("grep -E '^[IWE][0-9]{4} ' printed | diff - cortado.INFO"), 0) << log;
  shell("grep -c iterations_per_second lines; ls cortado.log.* | wc -l");
  EXPECT_EQ(log, "12\n1\n");
  // The first step did overflow, and so changed nothing.
  ASSERT_EQ(launch(3, "-precision fp16 -set max_iter=1 -set test_interval=1"), 0) << log;
  const std::vector<double> losses = numbers_in(log, std::regex("Test loss: (.*)"));
  ASSERT_EQ(losses.size(), 4);  // the whole set and two batches, before and after
  EXPECT_EQ(losses[2], losses[0]);
}

// With the rate at 0 the statistics are all that changes. Two ranks see the batches of iter_size 2,
// and after one step the mean of their statistics is the plain mean of those two batches'.
TEST_F(Ranks, AverageBatchNormStatistics) {
  ASSERT_EQ(shell("sed -i 's/include { stage: \"norm\" }/batch_norm_param { "
                  "moving_average_fraction: 1 }/' net"),
            0);
  const std::string flags =
      "-batch 2 -set base_lr=0 -set max_iter=1 -set test_interval=1 -set test_initialization=false "
      "-set display=0 ";
  for (const char* last : {"-set snapshot_after_train=true", "-set snapshot_after_train=false"}) {
    ASSERT_EQ(shell(kTrain + flags + "-set iter_size=2 -set snapshot_prefix=one"), 0) << log;
    const std::vector<double> logged = results();
    ASSERT_EQ(launch(2, flags + last), 0) << log;
    expect_close(results(), logged);
  }
  expect_close(scores_of("toy_iter_1.caffemodel"), scores_of("one_iter_1.caffemodel"));
}

TEST_F(Ranks, ASignalToAnyRankGivesOneSnapshot) {
  ASSERT_EQ(disturb("", "kill -HUP $(rank 1); await solverstate; sleep 0.2; kill -INT $(rank 2)"),
            0)
      << log;
  EXPECT_EQ(count_of("stopped early"), 1);
  EXPECT_EQ(count_of("Snapshotting solver state"), 2) << log;
  EXPECT_EQ(snapshots(), 2);
}

TEST_F(Ranks, CtrlCLeavesOneSnapshotThatResumes) {
  disturb("", "kill -INT $(rank mpirun)", "--mca odls_base_sigkill_timeout 3 ");
  EXPECT_EQ(count_of("lives on"), 0) << log;
  ASSERT_EQ(snapshots(), 1) << log;
  ASSERT_EQ(shell(kTrain + kResumeAndEnd), 0) << log;
  expect_holds(log, "Resuming from");
}

TEST_F(Ranks, AKilledRankEndsTheOthers) {
  EXPECT_EQ(disturb("", "kill -KILL $(rank 1)"), 128 + 9) << log;
  expect_holds(log, "rank 1");
  EXPECT_EQ(count_of("lives on"), 0) << log;
}

TEST_F(Ranks, AStuckRankEndsTheOthers) {
  EXPECT_EQ(disturb("-rank_timeout 5", "kill -STOP $(rank 1)"), 1) << log;
  expect_holds(log, "waited 5 s for the others to ");
  EXPECT_EQ(count_of("lives on"), 0) << log;
}

TEST_F(Ranks, MistakesStopAllWithOneMessage) {
  // Not mpirun's own "A : B", on which Open MPI 5.0.7 crashes.
  put_file("rank.sh", "shift $OMPI_COMM_WORLD_RANK; exec " + kTrain + "$1");
  const auto pair = [](const std::string& first, const std::string& second) {
    return fmt::format("{}--mca odls_base_sigkill_timeout 0 -n 2 sh rank.sh '{}' '{}'", kMpirun,
                       first, second);
  };
  ASSERT_EQ(shell(kTrain + "-set snapshot_prefix=other; sed 's/ shuffle: true//' -i net; sed "
                           "'s/test_iter.*loss: true//' -i solver"),
            0);
  const std::pair<std::string, std::string> cases[] = {
      {pair("", "-set base_lr=0.5"), "rank 1 has `base_lr: 0.5` where rank 0 has `base_lr: 0.02`"},
      {pair("", "-batch 5"), "`batch_size: 5`"},
      {pair("", "-weights other_iter_8.caffemodel"), "rank 1 has `weights with the hash"},
      {pair("", "-solver absent"), "rank 1: cannot read absent"},
      {kMpirun + "-n 2 '" CORTADO_COMMAND "' train -solver solver -gpu 99", "-gpu 99: "},
      {pair("-set base_lr=3e38", "-set base_lr=3e38"), "the loss is"},
      // The labels run 0, 1, 2, so rank 1 alone meets one that is out of range.
      {pair("-batch 2 -set classes=2", "-batch 2 -set classes=2"), "cortado: rank 1: net:"}};
  for (const auto& [command, words] : cases) {
    SCOPED_TRACE(command);
    EXPECT_EQ(shell(command), 1);
    expect_holds(log, words);
    EXPECT_EQ(count_of("cortado: "), 1) << log;
    EXPECT_EQ(snapshots(), 1);
  }
  expect_holds(log, "00000002");
}

TEST_F(Ranks, ALevelDbIsRefusedWithARemedy) {
  if (run("convert_mnist_data -backend leveldb images labels level") != 0) GTEST_SKIP() << log;
  ASSERT_EQ(shell("rm -r db && mv level db"), 0);
  EXPECT_EQ(launch(2, ""), 1);
  expect_holds(log, "for several, use LMDB");
}

TEST_F(Ranks, TheCommandNeedsMpiOnlyUnderALauncher) {
  ASSERT_EQ(
      shell("cp '" CORTADO_COMMAND "' alone && ldd alone && ./alone train -cpu -solver solver"), 0)
      << log;
  EXPECT_EQ(count_of("libmpi"), 0);
  EXPECT_EQ(shell("SLURM_STEP_NUM_TASKS=2 ./alone train -cpu -solver solver"), 1);
  expect_holds(log, "this build has no libcortado_mpi.so");
}

}  // namespace
}  // namespace cortado::test
