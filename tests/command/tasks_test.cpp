// Tags, numbers and masks, validation shares, paired layers and previews, through the real command.
#include "command/coloured.hpp"
#include "data/images/images.hpp"

namespace cortado::test {
namespace {

class Tasks : public ColouredTest {
 protected:
  // Stripes of classes, whose brightness is 100 times their label, plus 50.
  static void put_masks(int count, int classes = 3) {
    for (const char* folder : {"set/images", "set/masks"})
      std::filesystem::create_directories(folder);
    for (int n = 0; n < count; ++n) {
      std::string image = "P5 48 40 255\n", mask = image;
      for (int at = 0; at < 48 * 40; ++at) {
        const int label = (at % 48 / (13 + n) + at / 48 / 17) % classes;
        image += static_cast<char>(50 + 100 * label);
        mask += static_cast<char>(label);
      }
      put_file(fmt::format("set/images/{}.pgm", n), image);
      put_file(fmt::format("set/masks/{}.pgm", n), mask);
    }
  }
  // Runs one batch through these layers.
  void measure(const std::string& source, const std::string& transform, const std::string& layers) {
    put_file("net", fmt::format(R"(layer {{ name: "data" type: "ImageData" top: "x" top: "label"
        image_data_param {{ source: "{}" batch_size: 16 is_color: false }} transform_param {{ {} }} }} {})",
                                source, transform, layers));
    succeed(train + "-set max_iter=1 -set display=1");
  }
  // An output: the mean of a formula of the blobs `pixel` and `label`.
  static std::string mean_of(const std::string& name, const std::string& formula) {
    return fmt::format(
        R"(layer {{ name: "{0}" type: "Formula" bottom: "pixel" bottom: "label" top: "{0}"
                    formula_param {{ formula: "{1}" total: MEAN }} }})",
        name, formula);
  }
};

TEST_F(Tasks, AMaskMovesWithItsImage) {
  put_masks(4, /*classes=*/2);
  const std::string layers =
      R"(layer { name: "pixel" type: "Reshape" bottom: "x" top: "pixel" reshape_param { shape { dim: [0, 32, 32] } } })" +
      mean_of("wrong", "(x1 < 255) * (abs(x0 - 50 - 100 * x1) > 50)") +
      mean_of("ignored", "x1 == 255") + mean_of("lost", "(x1 == 255) * (x0 > 100)");
  const std::pair<const char*, bool> cases[] = {
      {"mirror: true", false},
      {"min_area: 0.3 mirror: true", false},
      {"resize: 36 vertical_flip: true cutmix: 1", false},
      {"pad: 6 mirror: true", true},
      {"rotate: 60 zoom: 0.3 shear: 10 translate: 0.1 alternate_mirror: true", true}};
  for (const auto& [transform, has_outside] : cases) {
    SCOPED_TRACE(transform);
    measure("set", std::string("crop_size: 32 ") + transform, layers);
    // Only blended pixels, at corners and along the image's edge, may differ.
    EXPECT_LT(outputs("wrong").at(0), 0.01);
    EXPECT_EQ(outputs("ignored").at(0) > 0.01, has_outside);
    EXPECT_EQ(outputs("lost").at(0), 0);
  }
}

TEST_F(Tasks, MixedTagsHaveTheSharesOfTheirPixels) {
  put_square("white.ppm", "\xff\xff\xff");
  put_square("black.ppm", std::string(3, '\0'));
  put_file("tags.csv", "file,tags\nwhite.ppm,white\nblack.ppm,");
  measure(
      "tags.csv", "cutmix: 1 mixup: 1",
      R"(layer { name: "pool" type: "Reduction" bottom: "x" top: "mean" reduction_param { operation: MEAN axis: 1 } }
             layer { name: "pixel" type: "Reshape" bottom: "mean" top: "pixel" reshape_param { shape { dim: [0, 1] } } })" +
          mean_of("error", "abs(x0 / 255 - x1)") + mean_of("mixed", "(x1 > 0) * (x1 < 1)"));
  EXPECT_LT(outputs("error").at(0), 0.002);
  EXPECT_GT(outputs("mixed").at(0), 0.2);
}

TEST_F(Tasks, AThirdTopHasTheClassAndShareThatWerePastedIn) {
  put_square("white.ppm", "\xff\xff\xff");
  put_square("black.ppm", std::string(3, '\0'));
  put_file("list", "black.ppm 0\nwhite.ppm 1\nwhite.ppm 1");
  measure("list", "cutmix: 1 } top: 'mix' source_param {", R"net(
    layer { name: "pool" type: "Reduction" bottom: "x" top: "mean" reduction_param { operation: MEAN axis: 1 } }
    layer { name: "slice" type: "Slice" bottom: "mix" top: "other" top: "share" }
    layer { name: "a" type: "Reshape" bottom: "other" top: "a" reshape_param { shape { dim: -1 } } }
    layer { name: "b" type: "Reshape" bottom: "share" top: "b" reshape_param { shape { dim: -1 } } }
    layer { name: "pasted" type: "Reduction" bottom: "b" top: "pasted" reduction_param { operation: MEAN } }
    layer { name: "error" type: "Formula" bottom: "mean" bottom: "label" bottom: "a" bottom: "b" top: "error"
            formula_param { formula: "abs(x0 / 255 - x1 - x3 * (x2 - x1))" total: SUM } })net");
  EXPECT_LT(outputs("error").at(0), 1e-4);
  EXPECT_GT(outputs("pasted").at(0), 0.1);
}

