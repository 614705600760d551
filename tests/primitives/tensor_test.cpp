#include "cortado/tensor.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "cortado/error.hpp"
#include "plan/reference.hpp"
#include "plan/text.hpp"

namespace cortado {
namespace {

using enum DataType;

TEST(Tensor, LaysOutChannelsLast) {
  const Tensor x = Tensor::channels_last(bf16, {2, 3, 4, 5});
  EXPECT_EQ(x.strides, (Dims{60, 1, 15, 3}));
  EXPECT_TRUE(x.is_channels_last() && x.is_dense() && !x.is_packed());
  EXPECT_EQ(Tensor::like(x.slice(1, 1, 2)).strides, (Dims{40, 1, 10, 2}));
  EXPECT_EQ(x.slice(1, 1, 2).alignment(), 2);
}

TEST(Tensor, SizeOneAxesSelectNoLayout) {
  const Tensor x = Tensor::strided(f32, {1, 1, 10, 10}, {7, 999, 10, 1});
  EXPECT_TRUE(x.is_packed() && x.is_channels_last() && x.is_dense());
}

TEST(Tensor, ReshapedViewsReadTheSameValues) {
  const std::vector<Dims> shapes = {{24},      {2, 12},      {6, 4}, {2, 3, 4},
                                    {4, 1, 6}, {2, 3, 2, 2}, {3, 8}};
  std::vector<float> memory(200);
  std::iota(memory.begin(), memory.end(), 0.0F);
  int views = 0;
  int refusals = 0;
  for (const Dims& from : shapes) {
    Dims wider = from;
    ++wider.back();
    const Tensor gapped = Tensor::packed(f32, wider).slice(std::ssize(from) - 1, 0, from.back());
    for (const Tensor& x : {Tensor::packed(f32, from), Tensor::channels_last(f32, from), gapped}) {
      for (const Dims& to : shapes) {
        const auto view = x.reshape(to);
        ++(view ? views : refusals);
        EXPECT_TRUE(view || !x.is_packed());
        if (!view) continue;
        std::vector<float> want(24);
        std::vector<float> got(24);
        load_values(x, memory.data(), want.data());
        load_values(*view, memory.data(), got.data());
        EXPECT_EQ(got, want) << to_string(x) << " to " << to_string(to);
      }
    }
  }
  EXPECT_GT(views, 80);
  EXPECT_GT(refusals, 20);
}

TEST(Tensor, PrintsAndParses) {
  for (const char* text : {"f32[]", "bf16[8x3x4x4]:nhwc", "u8[2x3]:8,2@1", "i32[4]"}) {
    EXPECT_EQ(to_string(parse_tensor(text)), text);
  }
  for (const char* text : {"", "f64[2]", "f32[2x]", "f32[2]:1,1", "f32[-1]", "f32]2[", "f32[2]x",
                           "f32[4000000000x4000000000]"}) {
    EXPECT_THROW(parse_tensor(text), Error) << text;
  }
}

TEST(Tensor, BindingChecksTheAddress) {
  alignas(16) float memory[8] = {};
  Tensor x = Tensor::packed(f32, {4});
  Bindings bindings;
  EXPECT_THROW(bindings.bind(x, nullptr), Error);
  EXPECT_THROW(bindings.bind(x, memory + 1), Error);
  EXPECT_THROW(bindings[x], Error);
  x.buffer_alignment = 4;
  bindings.bind(x.slice(0, 1, 2), memory + 2);
  EXPECT_EQ(bindings[x], memory + 1);
}

TEST(Rounding, IsToNearestEven) {
  EXPECT_EQ(round_to(bf16, 257), 256);
  EXPECT_EQ(round_to(bf16, 259), 260);
  EXPECT_EQ(round_to(f16, 2049), 2048);
  EXPECT_EQ(round_to(f16, -2051), -2052);
  EXPECT_EQ(round_to(f16, 65519), 65504);
  EXPECT_EQ(round_to(f16, 65520), INFINITY);
  EXPECT_EQ(round_to(f16, 0x3p-25), 0x1p-23);
  EXPECT_EQ(round_to(f16, 0x1p-14 - 0x1p-26), 0x1p-14);
  EXPECT_EQ(round_to(u8, 300), 255);
  EXPECT_EQ(round_to(i32, 2.5), 2);
  EXPECT_TRUE(std::isnan(round_to(f16, NAN)) && std::isnan(round_to(bf16, NAN)));
}

}  // namespace
}  // namespace cortado
