// Commands that would destroy their own inputs or earlier results, or succeed with wrong ones.
#include <chrono>
#include <filesystem>
#include <string>
#include <utility>

#include "command/hazards.hpp"

namespace cortado::test {
namespace {

namespace fs = std::filesystem;

class LostWork : public HazardTest {
 protected:
  LostWork() {
    put_toy_images(12);
    succeed("convert_mnist_data images labels db");
    put_file("loss",
             R"(layer { type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" })");
    put_file("net", R"(variables { head: "fc" data: "db" }
      layer { name: "data" type: "Data" top: "x" top: "label" transform_param { scale: 0.01 }
              data_param { source: $data batch_size: 4 } }
      layer { name: "body" type: "InnerProduct" bottom: "x" top: "h"
              inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
      layer { name: $head type: "InnerProduct" bottom: "h" top: "y" inner_product_param { num_output: 3 } }
      import: "loss")");
    succeed(train);
  }

  // Every file's checksum, apart from the test's own log and LMDB's table of readers.
  std::string all_files() {
    shell("find . -type f ! -name log ! -name lock.mdb | sort | xargs cksum");
    return log;
  }
  void expect_harmless_refusal(const std::string& arguments, const std::string& words) {
    const std::string before = all_files();
    expect_refusal(arguments, {words});
    EXPECT_EQ(all_files(), before) << arguments;
  }
  bool logged(const std::string& words) const { return log.find(words) != std::string::npos; }

