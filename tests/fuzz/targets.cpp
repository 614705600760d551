#include "tests/fuzz/targets.hpp"

#include <fstream>
#include <stdexcept>

#include "data/formats/databases/datum.hpp"
#include "data/formats/image_files.hpp"
#include "data/formats/safetensors.hpp"
#include "data/images/augment.hpp"
#include "data/images/images.hpp"
#include "framework/checkpoint/blobs.hpp"
#include "framework/checkpoint/solver_state.hpp"
#include "framework/infer/read_source.hpp"
#include "framework/log.hpp"
#include "framework/net/core.hpp"
#include "framework/solver.hpp"
#include "framework/study/curves.hpp"

namespace cortado::fuzz {
namespace {

using namespace framework;
using namespace std::string_literals;
using Seeds = std::vector<std::string>;

std::string as_file(const std::string& bytes, const std::string& name = "input") {
  std::ofstream(name, std::ios::binary) << bytes;
  return name;
}

// Configs: the text, its variables and blocks, old forms, and each layer's checks of its settings.

const std::string kSmallNet = R"(
  layer { name: "in" type: "Input" top: "x" top: "label"
          input_param { shape { dim: [2, 4, 6, 6] } shape { dim: 2 } } }
  layer { name: "c" type: "Convolution" bottom: "x" top: "h"
          convolution_param { num_output: 2 kernel_size: 1 stride: 1 pad: 0 dilation: 1 group: 2 } }
  layer { name: "n" type: "BatchNorm" bottom: "h" top: "h" }
  layer { name: "p" type: "Pooling" bottom: "h" top: "p" pooling_param { pool: AVE kernel_size: 5 stride: 2 } })";

void parse_config(const std::string& text) {
  // A config names files to open, which must not be outside the working directory.
  require(text.find_first_of("/\\") == std::string::npos, "it may hold a path");
  if (text.find("net_param") != std::string::npos) return static_cast<void>(parse_solver(text));
  Net net(select_layers(parse_net(text), proto::TRAIN), std::make_shared<Runtime>());
  net.core().record({.backward = true});
}

Seeds config_seeds() {
  return {
      kSmallNet,
      R"(variables { width: 3 sizes: [2, 6] stem: "fc" }
             input: "x" input_shape { dim: $sizes }
             block { name: "dense" defaults { n: $width }
               layer { name: $name type: "InnerProduct" bottom: $input top: "${name}"
                       inner_product_param < num_output: $n weight_filler { type: 'xavier' } > } }
             use { block: "dense" input: "x" name: "${stem}${index}" repeat: 2 first_index: 1 }  # end)",
      R"(input: "x" input_dim: [2, 4, 3, 3]
             layers { name: "s" type: SLICE bottom: "x" top: "a" top: "b" slice_param { slice_point: 1 } }
             layers { name: "c" type: CONCAT bottom: "b" bottom: "a" top: "c" concat_param { axis: -3 } }
             layers { name: "d" type: DECONVOLUTION bottom: "c" top: "d" blobs_lr: 2
                      convolution_param { num_output: 2 kernel_size: 2 stride: 2 } })",
      R"(layer { type: "DummyData" top: "x" top: "l" dummy_data_param { shape { dim: [2, 3, 4, 4] } shape { dim: 2 } } }
             layer { type: "LRN" bottom: "x" top: "n" lrn_param { local_size: 3 } }
             layer { type: "Tile" bottom: "n" top: "t" tile_param { axis: 1 tiles: 2 } }
             layer { type: "Reshape" bottom: "t" top: "r" reshape_param { shape { dim: [0, -1] } } }
             layer { type: "SoftmaxWithLoss" bottom: "r" bottom: "l" top: "loss" loss_weight: 2 })",
      R"(base_lr: 0.1 lr_policy: "multistep" gamma: 0.5 stepvalue: [2, 4] max_iter: 8 type: "Adam"
             test_iter: 1 test_interval: 2 snapshot_prefix: "a" net_param { input: "x" input_dim: [1, 1, 1, 1] })"};
}

// Images and databases' records. An input's length chooses how it is decoded.

data::Framing framing_for(const std::string& bytes) {
  if (bytes.size() % 2 == 0) return {};
  return [key = bytes.size()](int64_t height, int64_t width) {
    return data::random_region(key, height, width, 0.1, 5);
  };
}

