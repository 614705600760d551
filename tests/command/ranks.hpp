// What the tests of several ranks share: a toy problem, launchers, and readers of the log.
#pragma once

#include "command/command.hpp"

namespace cortado::test {

inline const std::string kEndless =
    "-set max_iter=2000000000 -set test_interval=2000000000 -set display=0 ";

// Resumes a run that was stopped at an unknown iteration, and ends there.
inline const std::string kResumeAndEnd =
    R"(-resume -set max_iter=$(ls *.solverstate | tr -cd '0-9\n' | sort -n | tail -1))";

// Shared memory and loopback alone, and more ranks than cores. Many tests may run side by side.
// Open MPI leaks, which must not fail a sanitized build; ranks without it are still checked.
// Open MPI 5 refuses version 4's ways to stay off the network and to need no ssh.
inline const std::string kMpirun =
    "ASAN_OPTIONS=detect_leaks=0 "
    "OMP_NUM_THREADS=1 timeout --foreground 100 mpirun --allow-run-as-root --oversubscribe "
    "--bind-to none --stdin none --host localhost:3 --mca pml ob1 --mca btl self,vader "
    "--mca btl_vader_single_copy_mechanism none --mca mpi_yield_when_idle 1 "
    "--mca orte_tmpdir_base \"$PWD\" $(mpirun --version | grep -q ') 4' && "
    "echo --mca plm isolated --mca oob_tcp_if_include lo || echo --mca plm_rsh_agent false) ";

class RanksTest : public CommandTest {
 protected:
  void SetUp() override {
    put_toy_images(50);
    succeed("convert_mnist_data images labels db");
    put_file("net", R"(variables { classes: 3 }
      layer { name: "data" type: "Data" top: "x" top: "label" include { phase: TRAIN }
              transform_param { scale: 0.01 crop_size: 7 mirror: true }
              data_param { source: "db" batch_size: 12 shuffle: true } }
      layer { name: "data" type: "Data" top: "x" top: "label" include { phase: TEST }
              transform_param { scale: 0.01 crop_size: 7 } data_param { source: "db" batch_size: 8 } }
      layer { name: "norm" type: "BatchNorm" bottom: "x" top: "x" include { stage: "norm" } }
      layer { name: "conv" type: "Convolution" bottom: "x" top: "h"
              convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } } }
      layer { name: "tanh" type: "TanH" bottom: "h" top: "h" }
      layer { name: "drop" type: "Dropout" bottom: "h" top: "h" }
      # Wide enough to start a second bucket of gradients.
      layer { name: "wide" type: "InnerProduct" bottom: "h" top: "w"
              inner_product_param { num_output: 700 weight_filler { type: "xavier" } } }
      layer { name: "fc" type: "InnerProduct" bottom: "w" top: "y"
              inner_product_param { num_output: $classes weight_filler { type: "xavier" } } }
      layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }
      layer { name: "acc" type: "Accuracy" bottom: "y" bottom: "label" top: "accuracy" top: "by_class"
              include { phase: TEST } })");
    put_file("solver",
             "net: 'net' base_lr: 0.02 momentum: 0.9 lr_policy: 'fixed' max_iter: 8 display: 2 "
             "average_loss: 2 test_iter: [0, 2] test_interval: 4 test_compute_loss: true "
             "random_seed: 5 snapshot_prefix: 'toy'");
  }

  static void need_mpi() {
    const auto module =
        std::filesystem::path(CORTADO_COMMAND).replace_filename("libcortado_mpi.so");
    if (!std::filesystem::exists(module)) GTEST_SKIP() << "install libopenmpi-dev and build again";
  }

  // Every loss and score in the log.
  std::vector<double> results() const {
    return numbers_in(log, std::regex(R"((?:loss =|loss:|accuracy =|by_class =) (\S+))"));
  }
  // What one process makes of these weights.
  std::vector<double> scores_of(const std::string& weights) {
    succeed("test -cpu -model net -iterations 6 -weights " + weights);
    return results();
  }
  int count_of(const std::string& words) const {
    int count = 0;
    for (size_t at = 0; (at = log.find(words, at)) != std::string::npos; ++at) ++count;
    return count;
  }
  static int snapshots() {
    int count = 0;
    for (const auto& entry : std::filesystem::directory_iterator(".")) {
      count += entry.path().extension() == ".solverstate" ? 1 : 0;
    }
    return count;
  }
  // The log has six digits.
  static void expect_close(const std::vector<double>& found, const std::vector<double>& expected,
                           double tolerance = 2e-5) {
    ASSERT_GE(expected.size(), 5);
    ASSERT_EQ(found.size(), expected.size());
    for (size_t i = 0; i < found.size(); ++i) EXPECT_NEAR(found[i], expected[i], tolerance) << i;
  }
};

}  // namespace cortado::test
