// What `test` and `predict` give for each task, through the real command. The nets' scores are the
// images' own pixels, so the results can be worked by hand.
#include <nlohmann/json.hpp>

#include "command/coloured.hpp"
#include "data/images/images.hpp"

namespace cortado::test {
namespace {

using nlohmann::json;

class Results : public ColouredTest {
 protected:
  // A grey image with these rows of values, each plus `zero`.
  static void put_grey(const std::filesystem::path& path, int width, const std::vector<int>& values,
                       int zero = 100) {
    std::string bytes = fmt::format("P5 {} {} 255\n", width, values.size() / width);
    for (const int value : values) bytes += static_cast<char>(value + zero);
    if (path.has_parent_path()) std::filesystem::create_directories(path.parent_path());
    put_file(path, bytes);
  }
  static void put_rows(const std::vector<std::vector<int>>& rows) {
    for (size_t i = 0; i < rows.size(); ++i)
      put_grey(fmt::format("{}.pgm", i), static_cast<int>(rows[i].size()), rows[i]);
  }
  // The layers read `x`, which is the pixels less 100, and `label`. Nothing is trained.
  void make_weights(const std::string& source, const std::string& layers,
                    const std::string& transform = "") {
    put_file("net",
             fmt::format(R"(layer {{ name: "data" type: "ImageData" top: "pixels" top: "label"
        image_data_param {{ source: "{}" batch_size: 2 is_color: false shuffle: false }} transform_param {{ mean_value: 100 {} }} }}
        layer {{ name: "x" type: "Bias" bottom: "pixels" top: "x" }} {})",
                         source, transform, layers));
    succeed(train + "-set max_iter=0");
  }
  static std::string flat_loss(const std::string& type) {
    return R"(layer { name: "y" type: "Flatten" bottom: "x" top: "y" }
              layer { name: "loss" bottom: "y" bottom: "label" top: "loss" type: ")" +
           type + "\" }";
  }
  json results(const std::string& flags = "-weights run_iter_0.caffemodel") {
    return json::parse(succeed("test -cpu -json - " + flags + " 2>/dev/null"));
  }
  json predictions(const std::string& flags) {
    return json::parse(
        succeed("predict -cpu -format json " + flags + " 2>/dev/null"))["predictions"];
  }
  // An exported model keeps the task, and gives the same results.
  void expect_same_from_onnx(const std::string& source, const std::string& image) {
    succeed("export -out net.onnx" + first);
    EXPECT_EQ(results("-model net.onnx -data " + source)["measures"], results()["measures"]);
    EXPECT_EQ(predictions(image + " -model net.onnx"), predictions(image + first));
  }
  static void expect_values(const json& found, const std::map<std::string, double>& wanted) {
    for (const auto& [name, value] : wanted)
      EXPECT_NEAR(found.at(name).get<double>(), value, 1e-6) << name;
  }

  const std::string first = " -weights run_iter_0.caffemodel ";
};

TEST_F(Results, OfClasses) {
  put_rows({{3, 0, 1}, {0, 1, 0}, {0, 5, 1}, {1, 4, 0}, {2, 0, 9}});
  put_file("list.csv", "file,class\n0.pgm,a\n1.pgm,a\n2.pgm,b\n3.pgm,c\n4.pgm,c\n");
  make_weights("list.csv", flat_loss("SoftmaxWithLoss"));
  const json found = results();
  expect_values(
      found["measures"],
      {{"accuracy", 0.6}, {"precision", 7.0 / 9}, {"recall", 2.0 / 3}, {"f1", 11.0 / 18}});
  EXPECT_EQ(found["confusion"], json::parse("[[0,0,1],[0,1,1],[1,1,1],[2,1,1],[2,2,1]]"));
  EXPECT_EQ(found["mistakes"],
            json::parse(R"([{"file":"3.pgm","truth":"c","prediction":"b","error":4},
                                               {"file":"1.pgm","truth":"a","prediction":"b","error":1}])"));
  expect_holds(succeed("test -cpu 2>/dev/null" + first), "| accuracy  | 0.6000 |");
  // Mirroring exchanges the scores of a and c, which then tie.
  expect_values(results(first + "-mirror")["measures"], {{"accuracy", 0.4}});
  const json classes = predictions("0.pgm -mirror" + first)[0]["classes"];
  EXPECT_EQ(classes[0]["probability"], classes[1]["probability"]);
  expect_refusal("predict -cpu 0.pgm -out folder" + first, {"-out is for masks"});
}