data::Decoding decoding_for(const std::string& bytes) {
  const int side = bytes.size() % 5 == 0 ? 7 : 0;
  return {std::array{0, 1, 3}[bytes.size() % 3], side, side};
}

void require_whole(const data::Record& record) {
  if (record.pixels.size() == product(record.sizes) * size_of(record.type)) return;
  throw std::logic_error("the record's pixels do not fill its sizes");
}

void parse_image(const std::string& bytes) {
  require_whole(data::decode_image(bytes, decoding_for(bytes), framing_for(bytes)));
}

data::Record ramp(const Dims& sizes) {
  std::string pixels;
  for (int64_t i = 0; i < product(sizes); ++i) pixels += static_cast<char>(i / 3);
  data::Record record{.sizes = sizes};
  record.own(pixels);
  return record;
}

Seeds image_seeds() {
  const std::string exif =
      "\xff\xe1\0\x1e"
      "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0"s;
  return {data::encode_image(ramp({3, 24, 40}), "jpg"),
          data::encode_image(ramp({1, 9, 17}), "jpg").insert(2, exif),
          data::encode_image(ramp({3, 5, 6}), "png"),
          data::encode_image(ramp({3, 5, 6}), "bmp"),
          "P5 2 1 255\n\x10\x20",
          "GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"s};
}

void parse_datum(const std::string& bytes) {
  require_whole(data::parse_datum(bytes, decoding_for(bytes), framing_for(bytes)));
}

Seeds datum_seeds() {
  return {data::raw_datum(ramp({3, 4, 5})), data::encoded_datum("P5 2 1 255\n\x10\x20", 3),
          data::raw_datum({.sizes = {1, 1, 2}, .type = DataType::f32, .pixels = "abcdefgh"})};
}

// Data sets in plain files. Lists are read, but the images that they name are not.

void parse_data_file(const std::string& bytes) {
  const std::string path = as_file(bytes);
  const bool idx = bytes.starts_with('\0') || bytes.starts_with("\x1f\x8b");
  if (!idx && !bytes.starts_with('\1')) return static_cast<void>(data::read_image_list(path));
  const auto set = idx ? data::open_idx(path, "") : data::open_cifar10(path);
  require_whole(set->read(set->size() - 1));
}

Seeds data_file_seeds() {
  return {"\0\0\x08\x03\0\0\0\2\0\0\0\1\0\0\0\3uvwxyz"s, std::string(3073, 1),
          "\xef\xbb\xbfpath,label\r\n\"my cat.jpg\", 7\r\n\rb.png,-1\n"};
}

// Caffe's binary files, and safetensors, into a net.

Net& small_net() {
  static Net net(select_layers(parse_net(kSmallNet), proto::TRAIN), std::make_shared<Runtime>());
  return net;
}

void parse_snapshot(const std::string& bytes) {
  const std::string path = as_file(bytes);
  const std::function<void()> readers[] = {[&] { load_weights({&small_net()}, {path}); },
                                           [&] { read_solver_state(path); },
                                           [&] { read_blob_file(path); }};
  int refusals = 0;
  for (const auto& read : readers) {
    try {
      read();
    } catch (const Error&) {
      ++refusals;
    }
  }
  require(refusals < std::ssize(readers), "it is none of the three kinds");
}

Seeds snapshot_seeds() {
  save_weights(small_net(), "weights");
  write_solver_state({.iteration = 7, .weights_path = "weights", .history = {{{2}, {1, 2}}}},
                     "state", WeightFormat::binary);
  proto::BlobProto half;
  half.mutable_shape()->add_dim(2);
  half.set_raw_data_type(proto::FLOAT16);
  half.set_raw_data("abcd");
  return {data::read_file("weights"), data::read_file("state"), half.SerializeAsString()};
}

void parse_safetensors(const std::string& bytes) {
  load_weights({&small_net()}, {as_file(bytes, "input.safetensors")});
}

Seeds safetensors_seeds() {
  save_weights(small_net(), "seed.safetensors");
  return {data::read_file("seed.safetensors")};
}

// ONNX models, as far as a net of their layers.

