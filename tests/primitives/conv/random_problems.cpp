#include "primitives/conv/random_problems.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "cortado/conv.hpp"

namespace cortado::test {
namespace {

// A problem before its pass and layouts are drawn.
struct Layer {
  DataType type = DataType::f32;
  Math math = Math::tf32;
  int64_t n = 1;
  int64_t group_c = 1;
  int64_t group_k = 1;
  Dims input;
  Dims filter;
  ConvGeometry geometry;
  double odd_layouts = 0.04;  // the chance that a tensor is not aligned and channels last
};

// The standard's distributions differ between libraries, so this uses only the raw generator.
class Drawer {
 public:
  explicit Drawer(uint64_t seed) : random_(seed) {}

  Layer layer() {
    switch (between(0, 15)) {
      case 0:
      case 1:
      case 2: return anything();
      case 3: return odd_channels();
      case 4:
      case 5: return stem();
      case 6:
      case 7: return narrow_3x3();
      case 8:
      case 9: return depthwise();
      case 10: return small_groups();
      default: return tensor_core();
    }
  }

  verify::Case dress(const Layer& layer, const Dims& x, const Dims& w, const Dims& y) {
    const auto place = [&](DataType type, const Dims& sizes) {
      return chance(layer.odd_layouts) ? odd_tensor(type, sizes) : fast_tensor(type, sizes);
    };
    const DataType type = layer.type;
    const float alpha = chance(0.25) ? pick({2.0F, -0.5F}) : 1;
    const float beta = chance(0.25) ? pick({1.0F, -2.0F}) : 0;
    const auto bias = [&](int64_t channels) {
      if (!chance(0.3)) return Tensor{};
      return Tensor::strided(DataType::f32, {channels}, {chance(layer.odd_layouts) ? 2 : 1});
    };
    const auto addend = [&](const Tensor& output) {
      if (!chance(0.25)) return Tensor{};
      return chance(0.2) && beta != 0 ? output : place(type, output.sizes);
    };
    const Tensor image = place(type, x);
    const Tensor output = place(type, y);
    const int64_t pass = between(0, 2);
    const DataType filter_type = pass == 2 && chance(0.6) ? DataType::f32 : type;
    const Tensor filter = chance(layer.odd_layouts) ? odd_tensor(filter_type, w)
                                                    : Tensor::channels_last(filter_type, w);
    const ConvGeometry& geometry = layer.geometry;
    if (pass == 0) {
      return {ConvForward{image, filter, output, geometry, layer.math, alpha, beta, bias(y[1]),
                          addend(output),
                          pick({Activation::none, Activation::none, Activation::none,
                                Activation::relu, Activation::relu6})}};
    }
    if (pass == 1) {
      return {ConvBackwardData{output, filter, image, geometry, layer.math, alpha, beta, bias(x[1]),
                               addend(image)}};
    }
    return {ConvBackwardFilter{image, output, filter, geometry, layer.math, alpha, beta}};
  }

  bool chance(double share) { return static_cast<double>(random_() >> 11) * 0x1p-53 < share; }

 private:
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }
  // Small values are likelier.
  int64_t up_to(int64_t high) { return between(1, between(1, high)); }
  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }
  DataType fast_type() {
    return pick({DataType::bf16, DataType::bf16, DataType::f16, DataType::f32});
  }

  static void add_axis(Layer& layer, int64_t input, int64_t filter, int64_t stride,
                       int64_t dilation, int64_t pad, int64_t pad_after) {
    layer.input.push_back(std::max(input, (filter - 1) * dilation + 1 - pad - pad_after));
    layer.filter.push_back(filter);
    layer.geometry.stride.push_back(stride);
    layer.geometry.dilation.push_back(dilation);
    layer.geometry.pad.push_back(pad);
    layer.geometry.pad_after.push_back(pad_after);
  }

  // Usually what real nets have: an odd filter, padded to keep the size. The axes differ.
  void add_axes(Layer& layer, int axes, int64_t most_filter, double unusual) {
    const int64_t most_input = axes == 1 ? 400 : axes == 2 ? 40 : 12;
    const int64_t filter = std::min(pick<int64_t>({1, 1, 3, 3, 3, 5}), most_filter);
    const int64_t stride = pick({1, 1, 2});
    for (int axis = 0; axis < axes; ++axis) {
      if (!chance(unusual)) {
        add_axis(layer, between(1, most_input), filter, stride, 1, filter / 2, filter / 2);
        continue;
      }
      const int64_t pad = between(0, 3);
      add_axis(layer, between(1, most_input), up_to(most_filter), pick({1, 1, 2, 2, 3, 3, 5}),
               pick({1, 1, 1, 2, 3, 4}), pad, chance(0.6) ? pad : between(0, 4));
    }
    layer.geometry.flip = chance(0.15);
  }

