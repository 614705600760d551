// cortado fit, on small sets that a small net can learn.
#include "command/coloured.hpp"
#include "data/images/images.hpp"
#include "support/devices.hpp"
#include "support/gpu.hpp"

namespace cortado::test {
namespace {

class Fit : public ColouredTest {
 protected:
  Fit() {
    const std::string start = R"(
      layer { name: "data" type: "Data" top: "x" top: "label" data_param { source: "absent" batch_size: 1 }
              transform_param { mean_value: 100 std_value: 100 } }
      layer { name: "conv" type: "Convolution" bottom: "x" top: "h"
              convolution_param { num_output: 16 kernel_size: 1 weight_filler { type: "msra" } } }
      layer { name: "relu" type: "ReLU" bottom: "h" top: "h" })";
    const std::string loss =
        R"(layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" })";
    put_file("small", start + R"(
      layer { name: "pool" type: "Pooling" bottom: "h" top: "p" pooling_param { pool: AVE global_pooling: true } }
      layer { name: "fc" type: "InnerProduct" bottom: "p" top: "y" inner_product_param { num_output: 7 } })" +
                          loss);
    put_file("dense", start + R"(
      layer { name: "last" type: "Convolution" bottom: "h" top: "y" convolution_param { num_output: 7 kernel_size: 1 } })" +
                          loss);
    std::filesystem::remove_all("train");
    for (int i = 0; i < 10; ++i) {
      for (const auto& [name, channel] : {std::pair("cat", 0), {"dog", 1}, {"fox", 2}}) {
        std::string colour(3, static_cast<char>(4 * i));
        colour[channel] = '\xc0';
        put_square(fmt::format("pets/{}/{}.ppm", name, i), colour);
      }
    }
  }

  double measure(const std::string& name) const {
    return numbers_in(log, std::regex("\\| " + name + " +\\| +([0-9.]+)")).at(0);
  }

  static std::string fit_on(const std::string& device) {
    return "fit " + device + " -model small -rate 0.03 -batch 8 -epochs 20 ";
  }

  std::string fit = fit_on("-cpu");
};

class FitTask : public Fit, public testing::WithParamInterface<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() != DeviceKind::cuda) return;
    need_gpu();
    fit = fit_on("-gpu 0");
  }
};
CORTADO_ON_EACH_DEVICE(FitTask);

TEST_F(Fit, LearnsClassesAndItsConfigsGiveTheSameRun) {
  succeed(fit + "pets");
  for (const char* words : {"Found 30 images in 3 classes: cat, dog, fox", "-validation_share",
                            "cortado predict -weights pets_run/best.caffemodel", "cortado export"})
    expect_holds(log, words);
  EXPECT_EQ(measure("accuracy"), 1);
  expect_holds(data::read_file("pets_run/report.html"), "cortado-results");
  expect_holds(prediction("-weights pets_run/best.caffemodel pets/dog/3.ppm"), "dog");

  const std::string best = data::read_file("pets_run/best.caffemodel"),
                    last = data::read_file("pets_run/last.caffemodel");
  succeed("train -cpu -solver pets_run/solver.prototxt");
  EXPECT_TRUE(data::read_file("pets_run/best.caffemodel") == best);
  EXPECT_TRUE(data::read_file("pets_run/last.caffemodel") == last);

  // Its weights are the start of another fit, whose last layer is new again.
  std::filesystem::remove_all("pets/fox");
  succeed("fit -cpu pets -weights pets_run/best.caffemodel -epochs 10");
  expect_holds(log, "Loaded 1 layers: conv");
  expect_holds(log, "pets_run2/best.caffemodel");
  EXPECT_EQ(measure("accuracy"), 1);
}

TEST_F(Fit, ResumesItsOwnRunAndLeavesOthersAlone) {
  const std::string line = fit + "pets -epochs 30 -patience 0 -out ";
  succeed(line + "whole");
  // The first snapshot shows that training has begun.
  EXPECT_EQ(shell("'" CORTADO_COMMAND "' " + line +
                  "cut & n=0; until [ -e cut/last.caffemodel -o $((n += 1)) = 6000 ]; do sleep "
                  "0.01; done; kill -9 $!; wait"),
            0);
  succeed(line + "cut");
  expect_holds(log, "Resuming from");
  for (const std::string folder : {"whole", "cut"})
    succeed(
        fmt::format("predict -cpu -format csv -weights {0}/last.caffemodel pets >{0}.csv", folder));
  EXPECT_EQ(data::read_file("cut.csv"), data::read_file("whole.csv"));

  const std::string best = data::read_file("whole/best.caffemodel");
  expect_refusal(line + "whole -seed 2", {"whole has a solver.prototxt", "-out"});
  expect_holds(succeed(fit + "pets/ -epochs 30 -patience 0 -out whole"), "nothing was trained");
  put_square("pets/cat/0.ppm", "\xff\1\1");
  expect_refusal(line + "whole", {"whole has a net.prototxt"});
  EXPECT_TRUE(data::read_file("whole/best.caffemodel") == best);
}

