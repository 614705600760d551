// The models of docs/reference/models.md, on their documented data, in shortened runs.
#include "command/command.hpp"

namespace cortado::test {
namespace {

class SequenceModels : public CommandTest {
 protected:
  int python(const std::string& script) { return shell("python3 -B " + kModels + script); }
  void train(const std::string& model, const std::string& flags) {
    succeed(fmt::format("train -cpu -solver {}{}/solver.prototxt {}", kModels, model, flags));
  }
};

TEST_F(SequenceModels, TheLstmBeatsABigramModel) {
  const std::string text = "text.txt";
  ASSERT_EQ(shell("cat " CORTADO_ROOT "/framework/proto/layers/*.proto >" + text), 0);
  ASSERT_EQ(python("char_lstm/bigram.py " + text), 0) << log;
  const double bigram = std::stod(log);
  train("char_lstm", "-set max_iter=250 -set width=64 -set data=" + text);
  EXPECT_LT(number_after("Test net output #0: loss = "), bigram);
}

#ifdef CORTADO_WITH_SNDFILE
TEST_F(SequenceModels, SoundsAreLearnt) {
  ASSERT_EQ(python("sounds/make_sounds.py"), 0) << log;
  train("sounds", "-set max_iter=200 -set batch=16");
  EXPECT_GT(number_after("accuracy = "), 0.9);
}
#endif

#ifdef CORTADO_WITH_HDF5
TEST_F(SequenceModels, ClipsAreLearnt) {
  if (shell("python3 -c 'import h5py'") != 0) GTEST_SKIP() << "python3 has no h5py";
  ASSERT_EQ(python("clips/make_clips.py"), 0) << log;
  train("clips", "");
  EXPECT_GT(number_after("accuracy = "), 0.9);
}
#endif

// Its full run needs a GPU.
TEST_F(SequenceModels, TheTransformerStartsToLearn) {
  if (!data::path_exists("/usr/share/datasets/fashion-mnist")) GTEST_SKIP() << "no Fashion-MNIST";
  train("vit",
        "-set max_iter=300 -set warmup_iter=30 -set batch=16 -set depth=1 -set test_iter=3 "
        "-set test_interval=300");
  EXPECT_GT(number_after("accuracy = "), 0.4);
}

}  // namespace
}  // namespace cortado::test
