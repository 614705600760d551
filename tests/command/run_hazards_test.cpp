// Nets, solvers and snapshots that go wrong, and the stated limits.
#include <fmt/format.h>

#include "command/hazards.hpp"
#include "support/gpu.hpp"

namespace cortado::test {
namespace {

const std::string kClassifier = R"(
  layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 3 } }
  layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }
  layer { name: "acc" type: "Accuracy" bottom: "y" bottom: "label" top: "accuracy" })";

class RunHazards : public HazardTest, public testing::WithParamInterface<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::cuda) need_gpu();
    put_toy_images(60);
  }

  const std::string device = GetParam() == DeviceKind::cuda ? " -gpu 0 " : " -cpu ";
  const std::string train = "train -solver solver -deterministic" + device;
};
INSTANTIATE_TEST_SUITE_P(Cpu, RunHazards, testing::Values(DeviceKind::cpu));
INSTANTIATE_TEST_SUITE_P(Gpu, RunHazards, testing::Values(DeviceKind::cuda));

TEST_P(RunHazards, ABadLabelIsNamedWithItsLayerAndRecord) {
  put_file("a.pgm", "P5 1 1 255\n\x10");
  put_file("b.pgm", "P5 1 1 255\n\x20");
  put_file("net", R"(layer { type: "ImageData" top: "x" top: "label"
                             image_data_param { source: "list" batch_size: 2 } })" +
                      kClassifier);
  for (const std::string label : {"3", "1456"}) {
    put_file("list", "a.pgm 2\nb.pgm " + label);
    expect_refusal(train + "-set display=0 -set max_iter=40 -set snapshot=1",
                   {"layer \"loss\"", "is " + label + " for b.pgm", "from 0 to 2"});
    EXPECT_FALSE(data::path_exists("run_iter_1.caffemodel"));
  }
}

TEST_P(RunHazards, IgnoredLabelsTeachNothingAndTiesAndNansAreMisses) {
  put_file("labels", idx_bytes({60}, std::string(60, 1)));
  put_file("net", idx_layer(4) + R"(
    layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 3 } }
    layer { type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" loss_param { ignore_label: 1 } }
    layer { type: "Reduction" bottom: "y" top: "size" reduction_param { operation: ASUM } }
    layer { type: "Accuracy" bottom: "y" bottom: "label" top: "tied" }
    layer { type: "Power" bottom: "y" top: "nans" power_param { shift: -1 power: 0.5 } }
    layer { type: "Accuracy" bottom: "nans" bottom: "label" top: "lost" })");
  succeed(train + "-set max_iter=3");
  for (const char* name : {"loss", "size", "tied", "lost"}) {
    EXPECT_EQ(outputs(name), std::vector<double>(3, 0)) << name;
  }
}

// All scores favour class 0. The last 72 of the 672 images are of that class.
TEST_P(RunHazards, TheLastTestBatchWeighsWhatItHolds) {
  put_toy_images(672);
  put_file("labels", idx_bytes({672}, std::string(600, 1) + std::string(72, 0)));
  put_file("net", idx_layer(100) + R"(
    layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 2 }
            blobs { shape { dim: [2, 64] } data: [)" +
                      fmt::format("{}", fmt::join(std::vector(128, 0), ",")) + R"(] }
            blobs { shape { dim: 2 } data: [1, 0] } }
    layer { type: "Accuracy" bottom: "y" bottom: "label" top: "accuracy" })");
  succeed(train + "-set test_interval=1 -set test_iter=0");
  EXPECT_NEAR(number_after("accuracy = "), 72.0 / 672, 1e-6);
  expect_holds(succeed(train + "-set test_interval=1 -set test_iter=7"),
               "a test reads 700 samples, but there are 672");
}

TEST_P(RunHazards, DropoutInPlaceAfterPoolingLearnsTheSame) {
  put_file("net", "variables { top: 'p' }" + idx_layer(6, "scale: 0.01") + R"(
    layer { name: "c" type: "Convolution" bottom: "x" top: "c"
            convolution_param { num_output: 3 kernel_size: 3 weight_filler { type: "xavier" } } }
    layer { type: "Pooling" bottom: "c" top: "p" pooling_param { pool: MAX global_pooling: true } }
    layer { name: "drop" type: "Dropout" bottom: "p" top: $top }
    layer { type: "SoftmaxWithLoss" bottom: $top bottom: "label" top: "loss" })");
  succeed(train + "-set max_iter=8");
  const std::vector<double> in_place = outputs("loss");
  ASSERT_EQ(in_place.size(), 8);
  succeed(train + "-set max_iter=8 -set top=apart");
  EXPECT_EQ(outputs("loss"), in_place);
}