TEST_F(Results, OfTags) {
  put_rows({{5, -1}, {3, 2}, {3, -4}, {-2, 1}, {-3, -3}});
  put_file("list.csv", "file,tags\n0.pgm,cat\n1.pgm,dog\n2.pgm,cat\n3.pgm,cat dog\n4.pgm,\n");
  make_weights("list.csv", flat_loss("SigmoidCrossEntropyLoss"));
  const json found = results();
  // The second and third cats tie, and so share the precision 2/3.
  expect_values(found["labels"][0],
                {{"average_precision", (1 + 2.0 / 3 + 0.75) / 3}, {"count", 3}});
  expect_values(found["measures"],
                {{"mean_average_precision", (29.0 / 36 + 1) / 2}, {"f1", 5.0 / 6}});
  EXPECT_EQ(found["mistakes"][0]["prediction"], "cat, dog");
  EXPECT_EQ(succeed("predict -cpu 1.pgm 4.pgm -threshold 0.9 2>/dev/null" + first),
            "1.pgm\n  0.9526  cat\n4.pgm\n");
  expect_same_from_onnx("list.csv", "1.pgm");
  expect_refusal("test -cpu -confusion matrix" + first, {"needs classes"});
  expect_holds(
      succeed(train + "-set base_lr=0 -set test_epochs=1 -set best_by=mean_average_precision"),
      "The best mean_average_precision was 0.902778");
}

TEST_F(Results, OfNumbers) {
  put_rows({{5, -1}, {3, 2}, {30, -4}});
  put_file("list.csv", "file,age,weight\n0.pgm,4.5,-1\n1.pgm,3,5\n2.pgm,31,-4\n");
  const std::string own_loss = R"net(layer { name: "y" type: "Flatten" bottom: "x" top: "y" }
      layer { name: "loss" type: "Formula" bottom: "label" bottom: "y" top: "loss" loss_weight: 1
              formula_param { formula: "abs(x0 - x1)" total: MEAN } })net";
  for (const std::string& layers : {flat_loss("EuclideanLoss"), own_loss}) {
    make_weights("list.csv", layers);
    const json found = results();
    expect_values(found["measures"], {{"mean_absolute_error", 0.75}});
    expect_values(found["labels"][1], {{"root_mean_squared_error", std::sqrt(3)}});
    EXPECT_EQ(found["mistakes"][0]["truth"], "age 3, weight 5");
    expect_holds(succeed("predict -cpu -format csv 2.pgm" + first),
                 "file,rank,name,label,value\n2.pgm,1,age,0,30\n2.pgm,2,weight,1,-4\n");
    expect_same_from_onnx("list.csv", "2.pgm");
  }
}

TEST_F(Results, OfMasks) {
  // A pixel above 100 is taken for the second class, whether there is one score or two.
  put_grey("set/images/a.pgm", 2, {-9, 9, 9, 9});
  put_grey("set/masks/a.pgm", 2, {0, 0, 7, 255}, 0);
  put_grey("set/images/b.pgm", 2, {-9, -9, 9, -9});
  put_grey("set/masks/b.pgm", 2, {0, 0, 7, 7}, 0);
  const std::string two =
      R"(layer { name: "less" type: "Power" bottom: "x" top: "less" power_param { scale: -1 } }
      layer { name: "y" type: "Concat" bottom: "less" bottom: "x" top: "y" }
      layer { name: "loss" type: "DiceLoss" bottom: "y" bottom: "label" top: "loss" loss_param { ignore_label: 255 } })";
  const std::string one =
      R"(layer { name: "loss" type: "SigmoidCrossEntropyLoss" bottom: "x" bottom: "label" top: "loss"
      loss_param { ignore_label: 255 } })";
  // An irregular pattern, whose blocks are 4 pixels wide and high.
  std::vector<int> photo;
  std::string wanted;
  for (int at = 0; at < 44 * 8; ++at) {
    const bool second = (at % 44 / 4 * (at % 44 / 4) + at / 44 / 4) % 3 == 1;
    photo.push_back(second ? 9 : -9);
    wanted += second ? '\7' : '\0';
  }
  put_grey("photos/new/wide.pgm", 44, photo);
  put_grey("photos/small.pgm", 1, {9});
  const auto mask = [](const std::string& path) {
    return data::decode_mask(data::read_file(path));
  };
  for (const std::string& layers : {one, two}) {
    make_weights("set", layers, "crop_size: 2");
    const json found = results();
    expect_values(found["measures"], {{"mean_iou", 0.55}, {"accuracy", 5.0 / 7}});
    expect_values(found["labels"][1], {{"iou", 0.5}, {"count", 3}});
    EXPECT_EQ(found["mistakes"][0]["file"], "set/images/a.pgm");
    expect_holds(succeed("predict -cpu -mirror photos" + first),
                 "small.pgm -> predicted_masks/small.png\n  1.0000  7\n");
    EXPECT_EQ(mask("predicted_masks/new/wide.png").sizes, (Dims{1, 8, 44}));
    EXPECT_EQ(mask("predicted_masks/new/wide.png").pixels, wanted);
    expect_same_from_onnx("set", "photos");
  }
  // The net sees the photo at half its size. Only pixels at the blocks' corners may differ.
  make_weights("set", two, "crop_size: 3 resize: 4");
  succeed("predict -cpu photos/new -out half" + first);
  const data::Record half = mask("half/wide.png");
  ASSERT_EQ(half.sizes, (Dims{1, 8, 44}));
  for (int at = 0; at < 44 * 8; ++at) {
    const bool corner = (at % 4 == 0 || at % 4 == 3) && (at / 44 % 4 == 0 || at / 44 % 4 == 3);
    EXPECT_TRUE(corner || half.pixels[at] == wanted[at]) << at;
  }

  put_file("half/small.png", "a true mask");
  expect_refusal("predict -cpu photos -out half" + first, {"would overwrite half/small.png"});
  put_file("photos/bad.png", "no image");
  expect_refusal("predict -cpu photos -out rest" + first, {"Skipped 1 of 3 files"});
  EXPECT_TRUE(data::path_exists("rest/small.png") && !data::path_exists("rest/bad.png"));
}

