// State dicts as PyTorch's users really save them.
#include "data/formats/safetensors.hpp"
#include "framework/nets.hpp"

namespace cortado::framework {
namespace {

using Tensors = std::map<std::string, Array>;

// The top "y" of these layers, for an "x" of these sizes that holds 1 and 2.
Values output(const std::string& layers, const Dims& sizes, const Tensors& tensors) {
  const test::ScratchFolder folder;
  const auto net = make_net(input("x", sizes) + layers, {}, proto::TEST);
  data::write_safetensors({tensors}, "in.safetensors");
  load_weights({net.get()}, {"in.safetensors"});
  net->set_input("x", {sizes, {1, 2}});
  net->forward();
  return net->blob("y").values;
}

std::string layer(const std::string& name, const std::string& type,
                  const std::string& settings = "") {
  return "layer { name: '" + name + "' type: '" + type + "' bottom: 'x' top: 'y' " + settings +
         " }";
}

const std::string kLinear = "inner_product_param { num_output: 2 bias_term: false ";
const Array kWeights = {{2, 2}, {1, 2, 3, 4}};
const Values kProduct = {5, 11};

TEST(StateDict, WrappersPrefixesArePassedOver) {
  const std::string fc = layer("head.fc", "InnerProduct", kLinear + "}");
  const Array other = {{2, 2}, {0, 0, 0, 0}};
  for (const std::string name : {"module.head.fc", "_orig_mod.module.head.fc", "model.head.fc",
                                 "head._orig_mod.fc", "base_model.model.head.fc"}) {
    EXPECT_EQ(output(fc, {1, 2}, {{name + ".weight", kWeights}, {"ema.head.fc.weight", other}}),
              kProduct)
        << name;
  }
  EXPECT_EQ(
      output(fc, {1, 2}, {{"student.head.fc.weight", kWeights}, {"student.aux.weight", other}}),
      kProduct);
  EXPECT_EQ(output(layer("model.fc", "InnerProduct", kLinear + "}"), {1, 2},
                   {{"module.model.fc.weight", kWeights}}),
            kProduct);
  expect_error(
      [&] { output(fc, {1, 2}, {{"a.head.fc.weight", kWeights}, {"b.head.fc.weight", other}}); },
      "none of this net's layers");
  expect_error(
      [&] { output(fc, {1, 2}, {{"module.head.fc.weight", kWeights}, {"head.fc.weight", other}}); },
      "both stand for");
}

TEST(StateDict, BareParametersLoad) {
  const Array factors = {{2}, {3, 5}};
  const Values scaled = {3, 10};
  EXPECT_EQ(output(layer("block.gamma", "Scale"), {1, 2}, {{"block.gamma", factors}}), scaled);
  EXPECT_EQ(output(layer("gamma", "Scale"), {1, 2}, {{"module.gamma", factors}}), scaled);
  EXPECT_EQ(output(layer("gamma", "Scale"), {1, 2}, {{"gamma.weight", factors}}), scaled);
  EXPECT_EQ(output(layer("ls1", "Scale"), {1, 2}, {{"ls1.gamma", {{2, 1, 1}, {3, 5}}}}), scaled);
  EXPECT_EQ(output(layer("pos_embed", "Bias"), {1, 2}, {{"pos_embed", {{1, 2}, {3, 5}}}}),
            (Values{4, 7}));
  const std::string both = layer("norm", "Scale", "scale_param { bias_term: true }");
  EXPECT_EQ(output(both, {1, 2}, {{"norm.gamma", factors}, {"norm.beta", factors}}),
            (Values{6, 15}));
  expect_error([&] { output(both, {1, 2}, {{"norm", factors}}); }, "no parameter for \"norm\"");

  const test::ScratchFolder folder;
  save_weights(*make_net(input("x", {1, 2}) + layer("block.gamma", "Scale")), "out.safetensors");
  EXPECT_TRUE(data::read_safetensors("out.safetensors").tensors.contains("block.gamma"));
}

TEST(StateDict, LinearWeightsFitAPointwiseLayerAndBack) {
  const std::string pointwise =
      "convolution_param { num_output: 2 kernel_size: 1 bias_term: false }";
  for (const char* type : {"Convolution", "Deconvolution"}) {
    EXPECT_EQ(output(layer("fc", type, pointwise), {1, 2, 1, 1}, {{"fc.weight", kWeights}}),
              kProduct);
  }
  for (const char* end : {"}", "transpose: true }"}) {
    EXPECT_EQ(output(layer("fc", "InnerProduct", kLinear + end), {1, 2},
                     {{"fc.weight", {{2, 2, 1, 1}, kWeights.values}}}),
              kProduct);
  }
  expect_error(
      [&] {
        output(layer("fc", "Convolution", pointwise), {1, 2, 1, 1},
               {{"fc.weight", {{4, 1}, kWeights.values}}});
      },
      "stored shape is 4x1");
}

}  // namespace
}  // namespace cortado::framework
