#include "ops/pool/geometry.hpp"

#include <algorithm>
#include <limits>

#include "cortado/require.hpp"
#include "ops/pool/windows.hpp"

namespace cortado {
namespace pool {

PoolGeometry complete(const Dims& x, PoolGeometry g) {
  require(x.size() >= 3 && x.size() <= 5,
          "the input is {}, but must be [N, C] and one to three spatial axes", to_string(x));
  const size_t axes = x.size() - 2;
  if (g.stride.empty()) g.stride.assign(axes, 1);
  if (g.pad.empty()) g.pad.assign(axes, 0);
  if (g.pad_after.empty()) g.pad_after = g.pad;
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  const auto check = [&](const char* name, const Dims& values, int64_t least) {
    require(values.size() == axes, "{} has {} values, but the input {} has {} spatial axes", name,
            values.size(), to_string(x), axes);
    for (const int64_t value : values) {
      require(value >= least && value <= kMost, "{} is {}, but must be from {} to {}", name, value,
              least, kMost);
    }
  };
  check("window", g.window, 1);
  check("stride", g.stride, 1);
  check("pad", g.pad, 0);
  check("pad_after", g.pad_after, 0);
  require(g.mode != PoolMode::max || product(g.window) <= kMost,
          "the window {} has more positions than an i32 index can name", to_string(g.window));
  return g;
}

void geometry_fields(PoolGeometry& geometry, Fields& f) {
  f.setting("mode", geometry.mode, {"max", "average", "average_inside"});
  f.setting("window", geometry.window);
  f.setting("stride", geometry.stride);
  f.setting("pad", geometry.pad);
  f.setting("pad_after", geometry.pad_after);
}

Windows::Windows(const Dims& x, const Dims& y, const PoolGeometry& geometry) : mode(geometry.mode) {
  const PoolGeometry g = complete(x, geometry);
  Axis<int64_t>* const axes[] = {&d, &h, &w};
  for (size_t i = 0; i < g.window.size(); ++i) {
    *axes[3 - g.window.size() + i] = {x[i + 2],    y[i + 2], g.window[i],
                                      g.stride[i], g.pad[i], g.pad_after[i]};
  }
}

}  // namespace pool

Dims pool_output_sizes(const Dims& x, const PoolGeometry& geometry, bool round_up) {
  const PoolGeometry g = pool::complete(x, geometry);
  const bool padded = std::ranges::max(g.pad) > 0 || std::ranges::max(g.pad_after) > 0;
  Dims y = x;
  for (size_t i = 0; i < g.window.size(); ++i) {
    const int64_t input = x[i + 2];
    const int64_t slack = input + g.pad[i] + g.pad_after[i] - g.window[i];
    // Rounding up lets a lone window overhang by less than a stride.
    const int64_t span = round_up ? slack + g.stride[i] - 1 : slack;
    require(span >= 0,
            "the window {} is larger than the padded input {}; shrink the window or add padding",
            to_string(g.window), to_string(x));
    int64_t& output = y[i + 2];
    output = span / g.stride[i] + 1;
    if (round_up && padded && (output - 1) * g.stride[i] >= input + g.pad[i]) --output;
  }
  return y;
}

DataType pool_index_type(const PoolGeometry& geometry) {
  return product(geometry.window) <= 255 ? DataType::u8 : DataType::i32;
}

}  // namespace cortado
