// Each layer's gradients against differences of its own outputs, and its other precisions and
// devices against fp32 on the CPU. tests/parity holds the outputs to real Caffe's; the layers that
// Caffe 1.0 lacks have worked values here.
#include "data/random.hpp"
#include "framework/net/parameter_store.hpp"
#include "framework/nets.hpp"

namespace cortado::framework {
namespace {

struct LayerCase {
  std::string type;
  std::string settings;
  std::vector<Dims> bottoms = {{2, 4, 3, 3}};
  // Bottoms from this one on are labels: 0, 1, 2, 0, ...
  size_t first_label = SIZE_MAX;
};

const std::string kFillers = " weight_filler { type: 'xavier' } bias_filler { type: 'gaussian' } }";
const std::string kFiller = " filler { type: 'gaussian' } }";
const Dims kImage = {2, 4, 3, 3};

const LayerCase kCases[] = {
    {"ReLU"},
    {"ReLU", "relu_param { negative_slope: 0.2 }"},
    {"ReLU", "relu_param { negative_slope: -0.5 }"},
    {"Clip", "clip_param { min: 0 max: 6 }"},
    {"Clip", "clip_param { min: -0.5 max: 1 }"},
    {"Sigmoid"},
    {"TanH"},
    {"ELU", "elu_param { alpha: 0.5 }"},
    {"Swish", "swish_param { beta: 1.5 }"},
    {"SiLU"},
    {"GELU"},
    {"GELU", "gelu_param { approximate: true }"},
    {"HardSwish", "", {{2, 110}}},
    {"BNLL"},
    {"AbsVal"},
    {"Power", "power_param { power: 3 scale: 0.5 shift: 0.2 }"},
    {"Power", "power_param { power: 0.5 shift: 9 }"},
    {"Exp", "exp_param { base: 2 scale: 0.3 shift: 1 }"},
    {"Log", "log_param { base: 10 scale: 2 shift: 15 }"},
    {"PReLU", "prelu_param {" + kFiller},
    {"PReLU", "prelu_param { channel_shared: true }"},
    {"Convolution",
     "convolution_param { num_output: 4 group: 2 kernel_size: [3, 2] pad: 1 stride: 2" + kFillers},
    {"Convolution",
     "convolution_param { num_output: 2 kernel_size: 2 dilation: 2" + kFillers,
     {{2, 3, 5}}},
    {"Convolution",
     "convolution_param { num_output: 2 kernel_size: 2" + kFillers,
     {{1, 2, 3, 2, 3}}},
    {"Convolution",
     "convolution_param { num_output: 2 kernel_size: 2 axis: 2" + kFillers,
     {{2, 2, 2, 3, 2}}},
    {"Deconvolution",
     "convolution_param { num_output: 6 group: 2 kernel_size: 3 pad: 1 stride: 2" + kFillers},
    {"ConvolutionDepthwise", "convolution_param { num_output: 4 kernel_size: 2" + kFillers},
    {"Im2col", "convolution_param { kernel_size: 2 pad: 1 stride: 2 }"},
    {"InnerProduct", "inner_product_param { num_output: 3" + kFillers},
    {"InnerProduct", "inner_product_param { num_output: 2 axis: 2 transpose: true" + kFillers},
    {"Embed", "embed_param { num_output: 4 input_dim: 3" + kFillers, {{2, 3}}, 0},
    {"Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"},
    {"Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"},
    {"Pooling", "pooling_param { pool: AVE global_pooling: true }"},
    {"Resize", "resize_param { scale: 2.5 }"},
    {"Resize", "resize_param { height: 2 width: 7 align_corners: true }"},
    {"Resize", "resize_param { mode: NEAREST }", {kImage, {1, 1, 5, 2}}},
    {"SPP", "spp_param { pyramid_height: 2 }", {{2, 2, 4, 5}}},
    {"BatchNorm"},
    {"BatchNorm", "", {{6}}},
    {"BatchNorm", "batch_norm_param { use_global_stats: true eps: 4 }"},
    {"BatchNorm", "batch_norm_param { scale_filler { type: 'gaussian' } }"},
    {"LRN", "lrn_param { local_size: 3 k: 2 }"},
    {"LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"},
    {"MVN"},
    {"MVN", "mvn_param { across_channels: true normalize_variance: false }"},
    {"LayerNorm", "norm_param { axis: 1 num_axes: 1 }"},
    {"LayerNorm", "norm_param { axis: 2 }"},
    {"RMSNorm", "", {{2, 3, 8}}},
    {"GroupNorm", "norm_param { group: 2 }"},
    {"InstanceNorm", "norm_param { scale_term: false }"},
    {"MatMul", "matmul_param { transpose_a: true scale: 0.5 }", {{2, 3, 4}, {2, 3, 2}}},
    {"MatMul", "matmul_param { transpose_b: true bias_term: true }", {{2, 1, 2, 3}, {2, 4, 3}}},
    {"LSTM",
     "recurrent_param { num_output: 3 num_layers: 2 bidirectional: true" + kFillers,
     {{3, 3, 2}, {3}},
     1},
    {"LSTM",
     "top: 'h' top: 'c' recurrent_param { num_output: 2 expose_hidden: true" + kFillers,
     {{3, 2, 2, 2}, {1, 2, 2}, {1, 2, 2}}},
    {"GRU", "recurrent_param { num_output: 3 num_layers: 2" + kFillers, {{3, 2, 4}}},
    {"RNN", "recurrent_param { num_output: 3 bidirectional: true" + kFillers, {{3, 2, 4}}},
    {"Scale", "scale_param { bias_term: true" + kFiller},
    {"Scale", "scale_param { num_axes: 0" + kFiller},
    {"Scale", "scale_param { axis: 0 bias_term: true }", {kImage, {2, 4}}},
    {"Bias", "bias_param { axis: -2 num_axes: -1" + kFiller},
    {"Bias", "", {kImage, {}}},
    {"Axpy", "", {{2, 4, 1, 1}, kImage, kImage}},
    {"Eltwise", "eltwise_param { coeff: [1, -0.5, 2] }", {kImage, kImage, kImage}},
    {"Eltwise", "", std::vector<Dims>(20, {3})},
    {"Eltwise", "eltwise_param { operation: PROD }", {{2, 3}, {2, 3}, {2, 3}}},
    {"Eltwise", "eltwise_param { operation: MAX }", {{2, 3}, {2, 3}, {2, 3}}},
    {"Reduction", "reduction_param { operation: MEAN coeff: 2 }"},
    {"Reduction", "reduction_param { operation: ASUM axis: 2 }"},
    {"Reduction", "reduction_param { operation: SUMSQ axis: 3 }"},
    {"Reshape", "reshape_param { shape { dim: [0, -1, 6] } }"},
    {"Flatten", "flatten_param { end_axis: 2 }"},
    {"Permute", "permute_param { order: [2, 0] }"},
    {"Concat", "", {kImage, {2, 1, 3, 3}}},
    {"Concat", "concat_param { axis: -1 }", {kImage, kImage}},
    {"Slice", "top: 'rest' slice_param { slice_point: 1 }"},
    {"Split", "top: 'rest'"},
    {"Crop", "crop_param { offset: [1, 0] }", {kImage, {1, 1, 2, 2}}},
    {"Tile", "tile_param { axis: 2 tiles: 3 }"},
    {"Pad", "pad_param { before: [0, 1, 0, 2] after: [0, 0, 1, 1] value: 3 }"},
    {"Take", "take_param { axis: 2 first: 1 count: 2 step: 2 }", {{2, 3, 5}}},
    {"Take", "take_param { axis: 1 index: [2, 0, 2, 1] }", {{2, 3, 2, 2}}},
    {"Reduce", "reduce_param { operation: MEAN axis: [0, 2] }"},
    {"Reduce", "reduce_param { operation: MAX axis: [1, -1] }"},
    {"Pooling",
     "pooling_param { pool: AVE window: [2, 3] step: [1, 2] pad_after: [1, 1] count_padding: false "
     "}"},
    {"Convolution",
     "convolution_param { num_output: 2 kernel_size: 2 pad_after: 1 weight_filler { type: 'xavier' "
     "} }"},
    {"Deconvolution",
     "convolution_param { num_output: 2 kernel_size: 2 stride: 2 output_padding: 1 weight_filler { "
     "type: 'xavier' } }"},
    {"ShuffleChannel", "shuffle_channel_param { group: 2 }", {{2, 6, 2, 2}}},
    {"BatchReindex", "", {{4, 2, 3}, {5}}, 1},
    {"Parameter", "parameter_param { shape { dim: [2, 3] } }", {}},
    {"Attention", "attention_param { num_heads: 2 }", {{2, 3, 12}}},
    {"Attention", "attention_param { num_heads: 2 num_key_heads: 1 causal: true }", {{1, 3, 32}}},
    {"Attention",
     "attention_param { num_heads: 2 scale: 0.5 lengths: true }",
     {{3, 2, 4}, {3, 3, 4}, {3, 3, 2}, {3}},
     3},
    {"Attention",
     "attention_param { mask: true } propagate_down: [true, false]",
     {{2, 4, 6}, {4, 4}},
     1},
    {"Softmax"},
    {"Softmax", "softmax_param { log: true }"},
    {"SoftmaxWithLoss", "loss_param { label_smoothing: 0.1 }", {{4, 3}, {4}}, 1},
    {"SoftmaxWithLoss", "", {{4, 3}, {4}, {4, 2}}, 1},
    {"SoftmaxWithLoss", "loss_param { ignore_label: 1 }", {kImage, {2, 3, 3}}, 1},
    {"SigmoidCrossEntropyLoss",
     "loss_param { ignore_label: 2 normalization: VALID }",
     {{2, 5}, {2, 5}},
     1},
    {"SoftmaxWithLoss",
     "loss_param { class_weight: [2, 0.5, 1] label_smoothing: 0.1 }",
     {{4, 3}, {4}, {4, 2}},
     1},
    {"SoftmaxWithLoss",
     "loss_param { class_weight: [2, 1, 3, 0] ignore_label: 1 }",
     {kImage, {2, 3, 3}},
     1},
    {"SigmoidCrossEntropyLoss",
     "loss_param { class_weight: [2, 0.5] ignore_label: 2 }",
     {{5, 2}, {5, 2}},
     1},
    {"DiceLoss", "", {kImage, {2, 3, 3}}, 1},
    {"DiceLoss",
     "loss_param { class_weight: [2, 1, 3, 0] ignore_label: 1 }",
     {kImage, {2, 3, 3}},
     1},
    {"InfogainLoss", "loss_param { ignore_label: 0 }", {{2, 3, 2}, {2, 2}, {3, 3}}, 1},
    {"HingeLoss", "", {{4, 3}, {4}}, 1},
    {"HingeLoss", "hinge_loss_param { norm: L2 }", {{4, 3}, {4}}, 1},
    {"EuclideanLoss", "", {kImage, {2, 36}}},
    {"ContrastiveLoss", "contrastive_loss_param { margin: 5 }", {{4, 2}, {4, 2}, {4}}, 2},
    {"ContrastiveLoss",
     "contrastive_loss_param { margin: 20 legacy_version: true }",
     {{4, 2}, {4, 2}, {4}},
     2},
};

// The layer under test, followed by a loss that weighs each value of its top differently.
class Bench {
 public:
  static constexpr float kStep = 1.0F / 256;