TEST_F(Tasks, ASegmenterLearnsAndCarriesItsClasses) {
  put_masks(5);
  put_file("set/classes.txt", "sky\nroad\ncar\n");
  put_file("net", R"(
    layer { name: "data" type: "Data" top: "x" top: "label" data_param { source: "set" batch_size: 2 }
            transform_param { force_gray: true mean_value: 150 scale: 0.02 crop_size: 16 rotate: 20 } }
    layer { name: "y" type: "Convolution" bottom: "x" top: "y" convolution_param { num_output: 3 kernel_size: 1 } }
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" loss_param { ignore_label: 255 } }
    layer { name: "accuracy" type: "Accuracy" bottom: "y" bottom: "label" top: "accuracy" accuracy_param { ignore_label: 255 } })");
  succeed(train + "-set base_lr=0.2 -set validation_share=0.4");
  EXPECT_TRUE(logged("3 classes: sky, road, car") && logged("the 2 of the 5 images")) << log;
  EXPECT_EQ(accuracy(alone), 1);
  EXPECT_TRUE(logged("Running for 2 samples")) << log;

  expect_holds(succeed("preview -cpu -solver solver -out batch.png"), "set/images/");
  EXPECT_GT(data::decode_image(data::read_file("batch.png"), {}).sizes[2], 256);
  std::filesystem::remove("set/masks/0.pgm");
  put_square("set/masks/1.pgm", "\1\1\1");
  expect_refusal(train, {"2 faults", "0.pgm has no mask"});
  EXPECT_TRUE(logged("1.pgm is 8x8 pixels")) << log;
}

TEST_F(Tasks, AValidationShareIsNeverTrainedOnAndSurvivesAResume) {
  for (int i = 0; i < 12; ++i)
    put_square(fmt::format("own/{}/{}.ppm", i % 3, i), std::string(3, static_cast<char>(20 * i)));
  const std::string flags =
      " -cpu -solver solver -set train=own -set val=missing -set validation_share=0.25";
  const auto files = [&](const std::string& more) {
    const std::vector<double> numbers =
        numbers_in(succeed("preview -batch 36" + flags + more), std::regex("(\\d+)\\.ppm\t"));
    return std::set(numbers.begin(), numbers.end());
  };
  std::set<double> training = files("");
  const std::set<double> held = files(" -phase TEST -set random_seed=5");
  EXPECT_EQ(training.size(), 9);
  EXPECT_EQ(held.size(), 3);
  training.insert(held.begin(), held.end());
  EXPECT_EQ(training.size(), 12);

  succeed("train" + flags + " -set max_iter=4");
  expect_refusal("train" + flags + " -resume -set validation_share=0.5", {"validation_share 0.25"});
  expect_refusal("train" + flags + " -set val=train", {"data of its own"});
}

TEST_F(Tasks, EditsResumeToTheSameBytes) {
  put_file("net", idx_layer(8,
                            "scale: 0.004 pad: 2 border: REFLECT alternate_mirror: true "
                            "rand_augment: 2 erase: 0.5 cutmix: 1 mixup: 0.2 brightness: 0.1",
                            "shuffle: true } top: 'mix' source_param { balance: true") +
                      R"(
    layer { name: "y" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 3 } }
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" bottom: "mix" top: "loss" })");
  put_toy_images(20);
  succeed(train + "-set snapshot=7");
  const std::string whole = data::read_file(weights);
  std::filesystem::remove(weights);
  succeed(train + "-snapshot run_iter_7.solverstate");
  EXPECT_EQ(data::read_file(weights), whole);
}

TEST_F(Tasks, TwoLayersThatWouldFallOutOfStepAreRefused) {
  put_masks(4);
  for (const std::string folder : {"images", "masks"})
    put_file(folder + ".txt",
             fmt::format("set/{0}/0.pgm 0\nset/{0}/1.pgm 0\nset/{0}/2.pgm 0", folder));
  const auto put_pair = [](const std::string& order, const std::string& more) {
    put_file("net", fmt::format(R"(
      layer {{ name: "a" type: "ImageData" top: "a" top: "la" image_data_param {{ source: "images.txt" {0} }} {1} }}
      layer {{ name: "b" type: "ImageData" top: "b" top: "lb" image_data_param {{ source: "masks.txt" {0} }} {1} }}
      layer {{ name: "loss" type: "EuclideanLoss" bottom: "a" bottom: "b" top: "loss" }})",
                                order, more));
  };
  for (const std::string field : {"shuffle: true", "rand_skip: 2"}) {
    put_pair(field, "");
    expect_refusal(train, {"out of step", field.substr(0, 7)});
  }
  for (const std::string field : {"mirror: true", "crop_size: 8"}) {
    put_pair("", "transform_param { " + field + " }");
    expect_refusal(train, {"out of step", field.substr(0, 6)});
  }
  put_pair("", "");
  succeed(train + "-set max_iter=1");
  put_pair("shuffle: true", "source_param { unpaired: true }");
  succeed(train + "-set max_iter=1");
}

}  // namespace
}  // namespace cortado::test