TEST_F(Fit, FindsThePartsAndLeavesUnreadTopsOut) {
  std::filesystem::create_directories("zip/all/seg_train");
  std::filesystem::rename("pets", "zip/all/seg_train/seg_train");
  put_classes("zip/all/Seg_Test", {{"cat", "\xff\1\1"}, {"dog", "\1\xff\1"}}, 1);
  std::string net = data::read_file("small");
  net.insert(net.find("layer { name: \"pool\""),
             R"(layer { name: "cut" type: "Slice" bottom: "h" top: "h1" top: "spare" })");
  put_file("small", std::regex_replace(net, std::regex("\"h\" top: \"p\""), "\"h1\" top: \"p\""));
  succeed(fit + "zip -epochs 2");
  expect_holds(log, "30 images, and 2 for validation, in 3 classes");
  expect_holds(log, "little or nothing of fox");
  EXPECT_FALSE(logged("spare")) << log;
  expect_holds(succeed("test -cpu -weights zip_run/best.caffemodel -data zip"),
               "Running for 2 samples");
}

TEST_F(Fit, NamesAValidationSetThatItCannotTellForOne) {
  std::string list = "Datei;Tier;Teil\n";
  for (int i = 0; i < 10; ++i) {
    for (const char* name : {"cat", "dog"})
      list += fmt::format("pets/{0}/{1}.ppm;{0};{2}\n", name, i, i < 7 ? "Lernen" : "Prüfen");
  }
  const std::string line = fit + "-epochs 1 -column Tier list.csv";
  put_file("list.csv", list);
  expect_holds(succeed(line), "the column \"Teil\" holds \"Lernen\", \"Prüfen\"");
  put_file("list.csv", list = std::regex_replace(list, std::regex("Lernen"), "Training"));
  expect_refusal(line, {"\"Teil\"", "write train, val or test"});
  put_file("list.csv", std::regex_replace(list, std::regex("Prüfen"), "Validierung"));
  expect_holds(succeed(line), "14 images, and 6 for validation");

  put_classes("set/Prüfung", {{"cat", "\xff\1\1"}, {"dog", "\1\xff\1"}}, 1);
  std::filesystem::rename("pets", "set/Training");
  expect_holds(succeed(fit + "-epochs 1 set"), "set/Prüfung is not used");
}

TEST_F(Fit, OtherCommandsTakeItsFolderAndItsDataAfterAMove) {
  succeed(fit + "pets");
  const std::string scores = succeed("test -cpu -weights pets_run 2>/dev/null");
  put_file("new.txt", "pets/fox/1.ppm\npets/dog/1.ppm\n");
  succeed("predict -cpu -top 1 -format csv -weights pets_run/ new.txt");
  expect_holds(log, "pets/fox/1.ppm,1,fox");
  expect_holds(log, "pets/dog/1.ppm,1,dog");
  expect_holds(prediction("-model pets_run pets/cat/1.ppm"), "cat");
  expect_refusal("predict -cpu -weights pets_run/snapshots new.txt",
                 {"such as the newest", "run_iter_"});
  expect_holds(succeed("preview -cpu pets -batch 30"), "pets/cat/0.ppm\tcat");
  expect_holds(succeed("preview -cpu pets_run -phase TEST"), "6 of the 30 images");

  std::filesystem::copy("pets", "copy", std::filesystem::copy_options::recursive);
  expect_holds(succeed("test -cpu -weights pets_run -data copy"), "results flatter it");
  std::filesystem::rename("pets", "moved");
  expect_refusal("test -cpu -weights pets_run", {"-data PATH -part held_out"});
  expect_holds(succeed("test -cpu -weights pets_run -data moved"), "-part held_out");
  EXPECT_EQ(succeed("test -cpu -weights pets_run -data moved -part held_out 2>/dev/null"), scores);
  EXPECT_EQ(succeed("test -cpu -weights pets_run -set test_data=moved 2>/dev/null"), scores);
  expect_holds(succeed("report -cpu -weights pets_run -data moved -part held_out"), "6 of the 30");
  expect_refusal("preview -cpu pets_run", {"-set train_data=PATH"});
  EXPECT_FALSE(logged("Relative")) << log;
  succeed("preview -cpu pets_run -set train_data=moved");
  expect_holds(succeed("train -cpu -solver pets_run -resume -set train_data=moved"), "Resuming");
  EXPECT_FALSE(logged("other images are held out")) << log;
  expect_refusal("predict -cpu -weights pets_run new.txt moved/cat/0.ppm", {"go with other lists"});
  expect_holds(succeed("fit -cpu moved -weights pets_run -epochs 1"), "Loaded 1 layers: conv");
}