  Bench(const LayerCase& layer, const RunOptions& options) {
    std::string text = "force_backward: true\n", wiring;
    int64_t total = 0, taken = 0;
    for (const Dims& sizes : layer.bottoms) total += product(sizes);
    for (size_t i = 0; i < layer.bottoms.size(); ++i) {
      const std::string name = "x" + std::to_string(i);
      // Distinct odd multiples of 1/64: exact in 16 bits, and further than a step from any kink.
      Array& array = inputs[name] = {layer.bottoms[i]};
      for (int64_t j = 0; j < product(array.sizes); ++j) {
        const int64_t place = data::permuted(7, taken++, total) - total / 2;
        array.values.push_back(i >= layer.first_label ? j % 3 : (2 * place + 1) / 64.0F);
      }
      if (i < layer.first_label) differentiable.push_back(name);
      // An activation in the net's own type and layout, as a convolution would have left it.
      const bool converts = i < layer.first_label && array.sizes.size() == 4;
      text += input(name, array.sizes);
      if (converts) text += identity(name, array.sizes[1]);
      wiring += fmt::format("bottom: '{}{}' ", name, converts ? "c" : "");
    }
    text += fmt::format("layer {{ name: 'it' type: '{}' {} top: 'y' {} }}\n", layer.type, wiring,
                        layer.settings);
    Array weights{make_net(text)->blob_sizes().at("y")};
    for (int64_t j = 0; j < product(weights.sizes); ++j)
      weights.values.push_back((j * 5 % 7 - 2.5F) / 4);
    net = make_net(text + input("w", weights.sizes) + R"(
        layer { name: 'loss' type: 'Eltwise' bottom: 'w' bottom: 'y' top: 'loss' loss_weight: 1
                eltwise_param { operation: PROD } })",
                   options);
    net->set_input("w", weights);
    net->keep("y");
    for (const auto& [name, array] : inputs) net->set_input(name, array);
    for (const std::string& name : differentiable) net->keep(name);
  }

