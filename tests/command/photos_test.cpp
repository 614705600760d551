// From folders of photos to predictions, and runs that survive whatever stops them.
#include <cmath>
#include <random>

#include "command/command.hpp"
#include "data/images/images.hpp"

namespace cortado::test {
namespace {

namespace fs = std::filesystem;

// Noise of a random size, in which one of the blue, green and red planes is bright.
void put_photo(const fs::path& path, int plane, std::mt19937& random) {
  const int64_t height = 12 + random() % 30, width = 12 + random() % 30;
  std::string pixels;
  for (int64_t i = 0; i < 3 * height * width; ++i) {
    pixels += static_cast<char>(random() % 60 + (i / (height * width) == plane ? 180 : 0));
  }
  fs::create_directories(path.parent_path());
  put_file(path, data::encode_image({.sizes = {3, height, width}, .pixels = pixels},
                                    random() % 2 == 0 ? "jpg" : "png"));
}

class Photos : public CommandTest {
 protected:
  Photos() {
    std::mt19937 random(1);
    const std::string classes[] = {"blue", "grün, hell", "red"};
    for (int i = 0; i < 23; ++i) {
      put_photo(fmt::format("train/{}/my {}.JPG", classes[i % 3], i), i % 3, random);
    }
    put_photo("train/.ipynb_checkpoints/0.jpg", 0, random);
    put_file("train/red/notes.txt", "not an image");
    // No green here, and the last of the seven is in the wrong folder.
    for (int i = 0; i < 7; ++i) {
      put_photo(fmt::format("val/{}/{}.jpeg", i < 3 ? "blue" : "red", i), i % 6 < 3 ? 0 : 2,
                random);
    }
    put_file("net", R"(variables { skip: false mixup: 0.2 test_batch: 3 }
      layer { name: "data" type: "Data" top: "x" top: "label" top: "mix"
              transform_param { crop_size: 8 resize: 10 min_area: 0.3 mirror: true rgb: true
                brightness: 0.2 contrast: 0.2 saturation: 0.2 cutout: 3 mixup: $mixup
                mean_value: 90 std_value: 300 skip_damaged: $skip }
              data_param { source: "train" batch_size: 5 shuffle: true } include { phase: TRAIN } }
      layer { name: "data" type: "Data" top: "x" top: "label" top: "mix"
              transform_param { crop_size: 8 resize: 10 rgb: true mean_value: 90 std_value: 300
                skip_damaged: $skip }
              data_param { source: "val" batch_size: $test_batch } include { phase: TEST } }
      layer { name: "drop" type: "Dropout" bottom: "x" top: "d" dropout_param { dropout_ratio: 0.1 } }
      layer { name: "fc" type: "InnerProduct" bottom: "d" top: "y" inner_product_param { num_output: 3 } }
      layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" bottom: "mix" top: "loss" }
      layer { name: "acc" type: "Accuracy" bottom: "y" bottom: "label" top: "accuracy" include { phase: TEST } })");
    put_file("solver", R"(net: "net" base_lr: 0.02 momentum: 0.9 lr_policy: "multistep" gamma: 0.5
      step_epochs: [1, 3] max_iter: 20 display: 5 test_iter: 0 test_epochs: 2 random_seed: 5
      snapshot_prefix: "run")");
  }