TEST_P(RunHazards, ResumingReadsOnFromWhatWasConsumed) {
  put_toy_images(10);
  put_file("labels", idx_bytes({10}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}));
  put_file("net", idx_layer(4) + kClassifier.substr(0, kClassifier.find("layer { name: \"loss")));
  succeed(train + "-set max_iter=3");
  succeed(train + "-set max_iter=4 -resume");
  EXPECT_EQ(outputs("label"), (std::vector<double>{2, 3, 4, 5}));
}

TEST_P(RunHazards, SevenStepsAndThirteenWriteTheBytesOfTwenty) {
  put_file("net",
           idx_layer(16, "scale: 0.01 pad: 1 crop_size: 8 mirror: true", "shuffle: true") + R"(
    layer { name: "c1" type: "Convolution" bottom: "x" top: "h"
            convolution_param { num_output: 64 kernel_size: 3 weight_filler { type: "xavier" } } }
    layer { name: "norm" type: "BatchNorm" bottom: "h" top: "h" }
    layer { name: "scale" type: "Scale" bottom: "h" top: "h" scale_param { bias_term: true } }
    layer { type: "ReLU" bottom: "h" top: "h" }
    layer { name: "c2" type: "Convolution" bottom: "h" top: "g"
            convolution_param { num_output: 64 kernel_size: 3 weight_filler { type: "xavier" } } }
    layer { name: "drop" type: "Dropout" bottom: "g" top: "g" }
    layer { name: "fc" type: "InnerProduct" bottom: "g" top: "y" inner_product_param { num_output: 3 } }
    layer { type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" })");
  for (const char* precision : {"tf32", "bf16"}) {
    const std::string command = train + "-set base_lr=0.002 -set display=0 -precision " + precision;
    succeed(command + " -set max_iter=20");
    const std::string whole = data::read_file("run_iter_20.caffemodel");
    shell("rm run_*");
    // The snapshot at 7 is taken while later steps are already queued.
    succeed(command + " -set max_iter=12 -set snapshot=7");
    succeed(command + " -set max_iter=20 -snapshot run_iter_7.solverstate");
    EXPECT_TRUE(data::read_file("run_iter_20.caffemodel") == whole) << precision;
    EXPECT_FALSE(data::read_file("run_iter_7.caffemodel") == whole);
  }
}

// A GPU keeps a set this small, and crops it there. The CPU copies each crop.
TEST_P(RunHazards, EveryDeviceSeesTheSameBatches) {
  put_file("net", idx_layer(7, "crop_size: 5 mirror: true mean_value: 3", "shuffle: true"));
  const std::string flags = "-set max_iter=12 -set snapshot_after_train=false";
  succeed("train -solver solver -cpu " + flags);
  const std::vector<double> pixels = outputs("x"), labels = outputs("label");
  ASSERT_EQ(pixels.size(), 12 * 7 * 25);
  succeed(train + flags);
  EXPECT_EQ(outputs("x"), pixels);
  EXPECT_EQ(outputs("label"), labels);
}

class FileHazards : public HazardTest {
 protected:
  FileHazards() {
    put_toy_images(12);
    put_file("net", idx_layer(4) + kClassifier);
  }

  const std::string train = "train -solver solver -cpu ";
};

TEST_F(FileHazards, TheWrongKindOfFileNamesTheRightFlag) {
  succeed(train);
  expect_refusal(train + "-snapshot run_iter_1.caffemodel", {"run_iter_1.caffemodel", "-weights"});
  expect_refusal(train + "-weights run_iter_1.solverstate",
                 {"run_iter_1.solverstate", "-snapshot"});
  shell("sed -i 's/\"fc\"/\"other\"/' net");
  expect_refusal(train + "-weights run_iter_1.caffemodel", {"none of this net's layers", "fc"});
}

TEST_F(FileHazards, ASnapshotThatCannotBeWrittenIsRefusedBeforeTheFirstStep) {
  expect_refusal(train + "-set snapshot_prefix=net/run",
                 {"cannot make the folder", "snapshot_prefix"});
  EXPECT_EQ(log.find("Iteration"), std::string::npos);
  put_file("net", R"(input: "x" input_dim: [1, 24000, 1, 1]
    layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 24000 } })");
  expect_refusal(train, {"ends at 2 GiB", "HDF5"});
  EXPECT_EQ(log.find("Iteration"), std::string::npos);
}