  Layer anything() {
    Layer layer = {pick({DataType::f32, DataType::f32, DataType::f16, DataType::bf16}),
                   pick({Math::exact, Math::tf32}), up_to(6), up_to(24), up_to(40)};
    layer.geometry.groups = pick({1, 1, 1, 2, 3, 5});
    layer.geometry.unshared = chance(0.2);
    layer.odd_layouts = 0.7;
    add_axes(layer, between(1, 3), 6, 0.8);
    return layer;
  }

  Layer tensor_core() {
    Layer layer = {fast_type(), Math::tf32, up_to(12), 8 * up_to(40), 8 * up_to(40)};
    if (chance(0.3)) layer.group_c = 64 * up_to(4);
    if (chance(0.3)) layer.group_k = 64 * up_to(5);
    layer.geometry.groups = pick({1, 1, 1, 1, 1, 2, 3});
    add_axes(layer, pick({1, 2, 2, 2, 2, 3}), 7, 0.3);
    return layer;
  }

  Layer odd_channels() {
    Layer layer = {fast_type(), Math::tf32, up_to(6), pick({1, 2, 4}) * up_to(45),
                   pick({1, 2, 4}) * up_to(45)};
    layer.geometry.groups = pick({1, 1, 3});
    add_axes(layer, pick({1, 2, 2, 3}), 5, 0.3);
    return layer;
  }

  Layer stem() {
    Layer layer = {fast_type(), Math::tf32, up_to(6), pick({1, 2, 3, 3, 3, 4}),
                   pick<int64_t>({16, 32, 64, 64, 96, 8 * up_to(20)})};
    const int64_t filter = pick({3, 3, 5, 7, 7, 11});
    const int64_t stride = pick({1, 2, 2, 4});
    const int64_t pad = pick<int64_t>({filter / 2, filter / 2, 0, 2});
    if (chance(0.25)) {
      const int axes = between(1, 3);
      add_axes(layer, axes, axes == 3 ? 5 : 12, 0.7);
    } else {
      add_axis(layer, between(1, 40), filter, stride, 1, pad, pad);
      add_axis(layer, pick<int64_t>({between(1, 40), between(40, 330), 8 * between(1, 32)}), filter,
               stride, 1, pad, pad);
    }
    return layer;
  }

  Layer narrow_3x3() {
    Layer layer = {fast_type(), Math::tf32, up_to(8), pick({16, 24, 32, 48, 64, 64}),
                   pick({16, 32, 40, 64, 64})};
    add_axis(layer, up_to(40), 3, 1, 1, 1, 1);
    add_axis(layer, between(7, 120), 3, 1, 1, 1, 1);
    return layer;
  }

  // Mostly 3x3, as in the nets that have such layers.
  void add_grouped_axes(Layer& layer, int64_t most_filter) {
    if (chance(0.4)) return add_axes(layer, pick({1, 2, 2, 3}), most_filter, 0.6);
    const int64_t stride = between(1, 2);
    for (int axis = 0; axis < 2; ++axis) {
      add_axis(layer, up_to(60), 3, stride, 1, pick({1, 1, 0, 2, 3}), pick({1, 1, 0, 2}));
    }
    layer.geometry.flip = chance(0.2);
  }

  Layer depthwise() {
    Layer layer = {fast_type(), Math::exact, up_to(8), 1, chance(0.1) ? 2 : 1};
    layer.geometry.groups = pick({1, 4, 8, 8}) * up_to(75);
    layer.odd_layouts = 0.08;
    add_grouped_axes(layer, 9);
    return layer;
  }

  Layer small_groups() {
    const int64_t channels = pick({2, 4, 8, 16, 32});
    Layer layer = {fast_type(), Math::tf32, up_to(8), channels, channels};
    layer.geometry.groups = std::max<int64_t>(16 / channels, 1) * (1 + up_to(10));
    add_grouped_axes(layer, 4);
    return layer;
  }

