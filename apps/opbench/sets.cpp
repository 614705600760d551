#include "opbench/sets.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <random>
#include <set>

#include "cortado/conv.hpp"
#include "cortado/require.hpp"

namespace cortado::opbench {
namespace {

struct Layer {
  std::string name;
  int64_t c;
  Dims input;
  int64_t k;
  Dims filter;
  ConvGeometry geometry;
  int count = 1;
};

using Layers = std::vector<Layer>;

Layer square(const std::string& name, int64_t c, int64_t size, int64_t k, int64_t filter,
             int64_t stride = 1, int64_t groups = 1) {
  const int64_t pad = filter / 2;
  return {name,
          c,
          {size, size},
          k,
          {filter, filter},
          {.stride = {stride, stride}, .pad = {pad, pad}, .groups = groups}};
}

Layer padded_by(Dims pad, Layer layer) {
  layer.geometry.pad = std::move(pad);
  return layer;
}

// A layer that is named after its shape.
Layer shaped(int64_t c, int64_t size, int64_t k, int64_t filter, int64_t stride = 1,
             int64_t groups = 1) {
  return square(fmt::format("{0}x{0}{1}{2}_{3}_{4}@{5}", filter, groups > 1 ? "g" : "",
                            stride > 1 ? fmt::format("s{}", stride) : "", c, k, size),
                c, size, k, filter, stride, groups);
}

// ResNet-50 v1.5, or ResNeXt-50 with 32 groups and twice the width.
Layers bottleneck_net(int64_t first_width, int64_t groups) {
  Layers layers = {square("stem", 3, 224, 64, 7, 2)};
  const int blocks[] = {3, 4, 6, 3};
  int64_t c = 64;
  int64_t size = 56;
  for (int stage = 0; stage < 4; ++stage) {
    const int64_t width = first_width << stage;
    const int64_t k = 256 << stage;
    for (int block = 0; block < blocks[stage]; ++block) {
      const int64_t stride = stage > 0 && block == 0 ? 2 : 1;
      layers.push_back(shaped(c, size, width, 1));
      layers.push_back(shaped(width, size, width, 3, stride, groups));
      layers.push_back(shaped(width, size / stride, k, 1));
      if (block == 0) layers.push_back(shaped(c, size, k, 1, stride));
      c = k;
      size /= stride;
    }
  }
  return layers;
}

Layers resnet50() { return bottleneck_net(64, 1); }
Layers resnext50() { return bottleneck_net(128, 32); }

Layers resnet20() {
  Layers layers = {square("stem", 3, 32, 16, 3)};
  for (int64_t k = 16, size = 32; k <= 64; k *= 2, size /= 2) {
    if (k > 16) {
      layers.push_back(shaped(k / 2, 2 * size, k, 3, 2));
      layers.push_back(shaped(k / 2, 2 * size, k, 1, 2));
    }
    layers.insert(layers.end(), k > 16 ? 5 : 6, shaped(k, size, k, 3));
  }
  return layers;
}

Layers lenet() {
  return {padded_by({0, 0}, square("conv1", 1, 28, 20, 5)),
          padded_by({0, 0}, square("conv2", 20, 12, 50, 5))};
}

Layers large_filters() {
  return {padded_by({0, 0}, shaped(3, 128, 96, 11)), padded_by({0, 0}, shaped(96, 64, 128, 9)),
          padded_by({0, 0}, shaped(128, 32, 128, 9)), padded_by({0, 0}, shaped(128, 16, 128, 7)),
          padded_by({0, 0}, shaped(128, 13, 384, 3))};
}

Layers alexnet() {
  return {padded_by({2, 2}, square("stem", 3, 224, 64, 11, 4)), shaped(64, 27, 192, 5),
          shaped(192, 13, 384, 3), shaped(384, 13, 256, 3), shaped(256, 13, 256, 3)};
}

Layers vgg16() {
  Layers layers;
  int64_t c = 3;
  int64_t size = 224;
  for (const auto& [k, count] : {std::pair(64, 2), {128, 2}, {256, 3}, {512, 3}, {512, 3}}) {
    for (int i = 0; i < count; ++i, c = k) layers.push_back(shaped(c, size, k, 3));
    size /= 2;
  }
  return layers;
}

Layers mobilenet_v2() {
  struct Stage {
    int64_t expansion, k, blocks, stride;
  };
  Layers layers = {square("stem", 3, 224, 32, 3, 2)};
  int64_t c = 32;
  int64_t size = 112;
  for (const Stage stage : {Stage{1, 16, 1, 1},
                            {6, 24, 2, 2},
                            {6, 32, 3, 2},
                            {6, 64, 4, 2},
                            {6, 96, 3, 1},
                            {6, 160, 3, 2},
                            {6, 320, 1, 1}}) {
    for (int block = 0; block < stage.blocks; ++block, c = stage.k) {
      const int64_t wide = c * stage.expansion;
      const int64_t stride = block == 0 ? stage.stride : 1;
      if (wide != c) layers.push_back(shaped(c, size, wide, 1));
      layers.push_back(shaped(wide, size, wide, 3, stride, wide));
      size /= stride;
      layers.push_back(shaped(wide, size, stage.k, 1));
    }
  }
  layers.push_back(shaped(c, size, 1280, 1));
  return layers;
}

// Inception v3's filters that are neither 1x1 nor 3x3.
Layers inception() {
  Layers layers(3, shaped(48, 35, 64, 5));
  const auto both_ways = [&](int64_t c, int64_t size, int64_t k, int64_t length, int count) {
    for (const Dims& filter : {Dims{1, length}, Dims{length, 1}}) {
      layers.push_back({fmt::format("{}_{}_{}@{}", to_string(filter), c, k, size),
                        c,
                        {size, size},
                        k,
                        filter,
                        {.pad = {filter[0] / 2, filter[1] / 2}},
                        count});
    }
  };
  both_ways(128, 17, 128, 7, 2);
  both_ways(128, 17, 192, 7, 1);
  both_ways(160, 17, 160, 7, 4);
  both_ways(160, 17, 192, 7, 2);
  both_ways(192, 17, 192, 7, 4);
  both_ways(384, 8, 384, 3, 4);
  return layers;
}

// In the manner of Deep Speech 2, Whisper, Jasper and Conformer.
Layers speech() {
  return {{"41x11s2_1_32", 1, {161, 700}, 32, {41, 11}, {.stride = {2, 2}, .pad = {20, 5}}},
          {"21x11s2_32_32", 32, {81, 350}, 32, {21, 11}, {.stride = {2, 1}, .pad = {10, 5}}},
          {"5x10s2_32_32", 32, {79, 341}, 32, {5, 10}, {.stride = {2, 2}}},
          {"3_80_512", 80, {3000}, 512, {3}, {.pad = {1}}},
          {"3s2_512_512", 512, {3000}, 512, {3}, {.stride = {2}, .pad = {1}}},
          {"11_256_256", 256, {800}, 256, {11}, {.pad = {5}}},
          {"17_512_512", 512, {800}, 512, {17}, {.pad = {8}}},
          {"29d2_768_896", 768, {400}, 896, {29}, {.dilation = {2}, .pad = {28}}},
          {"31g_512_512", 512, {800}, 512, {31}, {.pad = {15}, .groups = 512}}};
}

Layers c3d() {
  const auto cube = [](int64_t c, int64_t frames, int64_t size, int64_t k) -> Layer {
    return {fmt::format("3x3x3_{}_{}@{}", c, k, size),
            c,
            {frames, size, size},
            k,
            {3, 3, 3},
            {.pad = {1, 1, 1}}};
  };
  return {cube(3, 16, 112, 64),  cube(64, 16, 56, 128), cube(128, 8, 28, 256),
          cube(256, 8, 28, 256), cube(256, 4, 14, 512), cube(512, 4, 14, 512),
          cube(512, 2, 7, 512),  cube(512, 2, 7, 512)};
}

struct Set {
  const char* name;
  int64_t batch;
  Layers (*layers)();
  bool starts_at_input = true;
};

constexpr Set kSets[] = {{"resnet50", 256, resnet50},    {"large", 128, large_filters, false},
                         {"resnet50_b1", 1, resnet50},   {"resnet50_b8", 8, resnet50},
                         {"resnet50_b32", 32, resnet50}, {"alexnet", 256, alexnet},
                         {"vgg16", 64, vgg16},           {"mobilenet_v2", 256, mobilenet_v2},
                         {"resnext50", 256, resnext50},  {"inception", 128, inception, false},
                         {"speech", 32, speech},         {"c3d", 16, c3d},
                         {"resnet20", 128, resnet20},    {"lenet", 64, lenet}};

// Layers of one name have one shape, and are measured once.
Layers merge_repeats(const Layers& layers) {
  Layers merged;
  for (const Layer& layer : layers) {
    const auto same = std::ranges::find(merged, layer.name, &Layer::name);
    if (same == merged.end()) {
      merged.push_back(layer);
    } else {
      same->count += layer.count;
    }
  }
  return merged;
}

void add_passes(const std::string& set, const Layer& layer, int64_t batch, bool first_layer,
                const SetOptions& options, std::vector<Entry>& entries) {
  const auto tensor = [&](int64_t outer, int64_t channels, Dims sizes) {
    sizes.insert(sizes.begin(), {outer, channels});
    return Tensor::channels_last(options.type, sizes);
  };
  const ConvGeometry& geometry = layer.geometry;
  const Tensor x = tensor(batch, layer.c, layer.input);
  const Tensor w = tensor(layer.k, layer.c / geometry.groups, layer.filter);
  const Tensor y = Tensor::channels_last(x.type, conv_output_sizes(x.sizes, w.sizes, geometry));
  const auto add = [&](const Problem& problem) {
    entries.push_back({set, layer.name, problem.to_string(), layer.count, first_layer});
  };
  add(ConvForward{x, w, y, geometry, options.math});
  if (!first_layer) add(ConvBackwardData{y, w, x, geometry, options.math});
  add(ConvBackwardFilter{x, y, w, geometry, options.math});
}

// The standard fixes what this generator gives, but not what its distributions make of that.
template <class T>
T pick(std::mt19937_64& random, std::initializer_list<T> values) {
  return values.begin()[random() % values.size()];
}

// As in real nets, channels grow as maps shrink, and large filters have fewer of them.
Layer random_layer(std::mt19937_64& random) {
  const int64_t size = pick(random, {7, 7, 8, 13, 14, 14, 17, 28, 28, 35, 56, 56, 64, 112, 224});
  const int64_t filter = pick(random, {1, 1, 1, 1, 3, 3, 3, 3, 3, 5, 5, 7});
  const auto channels = [&] {
    const int64_t usual = (filter == 1 ? 7168 : filter == 3 ? 3584 : 1792) / size;
    for (;;) {
      const int64_t count = pick(random, {16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512,
                                          768, 1024, 1280, 2048});
      if (count >= usual / 4 && count <= usual * 2) return count;
    }
  };
  const int64_t c = channels();
  const int64_t k = channels();
  const int64_t stride = size > 8 ? pick(random, {1, 1, 1, 2}) : 1;
  const uint64_t kind = random() % 10;
  if (size == 224 && filter > 1 && kind < 5) return shaped(3, size, 2 * k, filter, 2);
  if (filter > 1 && kind == 0) return shaped(c, size, c, filter, stride, c);
  if (filter == 3 && kind == 1) return shaped(c, size, c, 3, stride, pick(random, {2, 4, 8}));
  if (filter < 7 || kind < 4) return shaped(c, size, k, filter, stride);
  const Dims line = kind < 7 ? Dims{1, 7} : Dims{7, 1};
  return {fmt::format("{}_{}_{}@{}", to_string(line), c, k, size),
          c,
          {size, size},
          k,
          line,
          {.pad = {line[0] / 2, line[1] / 2}}};
}

std::vector<Entry> random_set(const SetOptions& options) {
  constexpr int64_t kMostElements = int64_t{1} << 28;  // in an image
  std::mt19937_64 random(options.seed);
  std::vector<Entry> entries;
  std::set<std::string> names;
  while (std::ssize(names) < options.layers) {
    Layer layer = random_layer(random);
    int64_t batch = int64_t{1} << random() % 9;
    while (batch * std::max(layer.c, layer.k) * layer.input[0] * layer.input[1] > kMostElements)
      batch /= 2;
    layer.name += fmt::format("_b{}", batch);
    if (!names.insert(layer.name).second) continue;
    if (options.batch > 0) batch = options.batch;
    add_passes("random", layer, batch, layer.c == 3, options, entries);
  }
  return entries;
}

// The sets that are not a fixed list of convolutions.
struct OtherSet {
  const char* name;
  std::vector<Entry> (*entries)(const SetOptions&);
};

constexpr OtherSet kOtherSets[] = {{"random", random_set},   {"attention", attention_set},
                                   {"rnn", rnn_set},         {"norm", norm_set},
                                   {"softmax", softmax_set}, {"matmul", matmul_set}};

}  // namespace

std::vector<std::string> set_names() {
  std::vector<std::string> names;
  for (const Set& set : kSets) names.emplace_back(set.name);
  for (const OtherSet& set : kOtherSets) names.emplace_back(set.name);
  return names;
}

std::vector<Entry> list_set(const std::string& name, const SetOptions& options) {
  for (const OtherSet& other : kOtherSets) {
    if (other.name == name) return other.entries(options);
  }
  const Set* set = std::ranges::find(kSets, name, &Set::name);
  require(set != std::end(kSets), "no set is called '{}'; choose all, or from {}", name,
          fmt::format("{}", fmt::join(set_names(), ", ")));
  std::vector<Entry> entries;
  for (const Layer& layer : merge_repeats(set->layers())) {
    const bool first_layer = entries.empty() && set->starts_at_input;
    add_passes(name, layer, options.batch > 0 ? options.batch : set->batch, first_layer, options,
               entries);
  }
  return entries;
}

}  // namespace cortado::opbench