void parse_onnx(const std::string& bytes) {
  const NetSource source{.prototxt = as_file(bytes, "input.onnx")};
  const ReadSource read(source);
  // Not loaded, since a few bytes can ask for any amount of memory.
  make_net(read.config, {.device = Device::cpu(), .precision = Precision::fp32, .seed = 0});
}

Seeds onnx_seeds() {
  const std::string sequence = R"(
    layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [1, 2, 3, 2] } } }
    layer { name: "d" type: "Deconvolution" bottom: "x" top: "d" convolution_param { num_output: 3 kernel_size: 2 } }
    layer { name: "r" type: "Resize" bottom: "d" top: "r" resize_param { height: 2 width: 4 } }
    layer { name: "p" type: "Pad" bottom: "r" top: "p" pad_param { before: [0, 0, 1, 0] after: [0, 0, 0, 0] } }
    layer { name: "f" type: "Flatten" bottom: "p" top: "f" flatten_param { axis: 2 } }
    layer { name: "n" type: "LayerNorm" bottom: "f" top: "f" }
    layer { name: "a" type: "Attention" bottom: "f" top: "a" attention_param { num_heads: 2 } }
    layer { name: "i" type: "InnerProduct" bottom: "a" top: "i" inner_product_param { num_output: 2 axis: 2 } }
    layer { name: "g" type: "GELU" bottom: "i" top: "i" })";
  Seeds seeds;
  for (const std::string& text : {kSmallNet, sequence}) {
    Net net(select_layers(parse_net(text), proto::TEST), std::make_shared<Runtime>());
    save_weights(net, "seed.onnx");
    seeds.push_back(data::read_file("seed.onnx"));
  }
  return seeds;
}

// A problem's line, with its tensors and formulas. One that is valid prints and parses back.

void parse_problem(const std::string& line) {
  const Problem problem = Problem::parse(line);
  problem.validate();
  const std::string printed = problem.to_string();
  if (Problem::parse(printed).to_string() != printed) throw std::logic_error("changed: " + printed);
}

Seeds problem_seeds() {
  const Tensor x = Tensor::channels_last(DataType::bf16, {2, 8, 4, 4});
  const Tensor bias = Tensor::packed(DataType::f32, {16}).slice(0, 8, 8).along(1, 4);
  const Expression sum = formula::select(x > 0.5, x * bias, formula::sqrt(x) / -2);
  return {"conv_fprop x=bf16[2x8x10x10]:nhwc w=bf16[4x8x3x3] y=bf16[2x4x5x5] stride=2,2 pad=1,1",
          "reduce in0=f32[4] y=f32[1] f=in0 alpha=2  # doubles",
          Problem(assign(Tensor::like(x), sum)).to_string()};
}

// Training logs, for reports.

void parse_log(const std::string& text) {
  require(!curves_of_log(data::read_lines(as_file(text))).empty(), "it has no curves");
}

Seeds log_seeds() {
  return {R"(I1225 11:00:00.000000 7 solver.cpp:1] Iteration 10, Testing net (#1)
I1225 11:00:00.000000 7 solver.cpp:1]     Test net output #0: accuracy = 0.5
I1225 11:00:00.000000 7 solver.cpp:1] Iteration 10 (5 iter/s, 2s/10 iters), loss = 1e-3
I1225 11:00:00.000000 7 solver.cpp:1]     Train net output #0: loss = nan (* 1 = nan loss)
I1225 11:00:00.000000 7 solver.cpp:1] Iteration 10, lr = 0.01)"};
}

}  // namespace

const std::map<std::string, Target>& targets() {
  set_log_level(Severity::error);
  static const std::map<std::string, Target> kTargets = {
      {"config", {parse_config, config_seeds}},
      {"image", {parse_image, image_seeds}},
      {"datum", {parse_datum, datum_seeds}},
      {"data_file", {parse_data_file, data_file_seeds}},
      {"snapshot", {parse_snapshot, snapshot_seeds}},
      {"safetensors", {parse_safetensors, safetensors_seeds}},
      {"onnx", {parse_onnx, onnx_seeds}},
      {"problem", {parse_problem, problem_seeds}},
      {"log", {parse_log, log_seeds}}};
  return kTargets;
}

}  // namespace cortado::fuzz
