// Flags and configs that would run, but not do what their writer meant.
#include <filesystem>
#include <sstream>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "command/hazards.hpp"

namespace cortado::test {
namespace {

const std::string kTrain = "train -solver solver -cpu ";
const std::string kTrained = " -cpu -model net -weights run_iter_1.caffemodel ";
const std::string kXavier = "weight_filler { type: 'xavier' }";
const std::string kLoss =
    "layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: 'y' bottom: 'label' top: 'loss' }\n";

std::string linear(const std::string& bottom, const std::string& top,
                   const std::string& filler = kXavier, const std::string& more = "") {
  return fmt::format(
      "layer {{ name: '{1}' type: 'InnerProduct' bottom: '{0}' top: '{1}' {3} "
      "inner_product_param {{ num_output: 3 {2} }} }}\n",
      bottom, top, filler, more);
}

class Slips : public HazardTest {
 protected:
  Slips() {
    put_toy_images(6);
    put_net(linear("x", "y") + kLoss);
  }

  static void put_net(const std::string& layers) {
    put_file("net", idx_layer(3, "scale: 0.01") + layers);
  }

  // The command must succeed with one warning for each of these texts, in order, and no other.
  void expect_warnings(const std::string& arguments, const std::vector<std::string>& wanted) {
    SCOPED_TRACE(arguments);
    std::istringstream lines(succeed(arguments));
    std::vector<std::string> warnings;
    for (std::string line; std::getline(lines, line);) {
      const bool of_a_rerun = line.find("files of earlier snapshots") != std::string::npos;
      if (line.starts_with('W') && !of_a_rerun) warnings.push_back(line);
    }
    ASSERT_EQ(warnings.size(), wanted.size()) << log;
    for (size_t i = 0; i < wanted.size(); ++i) expect_holds(warnings[i], wanted[i]);
  }
};

TEST_F(Slips, CaffesFlagsOnAnotherCommandAreIgnoredWithAWarning) {
  expect_warnings(kTrain + "-sigint_effect stop -level 0", {});
  expect_warnings(kTrain + "-iterations 5 -model nope -cpu_ranks 2 -log_dir .",
                  {"train ignores -model", "train ignores -iterations"});
  expect_holds(data::read_file("cortado.INFO"), "train ignores -model");
  expect_warnings("test" + kTrained + "-solver nope -snapshot nope -phase TRAIN",
                  {"test ignores -solver", "test ignores -snapshot", "test ignores -phase"});
  expect_warnings("time" + kTrained + "-iterations 1 -phase TEST -sighup_effect none",
                  {"time ignores -sighup_effect"});
  expect_warnings("device_query -cpu -weights nope -stage a", {"-weights", "-stage"});
}

TEST_F(Slips, EveryLossOfMixedImagesNeedsBothLabels) {
  const std::string mixed =
      "layer { name: 'both' type: 'SoftmaxWithLoss' bottom: 'y' bottom: 'label' bottom: 'mix' "
      "top: 'both' }\n";
  const auto put_mixing = [](const std::string& transform, const std::string& shuffle,
                             const std::string& losses) {
    put_file("net",
             idx_layer(3, "scale: 0.01 " + transform, shuffle + " } top: 'mix' source_param {") +
                 linear("x", "y") + losses);
  };
  for (const char* transform : {"mixup: 1", "cutmix: 1"}) {
    for (const std::string& losses : {kLoss, mixed + kLoss}) {
      put_mixing(transform, "shuffle: true", losses);
      expect_refusal(kTrain, {"layer \"loss\" would learn only", "give it bottom: \"mix\""});
    }
    put_mixing(transform, "shuffle: true",
               mixed + "layer { name: 'a' type: 'Accuracy' bottom: 'y' bottom: 'label' top: 'a' }");
    expect_warnings(kTrain, {});
    put_mixing(transform, "", mixed);
    expect_warnings(kTrain, {"needs shuffled data"});
  }
}

TEST_F(Slips, SettingsThatLeaveNothingToLearn) {
  put_file("net", idx_layer(3, "scale: 0.01 cutout: 100") + linear("x", "y") + kLoss);
  expect_warnings(kTrain, {"cutout is 100"});
  put_net(linear("x", "y") +
          "layer { type: 'SoftmaxWithLoss' bottom: 'y' bottom: 'label' top: 'loss' "
          "loss_param { class_weight: [0, 0, 0] } }");
  expect_refusal(kTrain, {"every class_weight is 0"});
}

TEST_F(Slips, AWrongFieldInsideAnotherIsNamed) {
  expect_refusal(kTrain + "-set type=Muon -set 'muon={others:\"SGD\"}'",
                 {"-set muon: muon.others"});
  expect_refusal(kTrain + "-set 'param_group={only:\"bias\"}'", {"param_group.only cannot"});
}

TEST_F(Slips, OurFlagsOnAnotherCommandAreRefused) {
  const std::pair<std::string, std::string> cases[] = {
      {kTrain + "-confusion matrix", "train has no flag -confusion. It is for test."},
      {"test" + kTrained + "--metrics=lines", "test has no flag -metrics. It is for train."},
      {"time" + kTrained + "-resume", "time has no flag -resume"},
      {"device_query -tune", "device_query has no flag -tune"}};
  for (const auto& [arguments, words] : cases) {
    EXPECT_EQ(run(arguments), 2) << log;
    expect_holds(log, words);
  }
}

TEST_F(Slips, AnEngineMustExistButNeedNotRun) {
  for (const char* engine : {"reference", "im2col", "y=cpu", "cpu:any"})
    expect_warnings(kTrain + "-engine " + engine, {});
  for (const std::string& command : {kTrain, "test" + kTrained, "time" + kTrained}) {
    expect_refusal(command + "-engine im2cl", {"-engine im2cl", "Did you mean \"im2col\"?"});
  }
  expect_refusal(kTrain + "-engine cpu,y=typo:1", {"-engine y=typo:1", "no engine \"typo\""});
}

TEST_F(Slips, APolicyWithoutItsFieldsSaysWhatTheRateDoes) {
  // The rate is that of iteration 2.
  const std::tuple<std::string, std::vector<std::string>, double> cases[] = {
      {"'step' stepsize: 1 gamma: 0", {}, 0},
      {"'multistep' gamma: 0.1", {"no stepvalue, so the rate stays at base_lr"}, 0.5},
      {"'multistep' step_epochs: 1 gamma: 0.5", {}, 0.25},
      {"'inv'", {"no gamma, so the rate stays", "no power, so the rate stays"}, 0.5},
      {"'poly'", {"no power, so the rate stays at base_lr"}, 0.5},
      {"'sigmoid'", {"no gamma, so the rate stays at half", "no stepsize"}, 0.25}};
  const std::string common = "net: 'net' max_iter: 3 display: 1 snapshot_after_train: false\n";
  for (const auto& [policy, warnings, rate] : cases) {
    put_file("solver", fmt::format("{}base_lr: 0.5 lr_policy: {}", common, policy));
    expect_warnings(kTrain, warnings);
    EXPECT_EQ(number_after("Iteration 2, lr = "), rate) << policy;
  }
  for (const std::string policy : {"'step' stepsize: 1", "'exp'", "'multistep' stepvalue: 1"}) {
    put_file("solver", fmt::format("{}base_lr: 0.5 lr_policy: {}", common, policy));
    expect_refusal(kTrain, {"solver:2: lr_policy", "has no gamma, so the rate would"});
  }
  put_file("solver", common + "lr_policy: 'fixed'");
  expect_refusal(kTrain, {"no base_lr"});
  put_file("solver", "net: 'net' base_lr: 1 lr_policy: 'fixed'");
  expect_refusal(kTrain, {"solver: the solver has no length; give it epochs or max_iter"});
}

TEST_F(Slips, NetsThatCannotLearnWellAreNamedBeforeTheFirstStep) {
  const auto norm = [](const std::string& settings) {
    return "layer { name: 'norm' type: 'BatchNorm' bottom: 'y' top: 'y' batch_norm_param { " +
           settings + " } }\n";
  };
  put_net(linear("x", "y") + "layer { name: 'soft' type: 'Softmax' bottom: 'y' top: 'y' }" + kLoss);
  expect_warnings(kTrain, {"layer \"loss\": SoftmaxWithLoss takes a softmax itself"});
  put_net(linear("x", "y") + norm("") + kLoss);
  expect_warnings(kTrain + "-set snapshot_prefix=sound", {});
  expect_warnings(kTrain + "-batch 1", {"layer \"norm\": it has one value for each channel"});
  put_net(linear("x", "y") + norm("use_global_stats: true") + kLoss);
  expect_refusal(kTrain, {"layer \"norm\": use_global_stats is true"});
  expect_warnings(kTrain + "-weights sound_iter_1.caffemodel", {});

  const auto in_phase = [](std::string layer, const std::string& phase) {
    return layer.insert(layer.find("top:"), "include { phase: " + phase + " } ");
  };
  put_file("net", in_phase(idx_layer(3, "scale: 0.01"), "TRAIN") + in_phase(idx_layer(3), "TEST") +
                      linear("x", "y") + kLoss);
  for (const char* tests : {"", "-set test_epochs=1"})
    expect_warnings(kTrain + tests, {"scale is 1, not 0.01"});
}

TEST_F(Slips, OtherFrameworksWordsSuggestOurs) {
  const std::pair<std::string, std::string> cases[] = {
      {"type: 'Conv2d'", "\"Convolution\"?"},
      {"type: 'Linear'", "\"InnerProduct\"?"},
      {"type: 'Convolution' convolution_param { padding: 1 }", "\"pad\"?"}};
  for (const auto& [layer, words] : cases) {
    put_net("layer { bottom: 'x' top: 'y' " + layer + " }");
    expect_refusal(kTrain, {words});
  }
  put_file("solver", "net: 'net' lr: 0.1");
  expect_refusal(kTrain, {"\"base_lr\"?"});
}

TEST_F(Slips, TestFoldersBesideNumberedDataNeedNames) {
  const auto put_class = [](const std::string& name) {
    std::filesystem::create_directories("val/" + name);
    put_file("val/" + name + "/0.pgm", "P5 8 8 255\n" + std::string(64, 'x'));
  };
  put_class("a");
  put_class("c");
  const std::string layers =
      R"(
      layer { name: "db" type: "Data" top: "x" top: "label" include { phase: TRAIN }
              data_param { backend: IDX source: "images" label_source: "labels" batch_size: 3 } }
      layer { name: "val" type: "Data" top: "x" top: "label" include { phase: TEST }
              transform_param { force_gray: true } data_param { source: "val" batch_size: 2 } }
      )" +
      linear("x", "y") + kLoss +
      "layer { name: 'hits' type: 'Accuracy' bottom: 'y' bottom: 'label' top: 'hits' }";
  const std::string train = kTrain + "-set test_iter=0 -set test_interval=1";
  put_file("net", layers);
  expect_refusal(train, {"layer \"val\": its classes have names", "class_name"});
  put_file("net", "class_name: ['a', 'b', 'c']" + layers);
  expect_warnings(train, {});
}

TEST_F(Slips, TrainingWithoutALossWarns) {
  put_net(linear("x", "y"));
  expect_warnings(kTrain, {"layer \"y\": the net ends here with no loss"});
  expect_warnings("test" + kTrained + "-iterations 2", {});
  expect_warnings("time" + kTrained + "-iterations 1", {});
  put_net(linear("x", "y", kXavier, "loss_weight: 1"));
  expect_warnings(kTrain, {});
}

TEST_F(Slips, WeightsThatStartAsZerosWarnUnlessThatIsMeant) {
  succeed(kTrain + "-set snapshot_prefix=sound");
  put_net(linear("x", "y", "") + kLoss);
  expect_warnings(kTrain + "-weights sound_iter_1.caffemodel", {});
  expect_warnings(kTrain + "-snapshot sound_iter_1.solverstate -set max_iter=2", {});
  put_net(linear("x", "y", "") + linear("y", "new", "") + kLoss);
  expect_warnings(kTrain + "-weights sound_iter_1.caffemodel",
                  {"Left 1 layers fresh", "\"new\": its weights start as"});

  put_net(linear("x", "h", "") + linear("h", "y", "weight_filler {}") + kLoss);
  expect_warnings(kTrain, {"layer \"h\": its weights, and those of y, start as zeros"});
  put_net(linear("x", "h", "", "param { lr_mult: 0 }") +
          linear("h", "y", "weight_filler { type: 'constant' }") + kLoss);
  expect_warnings(kTrain, {});
  put_net(linear("x", "y", "weight_filler { std: 0.01 }") + kLoss);
  expect_warnings(kTrain, {"layer \"y\": a filler with no type is constant"});
}

TEST_F(Slips, AnotherTypesMessageWarnsOnceForBothPhases) {
  put_net(linear("x", "y", kXavier, "pooling_param { stride: 2 }") + R"(
      layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss"
              softmax_param { axis: 1 } loss_param { ignore_label: 7 } })");
  expect_warnings(kTrain + "-set test_iter=0 -set test_interval=1",
                  {"layer \"y\": InnerProduct ignores pooling_param"});
}

TEST_F(Slips, TheShippedNetsHaveNone) {
  for (const auto& model : std::filesystem::directory_iterator(kModels)) {
    const std::string net = model.path() / "net.prototxt";
    if (data::path_exists(net)) expect_warnings("upgrade_net_proto_text " + net + " plain", {});
  }
}

}  // namespace
}  // namespace cortado::test
