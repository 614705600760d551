// Weights carry their net, its preprocessing and its classes.
#include <cmath>

#include "command/coloured.hpp"

namespace cortado::test {
namespace {

namespace fs = std::filesystem;
using WholeModel = ColouredTest;

TEST_F(WholeModel, EachFormatNeedsNoOtherFile) {
  succeed(train + "-set crop=6");
  put_square("photo.ppm", kGreen);
  const std::string wanted = prediction("-model net -set crop=6" + alone + "photo.ppm");
  expect_holds(wanted, "  dog\n");
  fs::rename("train", "moved");
  fs::remove("net");
  std::vector<std::string> names = {"w.safetensors", "w.caffemodel"};
#ifdef CORTADO_WITH_HDF5
  names.emplace_back("w.h5");
#endif
  std::string last = weights;
  for (const std::string& name : names) {
    succeed(fmt::format("convert_weights {} {}", std::exchange(last, name), name));
    EXPECT_EQ(prediction("photo.ppm -weights " + name), wanted);
    EXPECT_EQ(accuracy("-set val=moved -weights " + name), 1);
    EXPECT_EQ(accuracy("-data moved -weights " + name), 1);
    expect_holds(succeed("time -cpu -iterations 1 -weights " + name), "Training step");
    expect_refusal("test -cpu -weights " + name, {"train"});
  }
}

TEST_F(WholeModel, VariablesKeepTheirValuesAndOtherChangesAreTold) {
  put_classes("val", {{"cat", kRed}, {"dog", kBlue}});
  succeed(train + "-set crop=6 -set val=val");
  EXPECT_EQ(accuracy("-model net" + alone), 0.5);
  expect_holds(log, "As in training, crop: 6");
  EXPECT_FALSE(logged("\nW")) << log;
  EXPECT_EQ(accuracy("-model net -set val=train" + alone), 1);
  expect_refusal("test -cpu -model net -set crop=4" + alone, {"fc", "leave out -model and -set"});
  shell("sed -i 's/0.004/0.5/' net");
  accuracy("-model net" + alone);
  expect_holds(log, "unlike the net that was trained: scale is 0.5, not 0.004");
}

TEST_F(WholeModel, TheDatabasesSizeAndTheMeanImageTravel) {
  put_square("red.ppm", kRed, 64, kBlue);
  put_square("blue.ppm", kBlue, 64, kRed);
  put_file("list", "red.ppm 0\nblue.ppm 1\n");
  succeed("convert_imageset -resize_height 10 -resize_width 10 ./ list db");
  succeed("compute_image_mean db mean");
  for (const bool with_mean : {false, true}) {
    if (with_mean) shell("mv away db; sed -i \"s/scale: 0.004/& mean_file: 'mean'/\" net");
    succeed(train + "-set classes=2 -set crop=8 -set train=db -set val=db");
    put_file("one", "red.ppm 0\n");
    succeed("test -cpu -data one" + alone);
    const double loss = number_after("Loss: ");
    shell(with_mean ? "rm -r db mean" : "mv db away");
    for (const char* model : {"", "-model net"}) {
      const std::string line = prediction(model + alone + "red.ppm");
      expect_holds(line, "  0\n");
      EXPECT_NEAR(std::stod(line), std::exp(-loss), 1e-4);
    }
  }
}

TEST_F(WholeModel, ADeployNetBorrowsThePreprocessing) {
  succeed(train);
  put_file(
      "deploy",
      R"(layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [1, 3, 8, 8] } } }
      layer { name: "body" type: "Bias" bottom: "x" top: "h" }
      layer { name: "fc" type: "InnerProduct" bottom: "h" top: "y" inner_product_param { num_output: 3 } })");
  put_square("large.ppm", kBlue, 50);
  const std::string wanted = prediction(alone + "train/fox/0.ppm");
  EXPECT_EQ(prediction("-model deploy" + alone + "large.ppm"), wanted);
  succeed("convert_weights deploy " + weights + " deployed.caffemodel");
  EXPECT_EQ(prediction("-weights deployed.caffemodel large.ppm"), wanted);
}

TEST_F(WholeModel, ACutOrALaterVersionIsNamed) {
  succeed(train);
  std::string bytes = data::read_file(weights);
  // The field that holds a layer starts with these two bytes, and fc is the last with values.
  put_file("cut", bytes.substr(0, bytes.rfind("\xa2\x06", bytes.rfind("\n\x02"
                                                                      "fc"))));
  expect_refusal("test -cpu -weights cut", {"cut is cut short"});
  put_file("later", bytes.replace(bytes.find("version: 1"), 10, "version: 7"));
  expect_refusal("test -cpu -weights later", {"version 7, from a later Cortado"});
}

}  // namespace
}  // namespace cortado::test
