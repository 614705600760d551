// Models by name. framework/hub_test.cpp covers the fetch itself.
#include <nlohmann/json.hpp>

#include "command/coloured.hpp"

namespace cortado::test {
namespace {

class ByName : public ColouredTest {
 protected:
  int offline(const std::string& arguments) {
    return shell("HF_HUB_OFFLINE=1 HF_ENDPOINT= CORTADO_CACHE_DIR=cache '" CORTADO_COMMAND "' " +
                 arguments);
  }
};

TEST_F(ByName, AShippedNetIsFoundUnlessAFileHasItsName) {
  std::filesystem::create_directory("resnet18");
  for (const auto& [name, file] :
       {std::pair("resnet18", "pretrained"), std::pair("lenet", "net")}) {
    succeed(fmt::format("upgrade_net_proto_text {} named", name));
    succeed(fmt::format("upgrade_net_proto_text {}{}/{}.prototxt filed", kModels, name, file));
    EXPECT_EQ(data::read_file("named"), data::read_file("filed"));
  }
  EXPECT_EQ(offline("explain -cpu -phase TEST -batch 1 -model resnet18"), 0) << log;
  put_file("lenet", data::read_file("net"));
  expect_holds(succeed("explain -cpu -model lenet"), "body");
  expect_refusal("time -cpu -model resnet_50", {"no shipped model", "Did you mean \"resnet50\"?"});
  expect_refusal("predict -cpu -model efficientnet train", {"-weights", "pretrained"});
}

TEST_F(ByName, OfflineEachCommandSaysWhichFilesToPutWhere) {
  for (const char* command :
       {"predict -cpu -model resnet18 train", "predict -cpu -weights resnet18 train",
        "test -cpu -model resnet18 -data train", "convert_weights resnet18 out.safetensors",
        "train -cpu -solver finetune -set test_data=train -set classes=3 -set crop=32 -batch 2"}) {
    EXPECT_EQ(offline(command), 1) << command;
    expect_holds(log,
                 "save https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors "
                 "as cache/hub/timm/resnet18.a1_in1k/model.safetensors and ");
    expect_holds(log, "as cache/hub/microsoft/resnet-50/config.json");
  }
  EXPECT_EQ(offline("models"), 0);
  EXPECT_TRUE(std::regex_search(
      log, std::regex(R"(resnet18 +\| +44.6 MiB \| Apache-2.0 \| timm/resnet18.a1_in1k +\| no)")))
      << log;
  expect_holds(log, "lenet");
}

struct Published {
  std::string model;
  int label;
  double probability;
  std::string name;
};
void PrintTo(const Published& published, std::ostream* out) { *out << published.model; }

class RealHub : public ColouredTest, public testing::WithParamInterface<Published> {
 protected:
  // Only a file that did not arrive is a reason to skip; a wrong one is not.
  bool out_of_reach() const { return logged("cannot fetch") && !logged("server sent"); }
};

TEST_P(RealHub, AModelGivesTimmsAnswer) {
  std::string rings = "P6 443 301 255\n";
  for (int i = 0; i < 301 * 443 * 3; ++i) {
    const int x = i / 3 % 443 - 220, y = i / 3 / 443 - 150;
    rings += static_cast<char>((x * x + y * y) / (40 + 25 * (i % 3)));
  }
  put_file("rings.ppm", rings);
  const int status = run("predict -cpu -format json rings.ppm >found -model " + GetParam().model);
  if (out_of_reach()) GTEST_SKIP() << log;
  ASSERT_EQ(status, 0) << log;
  const auto best = nlohmann::json::parse(data::read_file("found"))["predictions"][0]["classes"][0];
  EXPECT_EQ(best["label"], GetParam().label);
  EXPECT_EQ(best["name"], GetParam().name);
  EXPECT_NEAR(best["probability"], GetParam().probability, 0.005 * GetParam().probability);
}

// From timm 1.0, with its own preprocessing and names.
INSTANTIATE_TEST_SUITE_P(Timm, RealHub,
                         testing::Values(Published{"resnet18", 659, 0.3395, "mixing bowl"},
                                         Published{"resnet50", 916, 0.2675, "web site"},
                                         Published{"efficientnet_b0", 818, 0.0323, "spotlight"},
                                         Published{"mobilenet_v3_large", 666, 0.1433, "mortar"},
                                         Published{"convnext_tiny", 787, 0.0360, "shield"},
                                         Published{"vit_small", 818, 0.1007, "spotlight"}));

TEST_F(RealHub, FineTuningGivesAWholeModelOfOtherClasses) {
  const std::string tune =
      "train -cpu -solver finetune -resume -set model=mobilenet_v3_large -set test_data=train "
      "-set classes=3 -set batch=12 -set crop=32 -set resize=32 -set epochs=";
  const int status = run(tune + "1");
  if (out_of_reach()) GTEST_SKIP() << log;
  ASSERT_EQ(status, 0) << log;
  expect_holds(log, "Left 1 layers fresh, as their fillers made them: classifier\n");
  expect_holds(succeed(tune + "2"), "Not loading mobilenet_v3_large: the snapshot began from it");
  succeed("predict -cpu -weights mobilenet_v3_large_tuned_iter_2.caffemodel train/dog/0.ppm");
  for (const char* name : {"  cat\n", "  dog\n", "  fox\n"}) expect_holds(log, name);
}

}  // namespace
}  // namespace cortado::test