TEST_F(Fit, OtherImagesAreNeverScoredAsTheHeldOutOnes) {
  namespace fs = std::filesystem;
  succeed(fit + "pets -epochs 1");
  fs::rename("pets", "before");
  // The same photos under new names, and under each other's.
  for (const std::string name : {"cat", "dog", "fox"}) {
    for (const char* set : {"renamed/", "pets/"}) fs::create_directories(set + name);
    for (int i = 0; i < 10; ++i) {
      const std::string photo = fmt::format("before/{}/{}.ppm", name, i);
      fs::copy(photo, fmt::format("renamed/{}/x{}.ppm", name, i));
      fs::copy(photo, fmt::format("pets/{}/{}.ppm", name, (i + 1) % 10));
    }
  }
  const std::string test = "test -cpu -weights pets_run ";
  expect_refusal(test + "-data renamed -part held_out", {"files in renamed were renamed"});
  expect_refusal(test, {"no longer gives the images that were held out"});
  expect_holds(succeed("train -cpu -solver pets_run -resume"), "other images are held out now");
  fs::remove_all("pets");
  expect_holds(succeed(test + "-set test_data=renamed"), "results flatter it");
  expect_holds(log, "Running for 30 samples");
}

TEST_F(Fit, NoOutputGoesOverAFileOfAnyPart) {
  std::string list = "file,label,split\n";
  for (const char* name : {"cat", "dog"}) {
    for (const auto& [i, part] : {std::pair(0, "train"), {1, "train"}, {2, "val"}, {3, "test"}})
      list += fmt::format("pets/{0}/{1}.ppm,{0},{2}\n", name, i, part);
  }
  succeed(fit + "-epochs 1 " + put_file("list.csv", list));
  const std::string test = "test -cpu -weights list_run ";
  // A photo is safe even if nothing names it, and any other file if the data does.
  std::filesystem::copy("pets/fox/0.ppm", "photo.jpg");
  expect_refusal("preview -cpu list.csv -out photo.jpg", {"did not draw"});
  expect_refusal(test + "-json pets/cat/0.ppm", {"would overwrite"});
  for (const std::string file : {"pets/cat/0.ppm", "pets/cat/3.ppm"}) {
    expect_refusal(test + "-json " + put_file(file, "damaged"), {"overwrite the input " + file});
    EXPECT_EQ(data::read_file(file), "damaged");
  }
  put_classes("set/val", {{"cat", kRed}, {"dog", kGreen}}, 1);
  expect_refusal(test + "-data set -confusion " + put_file("set/train.csv", list), {"the input"});
  std::filesystem::create_symlink("../../../linked", "set/val/cat/1.ppm");
  expect_refusal(test + "-data set -json " + put_file("linked", "damaged"), {"the input set/val"});

  for (const std::string out : {"new.png", "new.jpg", "new.png", "new.jpg"}) {
    succeed("preview -cpu -batch 1 pets/dog -out " + out);
    EXPECT_GT(data::decode_image(data::read_file(out), {}).sizes[2], 128);
  }
}

TEST_F(Fit, PreviewTakesImagesWithNoLabels) {
  put_file("new.txt", "pets/fox/1.ppm\n");
  for (const std::string flags : {"", "-model small "}) {
    expect_holds(succeed("preview -cpu -batch 10 " + flags + "pets/fox"), "pets/fox/9.ppm\t\n");
    expect_holds(succeed("preview -cpu -batch 1 " + flags + "new.txt"), "pets/fox/1.ppm\t\n");
  }
  std::filesystem::create_directory("pets/none");
  expect_refusal("preview -cpu pets", {"cortado: pets/none holds no images"});
}

TEST_F(Fit, ADamagedImageNamesItsCure) {
  put_file("pets/cat/0.ppm", "P6 8 8 255\n");
  expect_refusal(train + "-set train=pets", {"cat/0.ppm", "skip_damaged: true in transform_param"});
  expect_refusal(fit + "pets", {"cat/0.ppm", "-set skip_damaged=true"});
  expect_holds(succeed(fit + "pets -set skip_damaged=true"), "skipped it");
  EXPECT_EQ(measure("accuracy"), 1);
}