TEST_F(Results, AClassifierIsFineTunedOnTagsWithAFreshLastLayer) {
  succeed(train);
  put_file("tags.csv", "file,tags\ntrain/cat/0.ppm,red\ntrain/dog/0.ppm,red green\n");
  std::string net = data::read_file("net");
  net.erase(net.find("layer { name: \"accuracy"));
  put_file("net", net.replace(net.find("SoftmaxWithLoss"), 15, "SigmoidCrossEntropyLoss"));
  succeed(train + alone + "-set train=tags.csv -set classes=2 -set snapshot_prefix=tuned");
  EXPECT_TRUE(logged("fc starts afresh") && logged("Loaded 1 layers: body")) << log;
}

TEST_F(Results, BalancedClassesWeighByTheirCounts) {
  put_rows({{0, 1}, {0, 3}, {0, 0}});
  put_file("list.csv", "file,class\n0.pgm,rare\n1.pgm,common\n2.pgm,common\n");
  const auto loss = [&](const std::string& settings) {
    std::string layers = flat_loss("SoftmaxWithLoss");
    make_weights("list.csv", layers.insert(layers.size() - 1, "loss_param { " + settings + " }"));
    succeed(train + "-set base_lr=0 -set max_iter=1 -set display=1");
    return outputs("loss").at(0);
  };
  const double rare = std::log1p(std::exp(-1)), common = std::log1p(std::exp(3));
  EXPECT_NEAR(loss("balance_classes: true"), (2 * rare + common) / 3, 1e-4);
  // A test's mean does not depend on where its batches end.
  loss("class_weight: [1, 2]");
  expect_values(results("-weights run_iter_1.caffemodel"),
                {{"loss", (2 * rare + common + std::log(2)) / 4}});
}

TEST_F(Results, AKilledRunWithEveryRecipeLeavesTheSameFiles) {
  for (int i = 0; i < 12; ++i)
    put_square(fmt::format("own/{}/{}.ppm", i % 3, i), std::string(3, static_cast<char>(20 * i)));
  put_file("net", R"(
    layer { name: "data" type: "Data" top: "x" top: "label" data_param { source: "../own" batch_size: 4 }
            transform_param { scale: 0.004 trivial_augment: true erase: 0.5 } }
    layer { name: "stem" type: "Convolution" bottom: "x" top: "a" convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "msra" } } }
    layer { name: "body" type: "Convolution" bottom: "a" top: "b" convolution_param { num_output: 4 kernel_size: 1 weight_filler { type: "msra" } } }
    layer { name: "bn" type: "BatchNorm" bottom: "b" top: "b" }
    layer { name: "drop" type: "DropPath" bottom: "b" top: "b" drop_path_param { ratio: 0.3 } }
    layer { name: "add" type: "Eltwise" bottom: "a" bottom: "b" top: "c" }
    layer { name: "fc" type: "InnerProduct" bottom: "c" top: "y" inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" loss_param { class_weight: [1, 2, 3] } })");
  put_file(
      "solver",
      R"(net: "../net" type: "Muon" base_lr: 0.01 lr_policy: "cosine" epochs: 20 random_seed: 1 snapshot_prefix: "run"
    freeze: "stem" ema_decay: 0.9 test_mirror: true validation_share: 0.25 snapshot: 2 keep_snapshots: 1
    best_by: "loss" best_weights: "best.caffemodel" last_weights: "last.caffemodel")");
  const std::string script = R"(
    export OMP_NUM_THREADS=1; train="{} train -cpu -solver ../solver -resume"
    mkdir whole killed && (cd whole && $train) && cd killed || exit 1
    $train & while [ ! -e best.caffemodel ] && kill -0 $!; do sleep 0.01; done; kill -9 $!; wait
    $train && for file in $(ls ../whole); do cmp $file ../whole/$file || exit 1; done)";
  EXPECT_EQ(shell(fmt::format(fmt::runtime(script), CORTADO_COMMAND)), 0) << log;
  EXPECT_TRUE(logged("Resuming from") && logged("Epoch 20 of 20 is done")) << log;
}

}  // namespace
}  // namespace cortado::test
