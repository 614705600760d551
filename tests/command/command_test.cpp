// The real command, run as a user would run it.
#include "command/command.hpp"

#include <algorithm>

#include "cortado/device.hpp"
#include "data/formats/dataset.hpp"

namespace cortado::test {
namespace {

class Command : public CommandTest {
 protected:
  Command() {
    put_toy_images(60);
    put_file("net", R"(name: "Toy" variables { batch: 10 }
      layer { name: "data" type: "Data" top: "x" top: "label" transform_param { scale: 0.01 }
              data_param { source: "db" batch_size: $batch } }
      layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 3 } }
      layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }
      layer { name: "acc" type: "Accuracy" bottom: "y" bottom: "label" top: "accuracy" include { stage: "score" } })");
    put_file("solver",
             "net: 'net' base_lr: 0.1 lr_policy: 'fixed' max_iter: 30 display: 10 snapshot_prefix: "
             "'toy'");
    succeed("convert_mnist_data images labels db");
  }
};

TEST_F(Command, TrainsTestsAndResumesWithEveryStyleOfFlag) {
  succeed("train --solver=solver -cpu -set max_iter=20 --set batch=6 --logtostderr=1 -log_dir .");
  EXPECT_EQ(data::read_file("cortado.INFO"), log);
  expect_holds(log, "Using the CPU");
  EXPECT_TRUE(std::regex_search(
      log,
      std::regex(
          R"(\nI\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.cpp:\d+\] Iteration 10 \(\S+ iter/s, \S+s/10 iters\), loss = [\d.]+\n)")));
  expect_holds(succeed("-solver solver train -snapshot=toy_iter_20.solverstate"),
               "Iteration 30, loss = ");
  succeed("test -model net --weights toy_iter_30.caffemodel -iterations 6 -stage score,other");
  expect_holds(log, "Batch 5, accuracy = 1\n");
  EXPECT_LT(number_after("Loss: "), 0.1);
  expect_holds(succeed("train -solver solver -weights toy_iter_20.caffemodel -precision bf16"),
               "Loaded 1 layers: fc");
}

TEST_F(Command, ARunGoesOnInAnotherPrecisionWithAWarning) {
  succeed("train -solver solver -cpu -set max_iter=20 -precision fp16");
  const std::string resume = "train -solver solver -cpu -snapshot toy_iter_20.solverstate ";
  expect_holds(succeed(resume + "-precision auto"), "was in fp16 and goes on in fp32");
  expect_holds(log, "Iteration 30, loss = ");
  EXPECT_EQ(succeed(resume + "-precision fp16").find("goes on in"), std::string::npos);
}

TEST_F(Command, MistakesGetOneMessageAndAFailingStatus) {
  put_file("typo", "layer {\n  nmae: 'x' }");
  const std::pair<std::string, std::string> cases[] = {
      {"trian", "Did you mean \"train\"?"},
      {"train -solvr solver", "Did you mean \"-solver\"?"},
      {"train", "-solver"},
      {"train -solver absent", "cannot read absent"},
      {"train -solver net", "net:1: this file is a net"},
      {"train -solver solver -weights a -snapshot b", "not both"},
      {"train -solver solver -set btach=2", "Did you mean \"batch\"?"},
      {"train -solver solver -set batch=many", "batch_size takes a whole number"},
      {"train -solver solver -precision half", "fp32, tf32, bf16, fp16"},
      {"train -solver solver -gpu 99", "-gpu 99: "},
      {"time -model net -gpu 0,1", "one GPU"},
      {"train -solver solver -gpu 98,99", "rank 0: -gpu 98: "},
      {"train -solver solver -set base_lr=3e38", "the loss is"},
      {"train -solver solver -memory_limit lots", "memory_limit"},
      {"test -model net", "-weights"},
      {"test -model net -weights solver", "not a file of weights"},
      {"time -model typo", "typo:2: LayerParameter has no field \"nmae\""},
      {"time -model net -iterations 0", "iterations"},
      {"convert_mnist_data images labels db", "exists already"},
      {"compute_image_mean", "takes DATABASE"}};
  for (const auto& [arguments, words] : cases) {
    SCOPED_TRACE(arguments);
    const int status = run(arguments);
    EXPECT_TRUE(status == 1 || status == 2) << status;
    const std::string message = log.substr(std::min(log.find("cortado: "), log.size()));
    expect_holds(message, words);
    EXPECT_EQ(message.find('\n'), message.size() - 1);
  }
}

TEST_F(Command, AnswersWithoutAGpu) {
  expect_holds(succeed("--version"), version());
  expect_holds(succeed("train -help"), "--memory_limit");
  expect_holds(succeed("device_query"), "Name:");
  succeed("train -solver solver -set solver_mode=GPU");
  expect_holds(log,
               why_no_cuda().empty() ? "Using GPU 0" : "solver_mode is GPU, but none can be used");
}

