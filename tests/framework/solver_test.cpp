#include "data/files.hpp"
#include "framework/learning_rate.hpp"
#include "framework/nets.hpp"

namespace cortado::framework {
namespace {

// A small residual net on put_toy_images(), with every source of randomness and state.
const std::string kToy = R"(
    lr_policy: 'multistep' stepvalue: [5, 15] gamma: 0.7 snapshot_prefix: 'toy'
    test_iter: 2 test_interval: 6
    net_param {
      layer { name: 'data' type: 'Data' top: 'x' top: 'label'
              transform_param { scale: 0.01 mirror: true crop_size: 7 }
              data_param { backend: IDX source: 'images' label_source: 'labels' batch_size: 12 shuffle: true } }
      layer { name: 'c1' type: 'Convolution' bottom: 'x' top: 'a'
              convolution_param { num_output: 8 kernel_size: 3 weight_filler { type: 'msra' } } }
      layer { name: 'c2' type: 'Convolution' bottom: 'a' top: 'b'
              convolution_param { num_output: 8 kernel_size: 3 pad: 1 bias_term: false weight_filler { type: 'msra' } } }
      layer { name: 'bn' type: 'BatchNorm' bottom: 'b' top: 'b' batch_norm_param { moving_average_fraction: 0.8 } }
      layer { name: 'scale' type: 'Scale' bottom: 'b' top: 'b' scale_param { bias_term: true } }
      layer { name: 'sum' type: 'Eltwise' bottom: 'a' bottom: 'b' top: 'c' }
      layer { name: 'relu' type: 'ReLU' bottom: 'c' top: 'c' }
      layer { name: 'drop' type: 'Dropout' bottom: 'c' top: 'c' dropout_param { dropout_ratio: 0.2 } }
      layer { name: 'fc' type: 'InnerProduct' bottom: 'c' top: 'y' inner_product_param { num_output: 3 } }
      layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: 'y' bottom: 'label' top: 'loss' }
      layer { name: 'acc' type: 'Accuracy' bottom: 'y' bottom: 'label' top: 'accuracy' include { phase: TEST } }
    } )";

// One weight, which starts at 2, with the loss `slope` * w.
std::string one_weight(double slope) {
  return fmt::format(R"(lr_policy: 'fixed' snapshot_prefix: 'w' net_param {{
      layer {{ type: 'DummyData' top: 'x' dummy_data_param {{ shape {{ dim: [1, 1] }} data_filler {{ value: 1 }} }} }}
      layer {{ name: 'w' type: 'InnerProduct' bottom: 'x' top: 'y' loss_weight: {}
              inner_product_param {{ num_output: 1 bias_term: false weight_filler {{ value: 2 }} }} }} }} )",
                     slope);
}

TEST(LearningRate, FollowsItsPolicy) {
  const std::pair<std::string, Values> cases[] = {
      {"'step' stepsize: 2 gamma: 0.5", {1, 1, 0.5, 0.5}},
      {"'multistep' stepvalue: [1, 1] gamma: 0.5", {1, 0.5, 0.25, 0.25}},
      {"'exp' gamma: 0.5", {1, 0.5, 0.25, 0.125}},
      {"'inv' gamma: 1 power: 2", {1, 0.25, 1 / 9.0, 1 / 16.0}},
      {"'poly' power: 2", {1, 9 / 16.0, 0.25, 1 / 16.0}},
      {"'sigmoid' gamma: 1 stepsize: 1", {0.268941, 0.5, 0.731059, 0.880797}},
      {"'cosine' min_lr: 0.5", {1, 0.926777, 0.75, 0.573223}},
      {"'fixed' warmup_iter: 3", {1 / 3.0, 2 / 3.0, 1, 1}},
      {"'fixed' rampup_interval: 2 rampup_lr: 0.2", {0.2, 0.4, 1, 1}}};
  for (const auto& [policy, wanted] : cases) {
    SCOPED_TRACE(policy);
    const SolverConfig config =
        parse_solver("net_param { layer { } } base_lr: 1 max_iter: 4 lr_policy: " + policy);
    int drops = 0;
    for (int t = 0; t < 4; ++t)
      EXPECT_NEAR(learning_rate(config.settings, t, drops), wanted[t], 1e-6);
  }
}

class Training : public test::OnEachDevice {
 protected:
  Training() { test::put_toy_images(50); }

  std::unique_ptr<Solver> solver(const std::string& text, Precision precision = Precision::fp32,
                                 uint64_t seed = 1) {
    return std::make_unique<Solver>(parse_solver(text),
                                    RunOptions{.device = device(),
                                               .precision = precision,
                                               .graph = {.plan = {.deterministic = true}},
                                               .seed = seed});
  }

 private:
  test::ScratchFolder folder_;
};
CORTADO_ON_EACH_DEVICE(Training);