TEST_F(FileHazards, AFullDiskIsReportedAndLeavesNoStateWithoutItsWeights) {
  succeed(train);
  shell(fmt::format(
      "(ulimit -f 1; '{}' {} -resume -set max_iter=9 -set snapshot=2; echo status $?) 2>&1 | cat",
      CORTADO_COMMAND, train));
  expect_holds(log, "run_iter_2.caffemodel: File too large\nstatus 1");
  EXPECT_FALSE(data::path_exists("run_iter_2.solverstate"));
  expect_holds(succeed(train + "-resume -set max_iter=3"), "Resuming from run_iter_1.solverstate");
}

TEST_F(FileHazards, WithNoUsableDeviceTheMessageSaysWhatIsNeeded) {
  const std::string hidden = "CUDA_VISIBLE_DEVICES= '" CORTADO_COMMAND "' train -solver solver ";
  EXPECT_EQ(shell(hidden + "-gpu 0"), 1);
  EXPECT_TRUE(std::regex_search(log, std::regex("580 or later|nvidia-smi|CUDA Toolkit 13"))) << log;
  EXPECT_EQ(shell(hidden), 0) << log;
}

// ASan holds freed memory and stack frames back unless told not to.
TEST_F(FileHazards, MemoryDoesNotGrowWithTheRun) {
  put_file("net", idx_layer(4, "scale: 0.01", "shuffle: true") + kClassifier);
  ASSERT_EQ(shell(fmt::format(R"sh(: >out
      export ASAN_OPTIONS=quarantine_size_mb=0:thread_local_quarantine_size_kb=0:detect_stack_use_after_return=0
      '{}' {} -set max_iter=1000000 -set display=10 -set snapshot=500 \
        -set test_interval=50 -set test_iter=0 -metrics lines 2>out & pid=$!
      at() {{ for i in $(seq 9000); do grep -q "Iteration $1 (" out && break; sleep 0.01; done
              echo "$2 $(grep RssAnon /proc/$pid/status)"; }}
      at 1500 early; at 9500 late; kill $pid; wait $pid && grep -q "Iteration 9500 (" out)sh",
                              CORTADO_COMMAND, train)),
            0);
  EXPECT_LT(number_after("late RssAnon:") - number_after("early RssAnon:"), 512) << "KiB: " << log;
}

TEST_F(FileHazards, EachLimitIsRefusedByName) {
  std::filesystem::resize_file("net", (64 << 20) + 1);
  expect_refusal(train, {"net is larger than the limit of 64 MiB"});

  std::string nested;
  for (int i = 0; i < 100000; ++i) nested += "layer {";
  const std::pair<std::string, std::string> cases[] = {
      {nested, "nested more than 64 deep"},
      {"import: 'net'", "nested more than 64 deep"},
      {"block { name: 'b' use { block: 'b' } } use { block: 'b' }", "nested more than 64 deep"},
      {"block { name: 'b' } use { block: 'b' repeat: 2000000000 }", "more than 2097152 fields"},
      {"input: 'x' input_dim: [65536, 65536, 65536, 1]", "more than 2^40 values"},
      {"input: 'x' input_dim: [1024, 1024, 1024, 1000]", "of memory, but"},
      {"layer { type: 'ImageData' top: 'x' image_data_param { file: 'huge.pgm' batch_size: 1 } }",
       "huge.pgm: an image of 20000x20000 pixels is empty or above the limit of 268 million"}};
  put_file("huge.pgm", "P5 20000 20000 255\n");
  for (const auto& [net, words] : cases) {
    put_file("net", net);
    expect_refusal(train, {words});
  }
}

}  // namespace
}  // namespace cortado::test
