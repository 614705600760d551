// Wiring, fillers, inputs and weight files.
#include "data/files.hpp"
#include "framework/fillers.hpp"
#include "framework/nets.hpp"
#include "framework/study/timed_step.hpp"

namespace cortado::framework {
namespace {

const std::string kLinear = input("x", {1, 2}) + R"(
    layer { name: 'a/fc' type: 'InnerProduct' bottom: 'x' top: 'y'
            inner_product_param { num_output: 2 weight_filler { type: 'gaussian' } } })";

const RunOptions kOnCpu = {.device = Device::cpu(), .precision = Precision::fp32};

std::pair<double, double> mean_and_deviation(const Values& values) {
  double sum = 0, squares = 0;
  for (const double value : values) {
    sum += value / values.size();
    squares += value * value / values.size();
  }
  return {sum, std::sqrt(std::max(0.0, squares - sum * sum))};
}

TEST(Fillers, HaveTheirMeansAndDeviations) {
  const std::tuple<std::string, double, double> cases[] = {
      {"type: 'uniform' min: 1 max: 3", 2, 0.57735},
      {"type: 'gaussian' mean: -1 std: 2", -1, 2},
      {"type: 'gaussian' sparse: 100", 0, 0.5},
      {"type: 'xavier'", 0, 0.1},
      {"type: 'xavier' variance_norm: FAN_OUT", 0, 0.025},
      {"type: 'msra' variance_norm: AVERAGE", 0, std::sqrt(2 / 850.0)},
      {"type: 'positive_unitball'", 0.01, 0.00577}};
  for (const auto& [filler, mean, deviation] : cases) {
    // Through DummyData the device draws them; through fill() the host does.
    const auto net = make_net(
        "layer { type: 'DummyData' top: 'x' dummy_data_param { shape { dim: [400, 25, 2, 2] } "
        "data_filler { " +
        filler + " } } }");
    net->forward();
    const proto::FillerParameter& parsed = net->config().layer(0).dummy_data_param().data_filler(0);
    for (const Values& values : {net->blob("x").values, fill(parsed, {400, 25, 2, 2}, 1)}) {
      EXPECT_NEAR(mean_and_deviation(values).first, mean, 0.02 * deviation) << filler;
      EXPECT_NEAR(mean_and_deviation(values).second, deviation, 0.03 * deviation) << filler;
    }
  }
  proto::FillerParameter bilinear;
  bilinear.set_type("bilinear");
  expect_near(fill(bilinear, {1, 1, 3, 3}, 0), {0.25, 0.5, 0.25, 0.5, 1, 0.5, 0.25, 0.5, 0.25},
              1e-6);
}

TEST(Net, WrongNetsNameTheLayerAndARemedy) {
  const std::pair<std::string, std::string> cases[] = {
      {"type: 'Relu'",
       "<text>:2: layer \"it\": there is no layer type \"Relu\". Did you mean \"ReLU\"?"},
      {"type: 'Python'", "Python layer is not supported"},
      {"type: 'Eltwise' bottom: 'date'", "Did you mean \"data\"?"},
      {"type: 'Eltwise'", "it has 1 bottoms, but Eltwise takes 2 or more"},
      {"type: 'Split' top: 'data'", "already a top of layer \"data\""},
      {"type: 'ReLU' param { }", "only 0 parameters"},
      {"type: 'ReLU' loss_weight: [1, 1]", "2 loss_weight for 1 tops"},
      {"type: 'Convolution' convolution_param { num_output: 4 kernel_size: 1 group: 4 }",
       "do not both divide"},
      {"type: 'Convolution' convolution_param { num_output: 4 }", "kernel_size is 0x0"},
      {"type: 'Convolution' convolution_param { num_output: 1 kernel_size: 3 dilation: 2 stride: 2 "
       "}",
       "layer \"it\": "},
      {"type: 'InnerProduct' inner_product_param { num_output: 1 weight_filler { type: 'xaver' } }",
       "\"xavier\"?"},
      {"type: 'Pooling' pooling_param { pool: STOCHASTIC kernel_size: 2 }",
       "STOCHASTIC pooling is not supported"},
      {"type: 'Reshape' reshape_param { shape { dim: [5, -1] } }", "do not fill"},
      {"type: 'Softmax' softmax_param { axis: 4 }", "axis 4 is out of range"},
      {"type: 'BatchNorm' param { lr_mult: 1 }", "cannot learn"},
      {"type: 'SoftmaxWithLoss' bottom: 'data'", "32 values (2x1x4x4) are needed"}};
  for (const auto& wrong : cases) {
    expect_error(
        [&] {
          make_net(input("data", {2, 3, 4, 4}) + "layer { name: 'it' bottom: 'data' top: 'y' " +
                   wrong.first + " }");
        },
        wrong.second);
  }
}

using Nets = test::OnEachDevice;
CORTADO_ON_EACH_DEVICE(Nets);

TEST_P(Nets, GradientsOfSharedBlobsAndParametersAdd) {
  // loss = 2 w x + 3 w (w x), and the same again but cut off from x.
  const auto net = make_net("force_backward: true " + input("x", {1, 1}) + R"(
      layer { name: 'a' type: 'Scale' bottom: 'x' top: 'a' param { name: 'w' } loss_weight: 2
              scale_param { filler { value: 5 } } }
      layer { name: 'b' type: 'Scale' bottom: 'a' top: 'b' param { name: 'w' } loss_weight: 3 }
      layer { name: 'c' type: 'Power' bottom: 'x' top: 'c' propagate_down: false loss_weight: 1 })",
                            {.device = device()});
  net->set_input("x", {{1, 1}, {7}});
  net->keep("x");
  EXPECT_EQ(net->forward_backward(), 70 + 525 + 7);
  EXPECT_EQ(net->blob_gradient("x").values, Values{10 + 75});
  ASSERT_EQ(net->distinct_parameters().size(), 1);
  EXPECT_EQ(net->gradient(net->distinct_parameters()[0]).values, Values{14 + 210});
  ASSERT_EQ(net->outputs().size(), 3);
  EXPECT_EQ(net->outputs()[0].name, "a_a_0_split_0");
}