TEST_P(Training, LearnsAtEveryPrecision) {
  for (const Precision precision :
       {Precision::fp32, Precision::tf32, Precision::bf16, Precision::fp16}) {
    SCOPED_TRACE(precision_name(precision));
    const auto run = solver(kToy + "base_lr: 0.02 momentum: 0.8", precision);
    run->step(60);
    const std::vector<double> outputs = run->test(0);
    EXPECT_GT(outputs.at(0), 0.95);
    EXPECT_LT(outputs.at(1), 0.1);
  }
}

TEST_P(Training, StepsAreThoseWorkedByHand) {
  const std::pair<std::string, float> cases[] = {
      {"weight_decay: 0.5", 2 - 0.1 * (3 + 1)},
      {"weight_decay: 0.5 regularization_type: 'L1'", 2 - 0.1 * (3 + 0.5)},
      {"iter_size: 4", 2 - 0.1 * 3},
      {"iter_size: 2 clip_gradients: 1", 2 - 0.1 * 0.5},
      {"type: 'AdamW' momentum: 0.9 weight_decay: 0.5", 2 - 0.1 * (1 + 1)},
      {"type: 'LARS' weight_decay: 0.5 lars_trust: 0.1", 2 - 0.1 * 0.1 * 2}};
  for (const auto& [settings, wanted] : cases) {
    for (const Precision precision : {Precision::fp32, Precision::fp16}) {
      const auto run = solver(one_weight(3) + "base_lr: 0.1 " + settings, precision);
      run->step(1);
      EXPECT_NEAR(all_parameters(run->net()).at(0), wanted, 1e-5) << settings;
    }
  }
}

TEST_P(Training, Fp16SkipsStepsUntilTheScaleFits) {
  // 16 * 2^14, 2^13 and 2^12 all overflow.
  const auto run = solver(one_weight(16) + "base_lr: 0.0625", Precision::fp16);
  run->step(3);
  EXPECT_EQ(all_parameters(run->net()), Values{2});
  run->step(1);
  EXPECT_EQ(all_parameters(run->net()), Values{1});
  // Unscaled, this gradient would round to 0.
  const auto tiny = solver(one_weight(0x1p-30) + "base_lr: 1073741824", Precision::fp16);
  tiny->step(1);
  EXPECT_EQ(all_parameters(tiny->net()), Values{1});
}

TEST_P(Training, ResumingChangesNoBit) {
  std::vector<std::pair<std::string, Precision>> variants = {
      {"momentum: 0.9", Precision::fp32},
      {"type: 'Adam' momentum: 0.9 iter_size: 2", Precision::bf16}};
#ifdef CORTADO_WITH_HDF5
  variants.emplace_back("momentum: 0.9 snapshot_format: HDF5", Precision::fp16);
#endif
  for (const auto& [settings, precision] : variants) {
    SCOPED_TRACE(settings);
    const std::string text = kToy + "base_lr: 0.01 " + settings;
    const auto whole = solver(text, precision), first = solver(text, precision);
    whole->step(20);
    first->step(7);
    const auto second = solver(text, precision, /*seed=*/99);
    second->restore(first->snapshot());
    second->step(13);
    EXPECT_EQ(all_parameters(second->net()), all_parameters(whole->net()));
    EXPECT_EQ(second->test(0), whole->test(0));
  }
}

TEST_P(Training, TheFinalLossLineMakesNoUpdate) {
  const auto run = solver(one_weight(1) + "base_lr: 0.25 max_iter: 2 display: 1");
  run->solve();
  EXPECT_EQ(all_parameters(run->net()), Values{1.5});
}

TEST_P(Training, BadLabelsAndLossesStopTheRunAndSaveNothing) {
  std::string labels(50, '\0');
  labels[17] = 3;
  put_file("labels", test::idx_bytes({50}, labels));
  expect_error([&] { solver(kToy + "max_iter: 5 test_initialization: false")->solve(); },
               "layer \"loss\": \"label\" is 3 for record 17 of images");
  expect_error([&] { solver(one_weight(1e20) + "base_lr: 1 max_iter: 9 snapshot: 5")->solve(); },
               "the loss is -inf at iteration 1");
  EXPECT_FALSE(data::path_exists("toy_iter_5.caffemodel"));
  EXPECT_FALSE(data::path_exists("w_iter_5.caffemodel"));
}

TEST_P(Training, WrongFilesAreRefusedByName) {
  const auto run = solver(kToy);
  const std::string state = run->snapshot();
  expect_error([&] { run->restore("toy_iter_0.caffemodel"); }, "-weights");
  expect_error([&] { run->load_weights({state}); }, "-snapshot");
  expect_error([&] { solver(kToy + "type: 'Adam'")->restore(state); }, "history blobs");
  expect_error([&] { solver("snapshot_prefix: 'absent/x' net_param {" + input("x", {1}) + "}"); },
               "solver:1: cannot write in the folder absent");
  expect_error(
      [&] {
        solver("net_param {" + input("x", {1, 24000}) + R"(
      layer { type: 'InnerProduct' bottom: 'x' top: 'y' inner_product_param { num_output: 24000 } } })");
      },
      "ends at 2 GiB");
}

}  // namespace
}  // namespace cortado::framework