  const std::string train = "train -solver solver -deterministic ";
  const std::string trained = " -model net -weights run_iter_20.caffemodel ";
};

TEST_F(Photos, TrainsInEpochsAndScoresEachTestImageOnce) {
  succeed(train + "-set max_iter=1 -set epochs=4 -set snapshot_epochs=3");
  expect_holds(log, "3 classes: blue, grün, hell, red");
  expect_holds(log, "Iteration 5, lr = 0.01\n");
  expect_holds(log, "Iteration 15, lr = 0.005\n");
  expect_holds(log, "Iteration 10, Testing");
  EXPECT_EQ(log.find('\r'), std::string::npos);
  EXPECT_TRUE(fs::exists("run_iter_15.solverstate"));
  EXPECT_NEAR(number_after("accuracy = "), 6.0 / 7, 1e-6);

  succeed("test" + trained + "-batch 7 -iterations 1");
  const double loss = number_after("Loss: ");
  for (const char* batch : {"3", "7", "50"}) {
    succeed("test" + trained + "-per_class -confusion matrix -batch " + batch);
    EXPECT_NEAR(number_after("Loss: "), loss, 1e-3 * loss);
    expect_holds(log,
                 "| blue  |       3 |    0.7500 | 1.0000 | 0.8571 |\n"
                 "| red   |       4 |    1.0000 | 0.7500 | 0.8571 |\n");
    EXPECT_EQ(
        data::read_file("matrix"),
        "true/predicted,blue,\"grün, hell\",red\nblue,3,0,0\n\"grün, hell\",0,0,0\nred,1,0,3\n");
  }
  expect_holds(succeed(train + "-set test_iter=2"), "a test reads 6 samples, but there are 7");
}

TEST_F(Photos, IgnoredLabelsDoNotTiltAWholeSetTest) {
  succeed(train);
  put_file("net", data::read_file("net") + R"(
      layer { name: "a" type: "Accuracy" bottom: "y" bottom: "label" top: "of_red" top: "each"
              accuracy_param { ignore_label: 0 } }
      layer { name: "b" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "red_loss"
              loss_param { ignore_label: 0 } })");
  succeed("test" + trained + "-batch 7 -iterations 1");
  const double loss = number_after("Loss: ");
  succeed("test" + trained + "-batch 2 -whole_set");
  EXPECT_EQ(number_after("of_red = "), 0.75);
  EXPECT_EQ(number_after("each = "), 0.75);
  EXPECT_NEAR(number_after("Loss: "), loss, 1e-3 * loss);
}

TEST_F(Photos, ATerminalGetsAProgressBar) {
  if (shell("script -qec true /dev/null </dev/null") != 0) GTEST_SKIP() << "no pseudo-terminal";
  put_file("job",
           fmt::format("echo $$ >pid; exec '{}' {} -set max_iter=1000000", CORTADO_COMMAND, train));
  shell(R"(: >out; TERM=xterm script -qec 'sh job' /dev/null </dev/null >out &
      for i in $(seq 2000); do grep -q ' left' out && break; sleep 0.01; done
      kill -TERM $(cat pid); wait; grep -a -m1 'Training.*left' out)");
  expect_holds(log, "%  ");
  expect_holds(log, " images/s  loss ");
}

TEST_F(Photos, PredictsByNameWithoutTheTrainingData) {
  succeed(train);
  succeed("test" + trained + "-whole_set");
  const double loss = number_after("Loss: ");
  fs::rename("train/grün, hell/my 1.JPG", "leaf");
  fs::remove_all("train");
  fs::rename("val", "new");

  // The probabilities are those that the test's loss was made of.
  succeed("predict" + trained + "-format csv new 2>/dev/null");
  expect_holds(log, "file,rank,name,label,probability\nnew/blue/0.jpeg,1,blue,0,");
  expect_holds(log, "new/red/6.jpeg,1,blue,0,");
  double sum = 0;
  for (int i = 0; i < 7; ++i) {
    const std::string key = i < 3 ? ",blue,0," : ",red,2,";
    sum -= std::log(
        std::stod(log.substr(log.find(key, log.find(fmt::format("{}.jpeg", i))) + key.size())));
  }
  EXPECT_NEAR(sum / 7, loss, 1e-3 * loss);

  succeed("predict" + trained + "-top 1 leaf 2>/dev/null");
  EXPECT_TRUE(log.starts_with("leaf\n  0.") && log.ends_with("  grün, hell\n")) << log;
  put_file("cut.jpg", "\xff\xd8\xff");
  EXPECT_EQ(run("predict" + trained + "leaf cut.jpg"), 1);
  expect_holds(log, "cut.jpg: the JPEG is damaged");
  succeed("predict" + trained + "-set skip=true -format json -top 1 cut.jpg leaf 2>/dev/null");
  expect_holds(log, R"({"version":1,"predictions":[
{"file":"leaf","classes":[{"name":"grün, hell","label":1,"probability":0.)");
  EXPECT_TRUE(log.ends_with("}]}\n]}\n")) << log;
}

TEST_F(Photos, ResumingGivesTheSameBytes) {
  succeed(train + "-resume");
  expect_holds(log, "starts afresh");
  const std::string whole = data::read_file("run_iter_20.caffemodel");
  shell("rm run_*");
  succeed(train + "-set max_iter=7 -set snapshot=3");
  // Only the snapshot knows the seed.
  expect_holds(succeed(train + "-resume -set random_seed=-1"), "from run_iter_7.solverstate");
  EXPECT_TRUE(data::read_file("run_iter_20.caffemodel") == whole);
}

TEST_F(Photos, KillsAtRandomMomentsLoseNothing) {
  const std::string arguments = train + "-cpu -resume -set max_iter=150 ";
  succeed(arguments);
  const std::string whole = data::read_file("run_iter_150.caffemodel");
  shell("rm run_*");
  std::mt19937 random(2);
  const char* wanted = std::getenv("CORTADO_KILLS");
  for (int i = 0; i < (wanted ? std::atoi(wanted) : 4); ++i) {
    shell(fmt::format(R"(: >out; '{}' {} -set snapshot=1 2>out & pid=$!
        for i in $(seq 9000); do grep -qE 'Solving|cortado: ' out && break; sleep 0.002; done
        sleep 0.00{}; kill -KILL $pid; wait $pid; cat out)",
                      CORTADO_COMMAND, arguments, random() % 100));
    expect_holds(log, "Solving");
    EXPECT_EQ(log.find("Passing over"), std::string::npos) << log;
    if (!fs::exists("run_iter_150.solverstate")) continue;
    EXPECT_TRUE(data::read_file("run_iter_150.caffemodel") == whole);
    shell("rm run_*");
  }
  succeed(arguments);
  EXPECT_TRUE(data::read_file("run_iter_150.caffemodel") == whole);
  EXPECT_NE(shell("ls *.partial"), 0) << log;
}

TEST_F(Photos, TerminationSnapshotsAndAFullDiskLeavesARunThatResumes) {
  EXPECT_EQ(shell(fmt::format(
                R"(: >out; '{}' {} -set max_iter=100000 -set snapshot_after_train=false 2>out &
      for i in $(seq 3000); do grep -q 'Iteration 5,' out && break; sleep 0.01; done
      kill -TERM $!; wait $! && cat out)",
                CORTADO_COMMAND, train)),
            0);
  const auto stopped = static_cast<int>(number_after("proto file run_iter_"));
  const std::string onward =
      fmt::format("{} -cpu -resume -set max_iter={} -set snapshot=1", train, stopped + 3);
  shell(fmt::format("(ulimit -f 1; '{}' {}; echo status $?) 2>&1 | cat", CORTADO_COMMAND, onward));
  expect_holds(log, fmt::format("cannot write run_iter_{}.caffemodel: File too large\nstatus 1",
                                stopped + 1));
  expect_holds(succeed(onward), fmt::format("Resuming from run_iter_{}.solverstate", stopped));
}

TEST_F(Photos, CutOrMismatchedSnapshotsAreRefusedByName) {
  succeed(train + "-set snapshot=5");
  const std::string state = data::read_file("run_iter_20.solverstate");
  // The last two cuts fall between fields: before the checksum, and before the seed too.
  for (const size_t size : {size_t{0}, state.size() / 2, state.size() - 7, state.size() - 11}) {
    put_file("run_iter_20.solverstate", state.substr(0, size));
    EXPECT_EQ(run(train + "-snapshot run_iter_20.solverstate"), 1);
    expect_holds(log, "cortado: run_iter_20.solverstate is ");
    expect_holds(log, "cut short");
  }
  put_file("run_iter_15.caffemodel", data::read_file("run_iter_5.caffemodel"));
  EXPECT_EQ(run(train + "-snapshot run_iter_15.solverstate"), 1);
  expect_holds(log, "run_iter_15.caffemodel is not the file that was saved with");
  expect_holds(succeed(train + "-resume"), "Resuming from run_iter_10.solverstate");

  fs::rename("train/grün, hell", "train/green");
  EXPECT_EQ(run(train + "-resume"), 1);
  expect_holds(log, "but now they are blue, green, red");
}

#ifdef CORTADO_WITH_HDF5
TEST_F(Photos, Hdf5SnapshotsResumeAndKeepTheNames) {
  succeed(train + "-set snapshot_format=HDF5 -set max_iter=7");
  expect_holds(succeed(train + "-set snapshot_format=HDF5 -resume"),
               "from run_iter_7.solverstate.h5");
  expect_holds(succeed("predict -model net -weights run_iter_20.caffemodel.h5 val"), "grün, hell");
}
#endif

TEST_F(Photos, FaultsInTheFoldersAreNamed) {
  put_file("train/blue/bad.png", "");
  EXPECT_EQ(run(train), 1);
  expect_holds(log, "train/blue/bad.png: it is not a JPEG");
  expect_holds(succeed(train + "-set skip=true"), "skipped it (1 of 24 so far)");
  fs::remove("train/blue/bad.png");
  fs::rename("val/red", "val/Red");
  EXPECT_EQ(run(train), 1);
  expect_holds(log, "\"Red\" is not one of the 3 classes");
  fs::create_directory("train/empty");
  EXPECT_EQ(run(train), 1);
  expect_holds(log, "train/empty holds no images");
}

TEST_F(Photos, TheShippedResNetTrainsOnThemWithoutAnEdit) {
  const std::string settings = " -set classes=3 -set crop=32 -set resize=36 -set head=colours ";
  succeed("train -solver " + kModels + "resnet18/folder_solver.prototxt" + settings +
          "-set train_data=train -set test_data=val -set epochs=1 -set batch=23 -set "
          "snapshot_epochs=0 -set snapshot_after_train=false");
  expect_holds(log, "Iteration 1, Testing");
  expect_holds(log, "accuracy = ");
}

}  // namespace
}  // namespace cortado::test