  // The top, and then every gradient.
  std::vector<Values> results() {
    net->forward_backward();
    std::vector<Values> all = {net->blob("y").values};
    for (const std::string& name : differentiable) all.push_back(net->blob_gradient(name).values);
    for (const Parameter& parameter : learnt()) all.push_back(net->gradient(parameter).values);
    return all;
  }

  std::vector<Parameter> learnt() const {
    std::vector<Parameter> parameters = net->distinct_parameters();
    std::erase_if(parameters,
                  [](const Parameter& parameter) { return !parameter.record->learns(); });
    return parameters;
  }

  Values differences(const Values& values, const std::function<void(const Values&)>& set) {
    const auto loss_at = [&](size_t i, float step) {
      Values moved = values;
      moved[i] += step;
      set(moved);
      return net->forward();
    };
    Values slopes(values.size());
    for (size_t i = 0; i < values.size(); ++i)
      slopes[i] = (loss_at(i, kStep) - loss_at(i, -kStep)) / (2 * kStep);
    set(values);
    return slopes;
  }

  std::unique_ptr<Net> net;
  std::map<std::string, Array> inputs;
  std::vector<std::string> differentiable;

 private:
  static std::string identity(const std::string& name, int64_t channels) {
    return fmt::format(
        R"(layer {{ name: '{0}c' type: 'Convolution' bottom: '{0}' top: '{0}c' param {{ lr_mult: 0 }}
        convolution_param {{ num_output: {1} group: {1} kernel_size: 1 bias_term: false weight_filler {{ value: 1 }} }} }})",
        name, channels);
  }
};