TEST_P(Nets, SharedStatisticsAreUpdatedInTurn) {
  const std::string shared = R"(param { name: 'm' } param { name: 'v' } param { name: 's' }
                                batch_norm_param { moving_average_fraction: 0.5 } })";
  const auto net = make_net(input("x", {2, 1}) + "layer { type: 'BatchNorm' bottom: 'x' top: 'a' " +
                                shared + "layer { type: 'BatchNorm' bottom: 'x' top: 'b' " + shared,
                            {.device = device()});
  net->set_input("x", {{2, 1}, {1, 3}});
  net->forward();
  expect_near(all_parameters(*net), {3, 3, 1.5}, 1e-6);
}

TEST_P(Nets, InferenceSeesEveryChangeOfAParameter) {
  const auto net = make_net(input("x", {1, 1, 1, 1}) + R"(
      layer { name: 'c' type: 'Convolution' bottom: 'x' top: 'c'
              convolution_param { num_output: 1 kernel_size: 1 bias_term: false } }
      layer { name: 'n' type: 'BatchNorm' bottom: 'c' top: 'y' batch_norm_param { eps: 0 } })",
                            {.device = device()}, proto::TEST);
  const std::vector<Parameter> parameters = net->distinct_parameters();
  const auto y_of = [&](const Values& x) {
    net->set_input("x", {{std::ssize(x), 1, 1, 1}, x});
    net->forward();
    return net->blob("y").values;
  };
  const Values first = {6, 2, 4, 1};  // the filter, the mean, the variance and their weight
  for (size_t i = 0; i < first.size(); ++i) net->write(parameters[i], {first[i]});
  expect_near(y_of({1}), {2}, 1e-5);
  expect_near(y_of({2}), {5}, 1e-5);
  net->write(parameters[0], {10});
  expect_near(y_of({2}), {9}, 1e-5);
  net->write(parameters[1], {4});
  expect_near(y_of({2}), {8}, 1e-5);
  // Another size is another graph, in the same arena.
  expect_near(y_of(Values(1000, 1)), Values(1000, 3), 1e-5);
  expect_near(y_of({2}), {8}, 1e-5);
}