  // Writes snapshots at 2 and 4.
  const std::string train = "train -cpu -solver solver -set max_iter=4 -set snapshot=2 ";
  const std::string weights = "run_iter_4.caffemodel";
};

TEST_F(LostWork, NoOutputGoesOverOrIntoAnInput) {
  data::write_file("curves", log);
  fs::create_symlink(weights, "soft");
  fs::create_hard_link("net", "hard");
  fs::create_directories("photos/cat");
  put_file("photos/cat/a.pgm", "P5 1 1 255\n\x10");
  const std::string test = "test -cpu -model net -weights " + weights;
  const std::pair<std::string, std::string> cases[] = {
      {test + " -confusion soft", "output soft would overwrite the input " + weights},
      {test + " -confusion db/data.mdb", "lies inside the input db"},
      {"report -log curves -out db/../curves", "the input curves"},
      {"explain -cpu -model net -json hard", "the input net"},
      {"explain -cpu -model net -json loss", "would overwrite the input"},
      {"profile -cpu -model net -trace net", "the input net"},
      {"profile -cpu -model net -trace new -json ./new", "two outputs"},
      {"ablate -cpu -model net -json net", "the input net"},
      {"bench -cpu -suite curves -junit curves", "the input curves"},
      {"bench -cpu -model net -baseline curves -markdown curves", "the input curves"},
      {"compute_image_mean db db/data.mdb", "lies inside the input db"},
      {"upgrade_net_proto_text net net", "the input net"},
      {"convert_weights net soft " + weights, "the input soft"},
      {"extract_features soft net y db/scores 1 lmdb CPU", "lies inside the input db"},
      {train + "-metrics solver", "the input solver"},
      {train + "-trace net", "would overwrite the input"},
      {train + "-set snapshot_prefix=new -weights soft -metrics soft", "the input soft"},
      {train + "-set data=photos -tensorboard photos/events", "lies inside the input photos"}};
  for (const auto& [arguments, words] : cases) expect_harmless_refusal(arguments, words);
  // An earlier output is no input.
  succeed(test + " -confusion curves");
}

TEST_F(LostWork, SnapshotsSpareTheStartingWeights) {
  fs::create_symlink("run_iter_2.caffemodel", "soft");
  expect_harmless_refusal(train + "-weights soft", "overwrite the starting weights soft");
  expect_harmless_refusal(train +
                              "-set max_iter=1 -set epochs=2 -set "
                              "snapshot=4 -weights " +
                              weights,
                          "snapshot_prefix");
  expect_harmless_refusal(train + "-set snapshot=0 -weights " + weights, "snapshot_prefix");
  const std::string start = data::read_file("soft");
  succeed(train + "-set snapshot=0 -weights soft");
  EXPECT_TRUE(data::read_file("soft") == start);
}

TEST_F(LostWork, ResumingWithNoWholeStateDoesNotStartAfresh) {
  fs::resize_file("run_iter_2.solverstate", 20);
  fs::resize_file("run_iter_4.solverstate", 20);
  expect_harmless_refusal(train + "-resume", "none of the snapshots run_iter_* is whole");
}

TEST_F(LostWork, ResumingSaysWhatItTakesAndLeaves) {
  expect_harmless_refusal(train + "-resume -set max_iter=3", "4, past this run's end at 3");
  // A copied folder has its times in any order, but another seed shows another run.
  succeed(train + "-set snapshot_prefix=other -set random_seed=2");
  fs::last_write_time("run_iter_4.solverstate",
                      fs::last_write_time("run_iter_2.solverstate") - std::chrono::hours(1));
  expect_holds(succeed(train + "-resume"), "Resuming from run_iter_4");
  shell("cp other_iter_2.solverstate run_iter_2.solverstate");
  expect_harmless_refusal(train + "-resume", "run_iter_2.solverstate was written after run_iter_4");
}

TEST_F(LostWork, AStateResumesOnlyWithItsOwnSolverType) {
  const std::string other = train + "-resume -set max_iter=6 -set momentum=0 -set type=";
  expect_harmless_refusal(other + "RMSProp", "of SGD, but the solver's type is RMSProp");
#ifdef CORTADO_WITH_HDF5
  succeed(train + "-resume -set max_iter=5 -set snapshot_format=HDF5");
  expect_harmless_refusal(other + "AdaGrad", ".h5 has the history blobs of SGD");
#endif
}

#ifdef CORTADO_WITH_LEVELDB
TEST_F(LostWork, ALevelDbKeepsItsRecordsWhereACutShows) {
  succeed("convert_mnist_data -backend leveldb images labels level");
  shell("cat level/*.log | wc -c");
  EXPECT_EQ(log, "0\n");
  ASSERT_EQ(shell("truncate -s -100 level/*.ldb"), 0) << log;
  expect_refusal("compute_image_mean level", {"level: LevelDB reports"});
}
#endif

TEST_F(LostWork, TrainedNetsNeedEveryLayer) {
  const std::string lack = weights + " lacks the layers other";
  expect_harmless_refusal("test -cpu -model net -set head=other -weights " + weights, lack);
  expect_harmless_refusal("extract_features " + weights + " net y new 1 lmdb CPU -set head=other",
                          lack);
  put_file("loss", R"(layer { name: "given" type: "Bias" bottom: "y" top: "z"
                              blobs { shape { dim: 3 } data: [1, 2, 3] } })");
  succeed("test -cpu -model net -iterations 1 -weights " + weights);
}

TEST_F(LostWork, ConvertingWarnsOfTheLayersThatItDrops) {
  shell("head -5 net >trunk; sed -i 's/head: \"fc\"//' trunk");
  expect_holds(succeed("convert_weights trunk " + weights + " new.caffemodel"),
               "new.caffemodel will lack the layers fc");
}

TEST_F(LostWork, ASizeIsNeverGuessed) {
  // As Caffe writes them: the net that ours carry is the file's first field.
  const std::string bytes = data::read_file(weights);
  put_file("bare", bytes.substr(bytes.find("\n\0\xa2\x06", 0, 4)));
  put_file("a.pgm", "P5 1 1 255\n\x10");
  expect_refusal("predict -cpu a.pgm -weights bare", {"bare holds weights alone", "-model"});
  fs::rename("db", "moved");
  for (const std::string command :
       {"convert_weights net bare new.caffemodel", "predict -cpu -model net a.pgm -weights bare"}) {
    expect_refusal(command, {"There is no db", "change the source of net:2"});
    EXPECT_FALSE(logged("rename"));
    succeed(command + " -set data=moved");
  }
  shell("sed -i 's/scale: 0.01/crop_size: 8 force_gray: true/' net");
  expect_refusal("predict -cpu -model net a.pgm -weights bare",
                 {"there is no db, and the weights do not tell the size"});
}

}  // namespace
}  // namespace cortado::test