double largest(const Values& values) {
  double most = 0.01;
  for (const float value : values) most = std::max<double>(most, std::abs(value));
  return most;
}

TEST(LayerGradients, MatchDifferences) {
  for (const LayerCase& layer : kCases) {
    SCOPED_TRACE(layer.type + " " + layer.settings);
    Bench bench(layer, {});
    const std::vector<Values> results = bench.results();
    auto gradient = results.begin() + 1;
    const auto check = [&](const Values& slopes) {
      expect_near(*gradient++, slopes, 0.01 * largest(slopes));
    };
    for (const std::string& name : bench.differentiable) {
      const Array& array = bench.inputs[name];
      check(bench.differences(
          array.values, [&](const Values& v) { bench.net->set_input(name, {array.sizes, v}); }));
    }
    for (const Parameter& parameter : bench.learnt()) {
      check(bench.differences(bench.net->read(parameter).values,
                              [&](const Values& v) { bench.net->write(parameter, v); }));
    }
  }
}

class Layers : public test::OnEachDevice {
 protected:
  void expect_like_fp32_on_the_cpu(Precision precision, double tolerance) {
    for (const LayerCase& layer : kCases) {
      SCOPED_TRACE(layer.type + " " + layer.settings);
      const std::vector<Values> wanted =
          Bench(layer, {.graph = {.fuse = false, .reuse_memory = false}}).results();
      const std::vector<Values> got =
          Bench(layer, {.device = device(), .precision = precision}).results();
      for (size_t i = 0; i < got.size(); ++i)
        expect_near(got[i], wanted[i], tolerance * largest(wanted[i]));
    }
  }

  Array run(const std::string& layer, const std::vector<Array>& bottoms,
            const std::string& top = "y") {
    std::string text, wiring;
    for (size_t i = 0; i < bottoms.size(); ++i) {
      text += input(std::to_string(i), bottoms[i].sizes);
      wiring += fmt::format("bottom: '{}' ", i);
    }
    const auto net =
        make_net(text + "layer { top: 'y' " + wiring + layer + " }", {.device = device()});
    for (size_t i = 0; i < bottoms.size(); ++i) net->set_input(std::to_string(i), bottoms[i]);
    net->forward();
    return net->blob(top);
  }
  void expect_top(const std::string& layer, const std::vector<Array>& bottoms, const Values& values,
                  const std::string& top = "y") {
    SCOPED_TRACE(layer);
    expect_near(run(layer, bottoms, top).values, values, 1e-5);
  }
};
CORTADO_ON_EACH_DEVICE(Layers);