TEST_P(Nets, InputsMayChangeSize) {
  const auto net = make_net(input("x", {1, 1, 2, 2}) + R"(
      layer { name: 'c' type: 'Convolution' bottom: 'x' top: 'y'
              convolution_param { num_output: 1 kernel_size: 2 weight_filler { value: 1 } } })",
                            {.device = device()});
  for (const int64_t side : {2, 40, 3, 40}) {
    net->set_input("x", {{1, 1, side, side}, Values(side * side, side)});
    net->forward();
    EXPECT_EQ(net->blob("y").values, Values((side - 1) * (side - 1), 4 * side));
  }
  net->set_input("x", {{1, 2, 2, 2}, Values(8)});
  expect_error([&] { net->forward(); }, "this input needs 1x2x2x2");
}

TEST_P(Nets, MemoryDataCyclesAndBadLabelsNameTheirRow) {
  const auto net = make_net(R"(
      layer { name: 'm' type: 'MemoryData' top: 'x' top: 'label'
              memory_data_param { batch_size: 2 channels: 2 height: 1 width: 1 } }
      layer { name: 'score' type: 'Accuracy' bottom: 'x' bottom: 'label' top: 'y' })",
                            {.device = device()});
  expect_error([&] { net->forward(); }, "set_memory_data");
  net->set_memory_data("m", {{4, 2, 1, 1}, {1, 0, 1, 0, 1, 0, 1, 0}}, {{4}, {0, 1, 0, 1456}});
  net->forward();
  EXPECT_EQ(net->blob("y").values, Values{0.5});
  expect_error([&] { net->forward(); },
               "layer \"score\": \"label\" is 1456 for row 3, but must be from 0 to 1");
}

TEST_P(Nets, LabelsStayExactIn16Bits) {
  const auto net = make_net(input("label", {1, 2}) + R"(
      layer { type: 'Slice' bottom: 'label' top: 'a' top: 'b' }
      layer { type: 'Concat' bottom: 'b' bottom: 'a' top: 'y' })",
                            {.device = device(), .precision = Precision::bf16});
  net->set_input("label", {{1, 2}, {999, 21841}});
  net->forward();
  EXPECT_EQ(net->blob("y").values, (Values{21841, 999}));
}

// With every kind of state: running statistics, dropout's masks, and what an LSTM carries.
TEST_P(Nets, TheTwoHalvesGiveWhatAWholePassDoes) {
  const std::string text =
      "force_backward: true " + input("x", {3, 4, 2}) + input("cont", {3, 4}) + R"(
      layer { name: 'norm' type: 'BatchNorm' bottom: 'x' top: 'n' }
      layer { name: 'drop' type: 'Dropout' bottom: 'n' top: 'd' }
      layer { name: 'lstm' type: 'LSTM' bottom: 'd' bottom: 'cont' top: 'h'
              recurrent_param { num_output: 2 weight_filler { type: 'gaussian' } } })";
  proto::FillerParameter noise;
  noise.set_type("gaussian");
  const RunOptions options = {.device = device(), .seed = 3};
  const auto whole =
      make_net(text + "layer { type: 'Power' bottom: 'h' top: 'y' loss_weight: 2 }", options);
  const auto halves = make_net(text, options), late = make_net(text, options);
  for (int pass = 0; pass < 3; ++pass) {
    for (Net* net : {whole.get(), halves.get(), late.get()}) {
      net->set_input("x", {{3, 4, 2}, fill(noise, {24}, pass)});
      net->set_input("cont", {{3, 4}, Values(12, 1)});
    }
    whole->forward_backward();
    for (Net* net : {halves.get(), late.get()}) {
      net->forward();
      if (net == late.get() && pass == 1) net->keep("d");  // so this pass must be repeated
      net->backward({{"h", {{3, 4, 2}, Values(24, 2)}}});
      expect_near(net->blob("h").values, whole->blob("y").values, 1e-5);
      expect_near(all_parameters(*net), all_parameters(*whole), 1e-5);
      for (size_t i = 0; i < net->distinct_parameters().size(); ++i) {
        expect_near(net->gradient(net->distinct_parameters()[i]).values,
                    whole->gradient(whole->distinct_parameters()[i]).values, 1e-4);
      }
    }
  }
}

