#include "framework/spec.hpp"

#include "framework/nets.hpp"

namespace cortado::framework {
namespace {

TEST(NetSpec, KnowsSizesAtOnceAndTrains) {
  NetSpec n;
  const Top x =
      n.layer("DummyData", {}, "shape { dim: [16, 2, 3, 3] } data_filler { type: 'gaussian' }");
  proto::LayerParameter conv;
  conv.set_type("Convolution");
  conv.mutable_convolution_param()->set_num_output(2);
  conv.mutable_convolution_param()->add_kernel_size(1);
  const Top y = n.layer(conv, {x}) + x;
  EXPECT_EQ(y.sizes, (Dims{16, 2, 3, 3}));
  const std::string line = std::to_string(__LINE__ + 1);
  expect_error([&] { y - n.input("other", {5}); },
               "spec_test.cpp:" + line + ": layer \"formula_2\"");
  n.layer("Formula", {y, 3 * x - 1},
          "name: 'loss' formula: '(x0 - x1)^2' total: MEAN loss_weight: 1");

  Solver solver(n.solver("base_lr: 0.3 lr_policy: 'fixed' random_seed: 1"),
                {.precision = Precision::fp32});
  solver.step(100);
  expect_near(all_parameters(solver.net()), {2, 0, 0, 2, -1, -1}, 1e-4);
}

TEST(NetSpec, ALayerFollowsThePhaseOfItsBottoms) {
  NetSpec n;
  n.layer("ReLU", {n.layer("Input", {}, "phase: TEST shape { dim: 1 }")});
  n.layer("ReLU", {n.input("x", {2})});
  EXPECT_EQ(select_layers(parse_net(n.prototxt()), proto::TRAIN).layer_size(), 2);
  EXPECT_EQ(select_layers(n.config(), proto::TEST).layer(3).name(), "relu_2");
}

}  // namespace
}  // namespace cortado::framework