TEST_P(Layers, FusedFp32AgreesWithUnfused) { expect_like_fp32_on_the_cpu(Precision::fp32, 1e-4); }
TEST_P(Layers, Bf16AgreesWithFp32) { expect_like_fp32_on_the_cpu(Precision::bf16, 0.03); }

TEST_P(Layers, GiveWorkedValues) {
  const Array row = {{1, 1, 1, 5}, {1, 2, 3, 4, 5}}, pair = {{1, 2, 1, 1}, {2, -3}};
  expect_top("type: 'Swish' swish_param { beta: 0.5 }", {pair}, {1.462117, -0.547277});
  expect_top("type: 'Clip' clip_param { min: 2 max: 4 }", {row}, {2, 2, 3, 4, 4});
  expect_top("type: 'Threshold' threshold_param { threshold: 3 }", {row}, {0, 0, 0, 1, 1});
  expect_top("type: 'Axpy'", {pair, {{1, 2, 1, 2}, {1, 2, 3, 4}}, {{1, 2, 1, 2}, {1, 1, 1, 0}}},
             {3, 5, -8, -12});
  expect_top("type: 'ShuffleChannel' shuffle_channel_param { group: 2 }",
             {{{1, 6, 1, 1}, {0, 1, 2, 3, 4, 5}}}, {0, 3, 1, 4, 2, 5});
  expect_top(
      "type: 'ConvolutionDepthwise' convolution_param { kernel_size: 1 weight_filler { value: 2 } "
      "}",
      {pair}, {4, -6});
  expect_top(
      "type: 'BatchNorm' batch_norm_param { eps: 0 scale_filler { value: 3 } bias_filler { value: "
      "1 } }",
      {{{2, 1}, {1, 5}}}, {-2, 4});
  const std::string pool = "type: 'Pooling' pooling_param { kernel_h: 1 kernel_w: 2 stride: 2 ";
  expect_top(pool + "pool: AVE }", {row}, {1.5, 3.5, 5});
  expect_top(pool + "pool: AVE ceil_mode: false }", {row}, {1.5, 3.5});
  expect_top(pool + "round_mode: FLOOR }", {row}, {2, 4});
  expect_top(pool + "} top: 'where'", {row}, {1, 3, 4}, "where");
  expect_top("type: 'ArgMax' argmax_param { top_k: 2 out_max_val: true }", {row}, {4, 3, 5, 4});
  expect_top("type: 'ArgMax' argmax_param { axis: 1 }", {pair}, {0});
  // As torch.nn.functional.cross_entropy defines it: 0.9 * -log p0 + 0.1 * -log p1.
  expect_top("type: 'SoftmaxWithLoss' loss_param { label_smoothing: 0.2 }", {pair, {{1}, {0}}},
             {0.506715});
  // Mixup with a tenth of the other label has the same target.
  expect_top("type: 'SoftmaxWithLoss'", {pair, {{1}, {0}}, {{1, 2}, {1, 0.1}}}, {0.506715});
  expect_top("type: 'MultinomialLogisticLoss'", {{{2, 2}, {0.5, 0.5, 0.75, 0.25}}, {{2}, {0, 1}}},
             {1.039721});
}

// The values are PyTorch's.
TEST_P(Layers, GiveWorkedValuesOfTransformerLayers) {
  const Array row = {{1, 4}, {-4, -1, 0.5, 2}}, square = {{2, 2}, {1, 2, 3, 5}};
  expect_top("type: 'GELU'", {row}, {-0.000127, -0.158655, 0.345731, 1.954500});
  expect_top("type: 'GELU' gelu_param { approximate: true }", {row},
             {-0.000070, -0.158808, 0.345714, 1.954598});
  expect_top("type: 'SiLU'", {row}, {-0.071945, -0.268941, 0.311230, 1.761594});
  expect_top("type: 'HardSwish'", {row}, {0, -0.333333, 0.291667, 1.666667});
  expect_top("type: 'Softmax' softmax_param { log: true }", {row},
             {-6.243257, -3.243257, -1.743257, -0.243257});
  expect_top("type: 'LayerNorm'", {row}, {-1.521276, -0.169031, 0.507092, 1.183215});
  expect_top("type: 'RMSNorm'", {row}, {-1.735442, -0.433861, 0.216930, 0.867721});
  expect_top("type: 'GroupNorm' norm_param { group: 2 }", {row},
             {-0.999998, 0.999998, -0.999991, 0.999991});
  expect_top("type: 'Permute' permute_param { order: 1 }", {square}, {1, 3, 2, 5});
  expect_top("type: 'MatMul' matmul_param { transpose_b: true }", {square, square},
             {5, 13, 13, 34});
}

