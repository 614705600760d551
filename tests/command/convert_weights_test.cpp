#include "command/command.hpp"
#include "data/formats/safetensors.hpp"

namespace cortado::test {
namespace {

using ConvertWeights = CommandTest;

TEST_F(ConvertWeights, GoesToPyTorchsNamesAndBackWithNoData) {
  put_file("net.prototxt", R"(
    layer { name: "data" type: "Data" top: "x" top: "label" transform_param { crop_size: 4 }
            data_param { source: "missing" backend: LMDB batch_size: 1 } }
    layer { name: "conv" type: "Convolution" bottom: "x" top: "y"
            convolution_param { num_output: 1 kernel_size: 1 bias_term: false } })");
  data::write_safetensors(
      {{{"conv.weight", {{1, 3, 1, 1}, {1, 2, 3}}}}, {{"cortado_class_names", R"(["cat"])"}}},
      "a.safetensors");
  succeed("convert_weights net.prototxt a.safetensors b.caffemodel");
  succeed("convert_weights net.prototxt b.caffemodel c.safetensors");
  EXPECT_EQ(data::read_file("c.safetensors"), data::read_file("a.safetensors"));

  EXPECT_NE(run("convert_weights net.prototxt a.safetensors d.pt"), 0);
  expect_holds(log, "should end in .safetensors");
}

}  // namespace
}  // namespace cortado::test