TEST_P(FitTask, TakesAListsPartsAndItsLabelsFromOne) {
  std::string list = "file,label,split\n";
  for (int i = 0; i < 10; ++i) {
    for (const auto& [name, label] : {std::pair("cat", 1), {"dog", 2}, {"fox", 10}})
      list += fmt::format("pets/{}/{}.ppm,{},{}\n", name, i, label,
                          i < 7   ? "train"
                          : i < 9 ? "val"
                                  : "test");
  }
  succeed(fit + put_file("list.csv", list));
  expect_holds(log, "21 images, and 6 for validation, in 3 classes");
  expect_holds(log, "20 epochs of 21 samples");
  EXPECT_EQ(measure("accuracy"), 1);
  const std::string best = "-weights list_run/best.caffemodel ";
  EXPECT_TRUE(prediction(best + "pets/fox/9.ppm").ends_with(" 10\n")) << log;
  EXPECT_EQ(accuracy(best + "-data list.csv -part test"), 1);
  expect_holds(log, "Running for 3 samples");
  expect_refusal("test -cpu " + best + "-data pets -part test", {"no part TEST"});
  expect_holds(succeed(fit + "list.csv -epochs 1 -validation_share 0.3"), "of the 21 images");
}

TEST_P(FitTask, LearnsTagsAndNumbers) {
  std::string tags = "file,tags\n", numbers = "file,red,year\n";
  for (int i = 0; i < 40; ++i) {
    const int red = i % 2 * 150 + i, green = i / 2 % 2 * 150 + 40 - i;
    put_square(fmt::format("all/{}.ppm", i), {static_cast<char>(red), static_cast<char>(green), 0});
    tags += fmt::format("all/{}.ppm,{} {}\n", i, red > 99 ? "red" : "", green > 99 ? "green" : "");
    numbers += fmt::format("all/{}.ppm,{},{}\n", i, red / 1000.0, 2000 + green / 10.0);
  }
  succeed(fit + put_file("tags.csv", tags));
  EXPECT_EQ(measure("f1"), 1);
  succeed(fit + put_file("numbers.csv", numbers) + " -epochs 60");
  // A quarter of each row is red. Scaling that skipped pixels would miss all of it.
  std::string stripes = "P6 32 32 255\n";
  for (int i = 0; i < 32 * 32; ++i) stripes += i % 4 == 0 ? kRed : std::string(3, 0);
  put_file("stripes.ppm", stripes);
  put_square("even.ppm", {0xc0 / 4, 0, 0});
  succeed("export -weights numbers_run/best.caffemodel -out numbers.onnx");
  for (const char* net : {"-weights numbers_run/best.caffemodel", "-model numbers.onnx"}) {
    succeed(fmt::format("predict -cpu -format csv {} all/3.ppm", net));
    EXPECT_NEAR(numbers_in(log, std::regex("red,.*?([0-9.]+)\n")).at(0), 0.153, 0.01);
    EXPECT_NEAR(numbers_in(log, std::regex("year,.*?([0-9.]+)\n")).at(0), 2018.7, 1);
    succeed(fmt::format("predict -cpu -format csv {} stripes.ppm even.ppm", net));
    const std::vector<double> reds = numbers_in(log, std::regex(",red,[0-9]+,(\\S+)"));
    EXPECT_NEAR(reds.at(0), reds.at(1), 0.005);
  }
}

TEST_P(FitTask, LearnsMasks) {
  for (int i = 0; i < 10; ++i) {
    put_square(fmt::format("set/images/{}.ppm", i), {static_cast<char>(i), 0, 0}, 32, kGreen);
    put_square(fmt::format("set/masks/{}.ppm", i), std::string(3, 0), 32, std::string(3, 1));
  }
  expect_refusal(fit + "set", {"one answer for each image", "masks"});
  succeed(fit + "set -model dense -epochs 40");
  EXPECT_GT(measure("mean_iou"), 0.99);
}

TEST_F(Fit, NamesAllBadDataAndLeavesNothingBehind) {
  expect_refusal(fit + "pets -out pets/run", {"inside the data"});
  expect_refusal(fit + "pets -best_by luck", {"luck"});
  expect_refusal(fit + "pets -optimizer adagrad", {"-optimizer adagrad", "AdamW"});
  expect_refusal(
      fit + "pets -optimizer SGD -rate 10 -model " +
          put_file("steep", std::regex_replace(data::read_file("small"),
                                               std::regex("std_value: 100"), "scale: 1e18")),
      {"such as -rate 1"});
  put_file("pets/credits.csv", "file,photographer\ncat/0.ppm,Ann\ndog/0.ppm,Bob\n");
  expect_refusal(fit + "pets", {"credits.csv", "differently"});
  std::filesystem::remove("pets/credits.csv");
  expect_refusal(fit + put_file("years", "pets/cat/0.ppm 2019\npets/dog/0.ppm 2020\n"),
                 {"up to 2020"});
  std::filesystem::create_directory("pets/owl");
  put_file("pets/cat/cut.ppm", "P6 8 8 255\nabc");
  expect_refusal(fit + "pets", {"2 faults"});
  EXPECT_TRUE(logged("owl") && logged("cut.ppm")) << log;
  EXPECT_FALSE(std::filesystem::exists("pets_run") || std::filesystem::exists("pets/run"));
}

}  // namespace
}  // namespace cortado::test