TEST_P(Layers, RecurrentStateCarriesIntoTheNextBatchUntilContIs0) {
  const auto net = make_net(input("x", {2, 1, 1}) + input("cont", {2, 1}) + R"(
      layer { type: 'RNN' bottom: 'x' bottom: 'cont' top: 'y' recurrent_param {
        num_output: 1 nonlinearity: RELU project_output: false weight_filler { value: 1 } } })",
                            {.device = device()});
  net->set_input("x", {{2, 1, 1}, {1, 2}});
  for (const auto& [cont, sums] :
       {std::pair<Values, Values>{{1, 1}, {1, 3}}, {{1, 1}, {4, 6}}, {{1, 0}, {7, 2}}}) {
    net->set_input("cont", {{2, 1}, cont});
    net->forward();
    EXPECT_EQ(net->blob("y").values, sums);
  }
}

// Each LayerNorm has a shift of its own, so the two gradients of the second are blended unalike.
TEST_P(Layers, AddGradientsOfAParameterThatAloneIsShared) {
  const std::string norm =
      "layer { type: 'LayerNorm' bottom: 'x' loss_weight: 1 param { name: 'scale' } ";
  const auto net =
      make_net(input("x", {1, 2}) + norm + "name: 'a' top: 'a' }" + norm + "name: 'b' top: 'b' }",
               {.device = device()});
  net->set_input("x", {{1, 2}, {-9, 9}});
  for (int pass = 0; pass < 2; ++pass) net->forward_backward();
  const std::vector<Parameter> parameters = net->distinct_parameters();
  expect_near(net->gradient(parameters[0]).values, {-2, 2}, 1e-5);
  for (const int i : {1, 2}) EXPECT_EQ(net->gradient(parameters[i]).values, (Values{1, 1}));
}

TEST_P(Layers, TiesNanAndIgnoredLabelsScoreNothing) {
  const Array scores = {{4, 3}, {1, 3, 2, 5, 5, 5, NAN, 0, 0, 3, 2, 1}},
              labels = {{4}, {1, 0, 0, 1}};
  expect_top("type: 'Accuracy'", {scores, labels}, {0.25});
  expect_top("type: 'Accuracy' accuracy_param { top_k: 2 }", {scores, labels}, {0.5});
  expect_top("type: 'Accuracy' accuracy_param { ignore_label: 0 }", {scores, labels}, {0.5});
  expect_top("type: 'Accuracy' top: 'each'", {scores, labels}, {0, 0.5, 0}, "each");
  const std::vector<Array> nothing = {{{1, 2}, {1, 2}}, {{1}, {-1}}};
  expect_top("type: 'Accuracy' accuracy_param { ignore_label: -1 }", nothing, {0});
  expect_top("type: 'SoftmaxWithLoss' loss_param { ignore_label: -1 }", nothing, {0});
}

TEST_P(Layers, AttentionWeighsTheValuesOfEachHead) {
  // Two positions of q, k and v with two heads of size 1. Scores 1 apart weigh 0.731 and 0.269.
  const Array x = {{1, 2, 6}, {0, 1, 5, 0, 10, 0, 0, -1, 7, 1, 20, 1}};
  const std::string layer = "type: 'Attention' attention_param { num_heads: 2 ";
  expect_top(layer + "}", {x}, {15, 0.731059, 15, 0.268941});
  expect_top(layer + "causal: true }", {x}, {10, 0, 15, 0.268941});
  expect_top(layer + "lengths: true }", {x, {{1}, {1}}}, {10, 0, 0, 0});
  expect_top(layer + "mask: true }", {x, {{2}, {-INFINITY, 0}}}, {20, 1, 20, 1});
}

