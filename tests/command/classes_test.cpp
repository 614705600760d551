// A label means the same in every source, and a score counts each sample once.
#include <algorithm>

#include "command/coloured.hpp"

namespace cortado::test {
namespace {

using Classes = ColouredTest;

TEST_F(Classes, ATestScoresEachReadableImageOnce) {
  succeed(train);
  put_classes("val", {{"cat", kRed}, {"dog", kBlue}, {"fox", kGreen}}, 71);
  EXPECT_NEAR(accuracy(alone + "-set val=val"), 1.0 / 3, 1e-6);
  EXPECT_EQ(accuracy(alone + "-set val=val -iterations 2"), 1);
  expect_holds(log, "a test reads 8 samples, but there are 213");
  for (int i = 0; i < 9; ++i) put_file(fmt::format("val/cat/0{}.jpg", i), "junk");
  EXPECT_NEAR(accuracy(alone + "-set val=val -set skip=true"), 1.0 / 3, 1e-6);
  expect_holds(log, "Skipped 9 of 222");
}

TEST_F(Classes, TheWeightsNamesHold) {
  succeed(train);
  put_file("net", "class_name: ['dog', 'cat', 'fox']" + data::read_file("net"));
  expect_holds(prediction("-model net" + alone + "train/cat/0.ppm"), "  cat\n");
  put_classes("some", {{"dog", kGreen}, {"fox", kBlue}});
  EXPECT_EQ(accuracy("-model net -set val=some" + alone), 1);
  put_classes("some", {{"Cat", kRed}});
  expect_refusal("test -cpu -set val=some" + alone,
                 {"\"Cat\" is not one of the 3 classes", "\"cat\"?"});
}

TEST_F(Classes, NumberedFoldersMeanTheirNumbers) {
  std::string list;
  for (const auto& [number, colour] : {std::pair{2, kRed}, {10, kGreen}, {11, kBlue}}) {
    put_classes("numbered", {{std::to_string(number), colour}}, 1);
    list += fmt::format("numbered/{0}/0.ppm {0}\n", number);
  }
  put_classes("some", {{"10", kGreen}, {"2", kRed}});
  put_file("list", list);
  succeed("convert_imageset ./ list db");
  for (const std::string source : {"db", "numbered"}) {
    succeed(train + "-set classes=12 -set train=" + source);
    for (const char* data : {"db", "numbered", "some", "list"})
      EXPECT_EQ(accuracy(alone + "-data " + data), 1) << source << data;
  }
}

TEST_F(Classes, AListThatNumbersFoldersOtherwiseIsRefused) {
  succeed(train);
  put_file("right", "train/cat/0.ppm 0\ntrain/fox/0.ppm 2\n");
  EXPECT_EQ(accuracy(alone + "-data right"), 1);
  put_file("wrong", "train/cat/0.ppm 0\ntrain/fox/0.ppm 1\n");
  expect_refusal("test -cpu -data wrong" + alone, {"the label 1 to \"fox\"", "has 2 for it"});
}

TEST_F(Classes, FineTuningOnOtherClassesStartsTheHeadAfresh) {
  succeed(train);
  put_classes("other", {{"ant", kBlue}, {"cat", kRed}, {"dog", kGreen}});
  const std::string tune = train + alone + "-set snapshot_prefix=new -set max_iter=1 ";
  expect_holds(
      succeed(tune + "-set train=other"),
      "other classes (cat, dog, fox) than the data has (ant, cat, dog), so fc starts afresh");
  expect_holds(log, "Loaded 1 layers: body");
  put_classes("other", {{"eel", kGreen}});
  expect_holds(succeed(tune + "-set train=other -set classes=4"), "fc starts afresh");
  // Fewer of the same classes keep their labels, and so the head.
  put_classes("some", {{"dog", kGreen}, {"fox", kBlue}});
  expect_holds(succeed(tune + "-set train=some"), "Loaded 2 layers");
  EXPECT_EQ(accuracy("-weights new_iter_1.caffemodel"), 1);
}

TEST_F(Classes, FoldersAreShuffledUnlessTheConfigSaysOtherwise) {
  put_file("net", data::read_file("net") + R"(
      layer { name: "second" type: "Data" top: "x2" top: "label2" data_param { source: "train" batch_size: 4 } }
      layer { type: "Silence" bottom: "x2" }
      layer { type: "Power" bottom: "label" top: "seen" }
      layer { type: "Power" bottom: "label2" top: "beside" })");
  const std::string once = train + "-set max_iter=3 -set display=1";
  const std::vector<double> sorted = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2};
  succeed(once);
  EXPECT_NE(outputs("seen"), sorted);
  EXPECT_TRUE(std::ranges::is_permutation(outputs("seen"), sorted));
  EXPECT_EQ(outputs("seen"), outputs("beside"));
  shell("sed -i 's/source: \"train\"/& shuffle: false/' net");
  expect_refusal(once, {"layer \"data\": it would be shuffled, but \"second\""});
  shell("sed -i 's/source: $train/& shuffle: false/' net");
  succeed(once);
  EXPECT_EQ(outputs("seen"), sorted);
}

TEST_F(Classes, NamesStayText) {
  const std::string forged = "\nI0101 00:00:00.000000 1 s.cpp:1] Iteration 7, loss = 9\x1b[2J";
  put_classes("odd", {{"=1+1", kRed}, {"b" + forged, kGreen}, {"caf\xe9", kBlue}});
  std::string all = succeed(train + "-set train=odd -set val=odd");
  succeed("convert_weights " + weights + " w.safetensors");
  all += succeed("test -cpu -per_class -confusion matrix -weights w.safetensors");
  EXPECT_EQ(number_after("] accuracy = "), 1);
  all += succeed("predict -cpu odd" + alone);
  EXPECT_EQ(all.find("\nI0101 00"), std::string::npos);
  EXPECT_EQ(all.find_first_of("\x1b\xe9"), std::string::npos);
  expect_holds(all, "b\\nI0101");
  expect_holds(data::read_file("matrix"), "true/predicted,'=1+1,");
  put_square("@a.ppm", kRed);
  expect_holds(succeed("predict -cpu -format csv @a.ppm" + alone), "\n'@a.ppm,1,'=1+1,0,");
}

}  // namespace
}  // namespace cortado::test
