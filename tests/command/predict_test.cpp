// Embeddings, and predictions among which some files are bad.
#include <cstring>
#include <nlohmann/json.hpp>

#include "command/coloured.hpp"

namespace cortado::test {
namespace {

class Predict : public ColouredTest {
 protected:
  Predict() { put_file("cut.jpg", "\xff\xd8\xff"); }

  static std::vector<float> read_npy(const std::string& path, const std::string& shape) {
    const std::string bytes = data::read_file(path);
    EXPECT_EQ(bytes.substr(0, 8), std::string("\x93NUMPY\x01\0", 8));
    const size_t start = 10 + static_cast<uint8_t>(bytes[8]) + 256 * bytes[9];
    expect_holds(bytes.substr(0, start),
                 "{'descr': '<f4', 'fortran_order': False, 'shape': " + shape + "}");
    std::vector<float> values((bytes.size() - start) / sizeof(float));
    std::memcpy(values.data(), &bytes[start], values.size() * sizeof(float));
    return values;
  }
};

TEST_F(Predict, BadFilesDoNotCostTheResultsOfTheOthers) {
  succeed(train + "-set crop=6");
  put_square("tiny.ppm", kRed, 4);
  const std::string predict = "predict -cpu -batch 2 -format json" + alone;
  succeed(predict + "train/cat/0.ppm train/dog/0.ppm train/fox/0.ppm >wanted");
  const std::string mixed =
      "cut.jpg train/cat/0.ppm tiny.ppm train/dog/0.ppm train/fox/0.ppm gone.png >found";
  for (const bool skips : {false, true}) {
    EXPECT_EQ(run(predict + (skips ? "-set skip=true " : "") + mixed), skips ? 0 : 1) << log;
    for (const char* words : {"cut.jpg: the JPEG is damaged", "tiny.ppm: it is 3x4x4",
                              "cannot read gone.png", "Skipped 3 of 6 files"})
      expect_holds(log, words);
    const auto wanted = nlohmann::json::parse(data::read_file("wanted"))["predictions"];
    const auto found = nlohmann::json::parse(data::read_file("found"))["predictions"];
    ASSERT_EQ(found.size(), 3);
    for (size_t i = 0; i < 3; ++i) {
      EXPECT_EQ(found[i]["file"], wanted[i]["file"]);
      EXPECT_EQ(found[i]["classes"][0]["name"], wanted[i]["classes"][0]["name"]);
      EXPECT_NEAR(found[i]["classes"][0]["probability"], wanted[i]["classes"][0]["probability"],
                  1e-6);
    }
  }
  expect_refusal(predict + "cut.jpg tiny.ppm", {"cut.jpg", "No other image can be used"});
}

TEST_F(Predict, EmbeddingsHaveARowForEachGoodFile) {
  put_file("net", R"(
    layer { name: "data" type: "Data" top: "x" top: "label" data_param { source: "train" batch_size: 2 }
            transform_param { resize: 2 crop_size: 2 interpolation: BICUBIC } }
    layer { name: "add" type: "Bias" bottom: "x" top: "h" bias_param { filler { value: 1 } } }
    layer { name: "twice" type: "Power" bottom: "h" top: "h" power_param { scale: 2 } }
    layer { name: "pool" type: "Pooling" bottom: "h" top: "pooled" pooling_param { global_pooling: true } }
    layer { name: "fc" type: "InnerProduct" bottom: "pooled" top: "y" inner_product_param { num_output: 3 } }
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" })");
  succeed(train + "-set base_lr=0");
  put_square("two\nlines.ppm", kBlue);
  const std::string embed = "predict -cpu" + alone + "train/cat/0.ppm ";
  expect_refusal(
      embed + "cut.jpg two*.ppm train/dog/0.ppm train/cat/1.ppm -embed pooled -out e.npy",
      {"Skipped 1 of 5 files"});
  // Blue comes first, and 2 * (192 + 1) is 386.
  EXPECT_EQ(read_npy("e.npy", "(4, 3,)"),
            (std::vector<float>{2, 2, 386, 386, 2, 2, 2, 386, 2, 2, 2, 386}));
  EXPECT_EQ(data::read_file("e.files.txt"),
            "train/cat/0.ppm\ntwo\\nlines.ppm\ntrain/dog/0.ppm\ntrain/cat/1.ppm\n");

  succeed(embed + "-embed h -out e.npy");
  const std::vector<float> planes = {2, 2, 2, 2, 2, 2, 2, 2, 386, 386, 386, 386};
  EXPECT_EQ(read_npy("e.npy", "(1, 3, 2, 2,)"), planes);

  expect_refusal(embed + "-embed poled -out e.npy", {"Did you mean \"pooled\"?"});
  expect_refusal(embed + "-embed loss -out e.npy", {"a row for each"});
  expect_refusal(embed + "-embed h -out e.csv", {"should end in .npy"});
  expect_refusal(embed + "-embed h -out nowhere/e.npy", {"cannot write", "nowhere"});
  EXPECT_EQ(run(embed + "-embed h"), 2);
  EXPECT_EQ(read_npy("e.npy", "(1, 3, 2, 2,)"), planes);
}

}  // namespace
}  // namespace cortado::test