  // Channels last, and sometimes a slice of a tensor with more channels.
  Tensor fast_tensor(DataType type, const Dims& sizes) {
    if (!chance(0.12)) return Tensor::channels_last(type, sizes);
    const int64_t before = 8 * between(0, 2);
    Dims wider = sizes;
    wider[1] += before + 8 * between(0, 2);
    return Tensor::channels_last(type, wider).slice(1, before, sizes[1]);
  }

  // Any order of the axes, with gaps, an offset or an unaligned buffer.
  Tensor odd_tensor(DataType type, const Dims& sizes) {
    std::vector<int> inner_first(sizes.size());
    std::iota(inner_first.rbegin(), inner_first.rend(), 0);
    const int64_t order = between(0, 3);
    if (order == 0) std::rotate(inner_first.begin(), inner_first.end() - 2, inner_first.end() - 1);
    for (int64_t i = std::ssize(sizes) - 1; order == 1 && i > 0; --i) {
      std::swap(inner_first[i], inner_first[between(0, i)]);
    }
    const bool gaps = chance(0.4);
    Dims strides(sizes.size());
    int64_t stride = gaps && chance(0.2) ? 2 : 1;
    for (const int axis : inner_first) {
      strides[axis] = stride;
      stride = stride * sizes[axis] + (gaps ? between(0, 3) : 0);
    }
    Tensor tensor = Tensor::strided(type, sizes, strides);
    if (chance(0.25)) tensor.offset = between(1, 5);
    if (chance(0.25)) tensor.buffer_alignment = size_of(type) * between(1, 2);
    return tensor;
  }

  std::mt19937_64 random_;
};

}  // namespace

verify::Case random_conv_case(uint64_t seed, double most_products) {
  Drawer drawer(seed);
  Layer layer = drawer.layer();
  // Shrinks the batch, and then the outer axes, until the reference is quick.
  for (size_t shrunk = 0;;) {
    const int64_t groups = layer.geometry.groups;
    Dims x = {layer.n, layer.group_c * groups};
    x.insert(x.end(), layer.input.begin(), layer.input.end());
    Dims w = {layer.group_k * groups, layer.group_c};
    w.insert(w.end(), layer.filter.begin(), layer.filter.end());
    ConvGeometry shared = layer.geometry;
    shared.unshared = false;
    const Dims y = conv_output_sizes(x, w, shared);

    // Filling and checking an element takes about as long as a few dozen products.
    const int64_t taps = product(w) / w[0];
    const double products = 1.0 * product(y) * taps;
    const double work =
        products * (layer.geometry.unshared ? 30 : 1) + 30.0 * (product(x) + product(y));
    if (work > most_products && layer.n > 1) {
      layer.n /= 2;
      continue;
    }
    if (work > most_products && shrunk < layer.input.size()) {
      const int64_t span = (layer.filter[shrunk] - 1) * shared.dilation[shrunk] + 1;
      const int64_t least =
          std::max<int64_t>(span - shared.pad[shrunk] - shared.pad_after[shrunk], 3);
      layer.input[shrunk] = std::max(layer.input[shrunk] / 2, least);
      if (layer.input[shrunk] == least) ++shrunk;
      continue;
    }

    if (layer.geometry.unshared) w.insert(w.end(), y.begin() + 2, y.end());
    verify::Case result = drawer.dress(layer, x, w, y);
    result.seed = seed;
    // The bound on real values is a share of the largest result, which must not be small by chance.
    const bool few_results = std::min({product(x), product(w), product(y)}) < 64;
    if (drawer.chance(0.65) || few_results) {
      // Every product and sum is exact in FP32, in any order, so only the last rounding remains.
      result.fillers = {{"*", verify::integers(-2, 2)}};
      result.tolerance = 0;
    } else {
      if (auto* forward = result.problem.as<ConvForward>()) forward->activation = Activation::none;
      // Tensor cores round a running sum toward zero after every 8 or 16 terms, and that adds up.
      const int64_t results = product(result.problem.as<ConvForward>() != nullptr        ? y
                                      : result.problem.as<ConvBackwardData>() != nullptr ? x
                                                                                         : w);
      const bool rounded = layer.type == DataType::f32 && layer.math == Math::tf32;
      result.tolerance = (rounded ? 2e-3 : 2e-5) + products / results * 0x1p-27;
    }
    return result;
  }
}

}  // namespace cortado::test
