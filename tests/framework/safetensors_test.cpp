#include "data/formats/safetensors.hpp"

#include "data/files.hpp"
#include "framework/nets.hpp"

namespace cortado::framework {
namespace {

using Tensors = std::map<std::string, Array>;

std::string put_tensors(const Tensors& tensors) {
  data::write_safetensors({tensors}, "in.safetensors");
  return "in.safetensors";
}

std::string put_raw(const std::string& header, const std::string& bytes) {
  const uint64_t length = header.size();
  return put_file("raw.safetensors",
                  std::string(reinterpret_cast<const char*>(&length), 8) + header + bytes);
}

TEST(Safetensors, ReadsEachFloatingType) {
  using namespace std::string_literals;
  const test::ScratchFolder folder;
  const data::Safetensors file = data::read_safetensors(put_raw(
      R"({"flag": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
          "h": {"dtype": "F16", "shape": [1, 2], "data_offsets": [1, 5]},
          "b": {"dtype": "BF16", "shape": [], "data_offsets": [5, 7]},
          "f": {"dtype": "F32", "shape": [1], "data_offsets": [7, 11]},
          "d": {"dtype": "F64", "shape": [1], "data_offsets": [11, 19]}})",
      "\x01\x00\x3c\x00\xc0\x40\x40\x00\x00\x80\x40\x00\x00\x00\x00\x00\x00\x14\x40"s));
  EXPECT_EQ(file.tensors.size(), 4);
  EXPECT_EQ(file.tensors.at("h").sizes, (Dims{1, 2}));
  EXPECT_EQ(file.tensors.at("h").values, (Values{1, -2}));
  EXPECT_EQ(file.tensors.at("b").values, Values{3});
  EXPECT_EQ(file.tensors.at("f").values, Values{4});
  EXPECT_EQ(file.tensors.at("d").values, Values{5});
}

TEST(Safetensors, RefusesDamagedFiles) {
  const test::ScratchFolder folder;
  const std::pair<const char*, const char*> kCases[] = {
      {"[1]", "damaged header"},
      {R"({"w": {"dtype": "F32"}})", "damaged header"},
      {R"({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", "4 bytes for 2 values"},
      {R"({"w": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}})", "tensor \"w\""},
      {R"({"w": {"dtype": "F8_E4M3", "shape": [4], "data_offsets": [0, 4]}})", "save it as F32"},
  };
  for (const auto& bad : kCases) {
    expect_error([&] { data::read_safetensors(put_raw(bad.first, "1234")); }, bad.second);
  }
  const std::string whole = data::read_file(put_tensors({{"w", {{2}, {1, 2}}}}));
  for (size_t size = 0; size < whole.size(); ++size) {
    expect_error(
        [&] { data::read_safetensors(put_file("cut.safetensors", whole.substr(0, size))); },
        "cut short");
  }
}

TEST(Safetensors, LoadsAndSavesPyTorchsModules) {
  const test::ScratchFolder folder;
  const auto net = make_net("class_name: 'cat' class_name: 'dog'" + input("x", {1, 2}) + R"(
    layer { name: "bn" type: "BatchNorm" bottom: "x" top: "y"
            batch_norm_param { eps: 0 moving_average_fraction: 0.75 } }
    layer { name: "bn.scale" type: "Scale" bottom: "y" top: "y" scale_param { bias_term: true } }
    layer { name: "fc" type: "InnerProduct" bottom: "y" top: "z"
            inner_product_param { num_output: 3 transpose: true bias_term: false } })",
                            {}, proto::TEST);
  const Tensors tensors = {{"bn.running_mean", {{2}, {1, 2}}},
                           {"bn.running_var", {{2}, {4, 16}}},
                           {"bn.weight", {{2}, {3, 5}}},
                           {"bn.bias", {{2}, {1, -1}}},
                           {"fc.weight", {{3, 2}, {1, 0, 0, 1, 2, -1}}}};
  Tensors changed = tensors;
  changed["aux.weight"] = {{1}, {1}};
  EXPECT_EQ(load_weights({net.get()}, {put_tensors(changed)}).skipped,
            std::vector<std::string>{"aux"});
  net->set_input("x", {{1, 2}, {5, 6}});
  net->forward();
  expect_near(net->blob("z").values, {7, 4, 10}, 1e-5);

  save_weights(*net, "out.safetensors");
  const Tensors saved = data::read_safetensors("out.safetensors").tensors;
  EXPECT_EQ(saved.size(), tensors.size());
  for (const auto& [name, array] : tensors) {
    EXPECT_EQ(saved.at(name).sizes, array.sizes) << name;
    EXPECT_EQ(saved.at(name).values, array.values) << name;
  }
  EXPECT_EQ(read_class_names("out.safetensors"), (std::vector<std::string>{"cat", "dog"}));

  const auto load = [&] { load_weights({net.get()}, {put_tensors(changed)}); };
  changed["fc.bias"] = {{3}, {0, 0, 0}};
  expect_error(load, "no parameter for \"fc.bias\"");
  changed.erase("fc.bias");
  changed["fc.weight"] = {{2, 2}, {1, 2, 3, 4}};
  expect_error(load, "rename it");
  changed.erase("bn.running_var");
  expect_error(load, "lacks \"bn.running_var\"");
}

TEST(Safetensors, HoldsFiltersForRgb) {
  const test::ScratchFolder folder;
  put_file("pixel.ppm", "P6 1 1 255 \x01\x02\x03");
  for (const std::string rgb : {"false", "true"}) {
    const auto net = make_net(R"(
      layer { name: "data" type: "ImageData" top: "x" top: "label"
              image_data_param { file: "pixel.ppm" batch_size: 1 } transform_param { rgb: )" +
                              rgb + R"( } }
      layer { name: "conv" type: "Convolution" bottom: "x" top: "y"
              convolution_param { num_output: 1 kernel_size: 1 bias_term: false } })");
    load_weights({net.get()}, {put_tensors({{"conv.weight", {{1, 3, 1, 1}, {100, 10, 1}}}})});
    net->forward();
    EXPECT_EQ(net->blob("y").values, Values{123}) << rgb;
    save_weights(*net, "out.safetensors");
    EXPECT_EQ(data::read_safetensors("out.safetensors").tensors.at("conv.weight").values,
              (Values{100, 10, 1}));
  }
}

}  // namespace
}  // namespace cortado::framework