TEST_P(Layers, WeightedLossesAndDiceGiveWorkedValues) {
  // The probabilities are 1/4 and 3/4 for the first sample, and 1/2 each for the second.
  const Array scores = {{2, 2}, {0, std::log(3.0F), 0, 0}}, labels = {{2}, {1, 0}};
  const float first = -std::log(0.75F), half = std::log(2.0F);
  expect_top("type: 'SoftmaxWithLoss' loss_param { class_weight: [1, 3] }", {scores, labels},
             {(3 * first + half) / 4});
  expect_top("type: 'SigmoidCrossEntropyLoss' loss_param { class_weight: [5, 3] }",
             {scores, {{2, 2}, {0, 1, 1, 0}}}, {(3 * first + 7 * half) / 2});
  expect_top("type: 'DiceLoss'", {scores, labels}, {1 - (2 / 2.75F + 2.5F / 3.25F) / 2});
}

TEST_P(Layers, DropPathDropsWholeSamplesByItsPlace) {
  const std::string text = "force_backward: true " + input("x", {1000, 2, 2, 2}) + R"(
      layer { type: 'DropPath' bottom: 'x' top: 'y' loss_weight: 1 drop_path_param { ratio: 0.75 blocks: 4 place: [1, 1] } })";
  const auto net = make_net(text, {.device = device()}), tested = make_net(text, {}, proto::TEST);
  for (Net* each : {net.get(), tested.get()})
    each->set_input("x", {{1000, 2, 2, 2}, Values(8000, 1)});
  net->keep("x");
  EXPECT_NEAR(net->forward_backward(), 8000, 800);
  const Values y = net->blob("y").values;
  EXPECT_EQ(std::set(y.begin(), y.end()), (std::set<float>{0, 2}));
  for (size_t i = 0; i < y.size(); ++i) ASSERT_EQ(y[i], y[i / 8 * 8]) << i;
  EXPECT_EQ(net->blob_gradient("x").values, y);
  EXPECT_EQ(tested->forward(), 8000);
}

TEST_P(Layers, ViewsMirrorAndShiftAndTheirScoresAreAveraged) {
  const auto top_of = [&](const std::string& layers) {
    const auto net = make_net(input("x", {1, 1, 2, 3}) + layers, {.device = device()}, proto::TEST);
    net->set_input("x", {{1, 1, 2, 3}, {1, 2, 4, 8, 16, 32}});
    net->forward();
    return net->blob("y").values;
  };
  const std::string shifted =
      "layer { type: 'Views' bottom: 'x' top: 'y' views_param { shift: 1 } }";
  EXPECT_EQ(top_of(shifted),
            (Values{1, 2, 4, 8,  16, 32, 16, 8, 16, 2, 1, 2, 16, 32, 16, 2, 4, 2,
                    4, 2, 1, 32, 16, 8,  16, 8, 16, 2, 1, 2, 16, 32, 16, 2, 4, 2}));
  EXPECT_EQ(top_of(shifted + R"(layer { type: 'Flatten' bottom: 'y' top: 'y' }
      layer { type: 'MergeViews' bottom: 'y' top: 'y' views_param { shift: 1 } })"),
            (Values{9.25, 11, 9.25, 11, 9.25, 11}));
  // Scores for each pixel are mirrored back.
  EXPECT_EQ(top_of("layer { type: 'Views' bottom: 'x' top: 'y' } layer { type: 'MergeViews' "
                   "bottom: 'y' top: 'y' }"),
            (Values{1, 2, 4, 8, 16, 32}));
}

TEST_P(Layers, DropoutMasksTheGradientAlikeAndAnewAtEachPass) {
  const std::string text = "force_backward: true " + input("x", {10, 4, 10, 10}) + R"(
      layer { type: 'Dropout' bottom: 'x' top: 'y' loss_weight: 1 dropout_param { dropout_ratio: 0.75 } })";
  const Array ones = {{10, 4, 10, 10}, Values(4000, 1)};
  const auto net = make_net(text, {.device = device()}), tested = make_net(text, {}, proto::TEST);
  net->set_input("x", ones);
  net->keep("x");
  EXPECT_NEAR(net->forward_backward(), 4000, 400);
  const Values first = net->blob("y").values;
  EXPECT_EQ(std::set(first.begin(), first.end()), (std::set<float>{0, 4}));
  EXPECT_EQ(net->blob_gradient("x").values, first);
  net->forward();
  EXPECT_NE(net->blob("y").values, first);
  tested->set_input("x", ones);
  tested->forward();
  EXPECT_EQ(tested->blob("y").values, ones.values);
}

}  // namespace
}  // namespace cortado::framework