TEST(Weights, LoadByNameAndReportTheRest) {
  const test::ScratchFolder folder;
  const auto source =
      make_net(kLinear + "layer { name: 'old' type: 'PReLU' bottom: 'y' top: 'y' }", {.seed = 1});
  std::vector<WeightFormat> formats = {WeightFormat::binary};
#ifdef CORTADO_WITH_HDF5
  formats.push_back(WeightFormat::hdf5);
#endif
  for (const WeightFormat format : formats) {
    save_weights(*source, "file", format);
    const auto net =
        make_net(kLinear + "layer { name: 'new' type: 'PReLU' bottom: 'y' top: 'y' }", {.seed = 2});
    EXPECT_NE(all_parameters(*net), all_parameters(*source));
    const LoadReport report = load_weights({net.get()}, {"file"});
    EXPECT_EQ(all_parameters(*net), all_parameters(*source));
    EXPECT_EQ(report.loaded, std::vector<std::string>{"a/fc"});
    EXPECT_EQ(report.skipped, std::vector<std::string>{"old"});
    EXPECT_EQ(report.fresh, std::vector<std::string>{"new"});

    const auto load_into = [](const std::string& name, const std::string& path) {
      const auto other = make_net(input("x", {1, 3}) + "layer { name: '" + name +
                                  "' type: 'PReLU' bottom: 'x' top: 'y' }");
      load_weights({other.get()}, {path});
    };
    expect_error([&] { load_into("old", "file"); }, "the stored shape is 2, but 3 is needed");
    expect_error([&] { load_into("other", "file"); }, "none of this net's layers");
    expect_error([&] { load_into("old", put_file("cut", data::read_file("file").substr(0, 90))); },
                 "cut");
  }
}

TEST(Weights, OldAndForeignBlobsLoad) {
  const test::ScratchFolder folder;
  proto::NetParameter file;
  proto::V1LayerParameter& layer = *file.add_layers();
  layer.set_name("a/fc");
  for (const int rows : {2, 1}) {
    proto::BlobProto& blob = *layer.add_blobs();
    blob.set_num(1);
    blob.set_channels(1);
    blob.set_height(rows);
    blob.set_width(2);
  }
  for (const double value : {1, 2, 3, 4}) layer.mutable_blobs(0)->add_double_data(value);
  const auto net = make_net(kLinear);
  const auto load = [&] { load_weights({net.get()}, {put_file("old", file.SerializeAsString())}); };
  expect_error(load, "holds 0 values");
  layer.mutable_blobs(1)->set_raw_data_type(proto::FLOAT16);
  layer.mutable_blobs(1)->set_raw_data(std::string("\0\x3c\0\xc0", 4));
  load();
  EXPECT_EQ(all_parameters(*net), (Values{1, 2, 3, 4, 1, -2}));
}

TEST(StandIns, AreNamedWhenTheirGuessedSizeDoesNotSuitTheNet) {
  const std::string data = R"(
    layer { name: "data" type: "Data" top: "x" data_param { source: "absent_lmdb" batch_size: 2 } }
    layer { name: "flat" type: "Flatten" bottom: "x" top: "flat" })";
  const std::string loss = R"(
    layer { name: "loss" type: "EuclideanLoss" bottom: "flat" bottom: "y" top: "loss" })";
  const auto make = [&](int64_t size) {
    stand_in_net(parse_net(data + input("y", {2, size}) + loss), kOnCpu);
  };
  make(3072);
  expect_error([&] { make(784); },
               "The data is missing: there is no absent_lmdb, and 3x32x32 is only a guess");
}

// The counts are those that torchvision's documentation gives.
TEST(Models, HaveThePublishedNumberOfParameters) {
  const std::pair<const char*, int64_t> models[] = {
      {"resnet18/", 11689512},          {"resnet50/", 25557032},
      {"alexnet/", 61100840},           {"vgg16/", 138357544},
      {"mobilenet_v2/", 3504872},       {"resnet20/cifar10_", 272474},
      {"mobilenet_v3_large/", 5483032}, {"efficientnet_b0/", 5288548},
      {"densenet121/", 7978856},        {"convnext_tiny/", 28589128}};
  for (const auto& [model, count] : models) {
    Overrides none;
    const SolverConfig config =
        read_solver(fmt::format("{}/models/{}solver.prototxt", CORTADO_ROOT, model), none);
    const auto train = stand_in_net(config.train_net, kOnCpu);
    const NetCore test(config.test_nets.at(0), train->context, {MissingData::stand_in});
    int64_t found = 0;
    for (const Parameter& parameter : test.distinct_parameters()) {
      if (parameter.record->learns()) found += parameter.value.count();
    }
    EXPECT_EQ(found, count) << model;
  }
}

}  // namespace
}  // namespace cortado::framework