TEST_F(Command, HangupSnapshotsAndInterruptStops) {
  const int status =
      shell(R"(
      await() { for i in $(seq 3000); do grep -q "$1" out && return; sleep 0.01; done; kill -KILL $pid; }
      ')" CORTADO_COMMAND
            R"(' train -solver solver -set max_iter=2000000000 -set display=0 2>out & pid=$!
      await Solving; kill -HUP $pid
      await solverstate; sleep 0.1; kill -INT $pid
      await 'stopped early'; wait $pid)");
  EXPECT_EQ(status, 0) << data::read_file("out");
  shell("ls toy_iter_*.solverstate | wc -l");
  EXPECT_EQ(log, "2\n");
}

TEST_F(Command, AFailedSnapshotLeavesTheOldOneWhole) {
  succeed("train -solver solver");
  const std::string before = data::read_file("toy_iter_30.caffemodel");
  shell("(ulimit -f 1; '" CORTADO_COMMAND "' train -solver solver -cpu) 2>&1 | cat; ls");
  expect_holds(log, "cortado: cannot write toy_iter_30.caffemodel: File too large");
  EXPECT_EQ(log.find("partial"), std::string::npos);
  EXPECT_EQ(data::read_file("toy_earlier_1/toy_iter_30.caffemodel"), before);
}

TEST_F(Command, TimesNetsThatLackDataOrALoss) {
  succeed("time -model " + kModels + "resnet20/cifar10_net.prototxt -batch 2 -iterations 2 -steps");
  expect_holds(log, "random 3x32x32 images stand in");
  expect_holds(log, "\tconv_wgrad ");
  EXPECT_GT(number_after("layer3.2.conv2\tbackward: "), 0);
  EXPECT_GT(number_after("Training step: "), 0);
  put_file("deploy", R"(input: "x" input_dim: [1, 3, 8, 8]
      layers { name: "c" type: CONVOLUTION bottom: "x" top: "y" convolution_param { num_output: 2 kernel_size: 3 } })");
  succeed("time -model deploy -iterations 1");
  EXPECT_GT(number_after("c\tbackward: "), 0);
  put_file("overflows", R"(input: "x" input_dim: [1, 3, 8, 8]
      layer { type: "Exp" bottom: "x" top: "y" exp_param { shift: 1000 } })");
  expect_holds(succeed("time -model overflows"), "Initial loss: inf");
  succeed("time -model deploy -phase TEST");
  EXPECT_EQ(number_after("Average Backward pass: "), 0);
}

TEST_F(Command, ANetThatCannotFitNamesTheLargestBatchThatWould) {
  const std::string arguments = "time -cpu -iterations 1 -memory_limit 8M -model " + kModels +
                                "lenet/net.prototxt -set data=absent -batch ";
  ASSERT_EQ(run(arguments + "500"), 1);
  const int batch = static_cast<int>(number_after("the largest batch that fits is "));
  succeed(arguments + std::to_string(batch));
  EXPECT_LE(number_after("Memory required: "), 8);
  EXPECT_EQ(run(arguments + std::to_string(batch + 1)), 1);
}

TEST_F(Command, ToolsMakeDatabases) {
  put_file("a.pgm", "P5 2 1 255\n\x10\x20");
  put_file("b.pgm", "P5 2 1 255\n\x30\x40");
  put_file("list", "a.pgm 4\nmissing.jpg 5\nb.pgm 6\n");
  expect_holds(succeed("convert_imageset --gray --shuffle=false ./ list pictures"),
               "Skipped 1 of 3");
  expect_holds(data::open_datums("pictures")->describe(1), "00000002_b.pgm");
  succeed("compute_image_mean -backend=lmdb pictures mean");
  EXPECT_EQ(number_after("mean_value channel [0]: "), 0x28);

  for (const char* name : {"data_batch_1", "data_batch_2", "data_batch_3", "data_batch_4",
                           "data_batch_5", "test_batch"}) {
    put_file(fmt::format("{}.bin", name), std::string(3073, 7));
  }
  // Through a link, as a script that calls Caffe's own tool would.
  std::filesystem::create_symlink(CORTADO_COMMAND, "convert_cifar_data.bin");
  EXPECT_EQ(shell("./convert_cifar_data.bin . . lmdb"), 0) << log;
  EXPECT_EQ(data::open_datums("cifar10_train_lmdb")->size(), 5);
  EXPECT_EQ(data::open_datums("cifar10_test_lmdb")->read(0).label, 7);

  succeed("train -solver solver");
  succeed("extract_features toy_iter_30.caffemodel net y,label scores,answers 2 lmdb CPU");
  const auto scores = data::open_datums("scores");
  ASSERT_EQ(scores->size(), 20);
  const data::Record record = scores->read(14);
  ASSERT_EQ(record.sizes, (Dims{3, 1, 1}));
  const auto* values = reinterpret_cast<const float*>(record.pixels.data());
  EXPECT_EQ(std::max_element(values, values + 3) - values, 14 % 3);
}

TEST_F(Command, LeNetLearnsFashionMnist) {
  if (!data::path_exists("/usr/share/datasets/fashion-mnist"))
    GTEST_SKIP() << "install dataset-fashion-mnist";
  succeed("train -solver " + kModels +
          "lenet/solver.prototxt -set max_iter=200 -set test_interval=200 -set test_iter=10");
  EXPECT_GT(number_after("accuracy = "), 0.75);
}

}  // namespace
}  // namespace cortado::test
