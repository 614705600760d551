// The sets of attention, recurrent layers and the other operations that sequence models need.
#include <fmt/format.h>

#include "cortado/attention.hpp"
#include "cortado/group_norm.hpp"
#include "cortado/matmul.hpp"
#include "cortado/pointwise.hpp"
#include "cortado/rnn.hpp"
#include "cortado/softmax.hpp"
#include "opbench/sets.hpp"

namespace cortado::opbench {
namespace {

// The sizes with the batch of the options, if they give one, at `axis`.
Dims batched(Dims sizes, const SetOptions& options, int axis = 0) {
  if (options.batch > 0) sizes[axis] = options.batch;
  return sizes;
}

}  // namespace

// A vision transformer's, a small language model's, and long sequences. Each comes plain, with
// dropout, and with an additive mask that a sample's heads share.
std::vector<Entry> attention_set(const SetOptions& options) {
  const std::pair<Dims, Causal> shapes[] = {{{256, 12, 197, 64}, Causal::none},
                                            {{16, 16, 1024, 64}, Causal::top_left},
                                            {{4, 16, 4096, 128}, Causal::none},
                                            {{4, 16, 4096, 128}, Causal::top_left}};
  std::vector<Entry> entries;
  for (const auto& shape : shapes) {
    const auto& [sizes, causal] = shape;
    const int64_t batch = options.batch > 0 ? options.batch : sizes[0];
    const Tensor log_sums = Tensor::packed(DataType::f32, {batch, sizes[1], sizes[2]});
    const Tensor x = Tensor::packed(options.type, {batch, sizes[1], sizes[2], sizes[3]});
    const std::string name =
        fmt::format("{}x{}{}", sizes[2], sizes[3], causal == Causal::none ? "" : "_causal");
    const auto add = [&](const char* suffix, AttentionSettings settings) {
      settings.causal = shape.second;
      settings.math = options.math;
      const Problem forward = AttentionForward{x, x, x, x, log_sums, settings};
      const Problem backward = AttentionBackward{x, x, x, x, log_sums, x, x, x, x, settings};
      entries.push_back({"attention", name + suffix, forward.to_string()});
      entries.push_back({"attention", name + suffix, backward.to_string()});
    };
    add("", {});
    add("_dropout", {.dropout = 0.1F, .random_key = Tensor::packed(DataType::i32, {4})});
    add("_mask", {.mask = Tensor::packed(options.type, {batch, 1, sizes[2], sizes[2]})});
  }
  return entries;
}

std::vector<Entry> rnn_set(const SetOptions& options) {
  struct Stack {
    const char* name;
    Cell cell;
    int64_t units, layers, directions;
  };
  std::vector<Entry> entries;
  for (const Stack& s : {Stack{"lstm_512", Cell::lstm, 512, 1, 1},
                         {"lstm_1024", Cell::lstm, 1024, 1, 1},
                         {"bilstm_256x2", Cell::lstm, 256, 2, 2},
                         {"gru_1024", Cell::gru, 1024, 1, 1},
                         {"tanh_1024", Cell::tanh, 1024, 1, 1}}) {
    const Tensor x = Tensor::packed(options.type, batched({100, 64, s.units}, options, 1));
    RnnForward forward = make_rnn_forward(s.cell, x, s.units, s.layers, s.directions);
    forward.rnn.math = options.math;
    entries.push_back({"rnn", s.name, Problem(forward).to_string()});
    entries.push_back({"rnn", s.name, Problem(make_rnn_backward(forward)).to_string()});
  }
  return entries;
}

// The first entry is a copy, whose speed the others can at best reach.
std::vector<Entry> norm_set(const SetOptions& options) {
  std::vector<Entry> entries;
  const auto add = [&](const std::string& name, const Tensor& x, int64_t groups, bool centred) {
    const Tensor channels = Tensor::packed(DataType::f32, {x.sizes[1]});
    const Tensor inverse = Tensor::packed(DataType::f32, {x.sizes[0], groups});
    const Tensor mean = centred ? inverse : Tensor{}, shift = centred ? channels : Tensor{};
    for (const Problem& problem : std::initializer_list<Problem>{
             GroupNormForward{x, x, groups, centred, 1e-5F, channels, shift, mean, inverse},
             GroupNormBackward{x, x, x, mean, inverse, channels, channels, shift}}) {
      entries.push_back({"norm", name, problem.to_string()});
    }
  };
  const auto packed = [&](const Dims& sizes) {
    return Tensor::packed(options.type, batched(sizes, options));
  };
  const Dims copied = {16384, 4096};
  entries.push_back({"norm", "copy", Problem(assign(packed(copied), packed(copied))).to_string()});
  add("layer_768", packed({65536, 768}), 1, true);
  add("layer_4096", packed({16384, 4096}), 1, true);
  add("rms_8192", packed({8192, 8192}), 1, false);
  for (const auto& [name, sizes, groups] : {std::tuple{"group_256@56", Dims{64, 256, 56, 56}, 32},
                                            {"group_320@64", Dims{32, 320, 64, 64}, 32},
                                            {"instance_128@128", Dims{32, 128, 128, 128}, 128}}) {
    const Tensor x = packed(sizes);
    add(fmt::format("{}_nchw", name), x, groups, true);
    add(fmt::format("{}_nhwc", name), Tensor::channels_last(x.type, x.sizes), groups, true);
  }
  return entries;
}

// Log-softmax over vocabularies.
std::vector<Entry> softmax_set(const SetOptions& options) {
  std::vector<Entry> entries;
  for (const Dims& sizes : {Dims{65536, 1000}, {8192, 8801}, {2048, 32000}, {2048, 50257}}) {
    const Tensor x = Tensor::packed(options.type, batched(sizes, options));
    const std::string name = fmt::format("log_{}", sizes[1]);
    entries.push_back({"softmax", name, Problem(SoftmaxForward{x, x, 1, true}).to_string()});
    entries.push_back({"softmax", name, Problem(SoftmaxBackward{x, x, x, 1, true}).to_string()});
  }
  return entries;
}

// A transformer's: the heads' scores, eight experts, and a wide layer with and without its bias and
// activation.
std::vector<Entry> matmul_set(const SetOptions& options) {
  std::vector<Entry> entries;
  const auto add = [&](const char* name, const Dims& sizes, int64_t columns, bool finished) {
    const Tensor a = Tensor::packed(options.type, batched(sizes, options));
    const int64_t batch = a.sizes[0];
    const Matmul p{.a = a,
                   .b = Tensor::packed(a.type, {batch, columns, sizes[2]}).transpose(1, 2),
                   .c = Tensor::packed(a.type, {batch, sizes[1], columns}),
                   .math = options.math,
                   .bias = finished ? Tensor::packed(DataType::f32, {columns}) : Tensor{},
                   .activation = finished ? Activation::relu : Activation::none};
    entries.push_back({"matmul", name, Problem(p).to_string()});
  };
  add("scores", {192, 512, 64}, 512, false);
  add("experts_bias_relu", {8, 2048, 768}, 3072, true);
  add("wide", {1, 16384, 768}, 3072, false);
  add("wide_bias_relu", {1, 16384, 768}, 3072, true);
  return entries;
}

}  // namespace cortado::opbench
