#include "framework/fillers.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "data/parallel.hpp"
#include "data/random.hpp"
#include "framework/log.hpp"
#include "framework/net/distribution.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

using Kind = Distribution::Kind;

float unit(uint64_t bits) { return static_cast<float>(bits & 0xffffff) * 0x1p-24F; }

float standard_draw(Kind kind, uint64_t bits) {
  if (kind == Kind::uniform) return unit(bits);
  return std::sqrt(-2 * std::log(1 - unit(bits))) *
         std::cos(2 * std::numbers::pi_v<float> * unit(bits >> 32));
}

float fan(const proto::FillerParameter& filler, const Dims& sizes) {
  const auto without = [&](size_t axis) {
    return static_cast<float>(product(sizes)) / (axis < sizes.size() ? sizes[axis] : 1);
  };
  switch (filler.variance_norm()) {
    case proto::FillerParameter::FAN_OUT: return without(1);
    case proto::FillerParameter::AVERAGE: return (without(0) + without(1)) / 2;
    default: return without(0);
  }
}

}  // namespace

Distribution distribution_of(const proto::FillerParameter& filler, const Dims& sizes) {
  const std::string& type = filler.type();
  require(filler.sparse() == -1 || (type == "gaussian" && filler.sparse() >= 0),
          "sparse is {}; it must be 0 or more, and applies to the gaussian filler alone",
          filler.sparse());
  if (type == "constant") return {Kind::constant, filler.value()};
  if (type == "uniform") {
    require(filler.min() <= filler.max(), "the filler's min {} is above its max {}", filler.min(),
            filler.max());
    return {Kind::uniform, filler.min(), filler.max() - filler.min()};
  }
  if (type == "gaussian") {
    require(filler.std() >= 0, "the filler's std is {}; it must be 0 or more", filler.std());
    return {Kind::normal, filler.mean(), filler.std(), filler.sparse() < 0};
  }
  if (type == "xavier") {
    const float limit = std::sqrt(3 / fan(filler, sizes));
    return {Kind::uniform, -limit, 2 * limit};
  }
  if (type == "msra") return {Kind::normal, 0, std::sqrt(2 / fan(filler, sizes))};
  if (type == "positive_unitball") return {Kind::uniform, 0x1p-24F, 1, false};
  if (type == "bilinear") {
    require(sizes.size() == 4 && sizes[2] == sizes[3],
            "the bilinear filler needs square 2-D filters, not {}", to_string(sizes));
    return {.complete = false};
  }
  fail("there is no filler \"{}\". {}", type,
       suggest(type, {"constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball",
                      "bilinear"}));
}

std::vector<float> fill(const proto::FillerParameter& filler, const Dims& sizes, uint64_t key) {
  const Distribution distribution = distribution_of(filler, sizes);
  const int64_t count = product(sizes);
  std::vector<float> values(count, distribution.offset);
  if (distribution.kind != Kind::constant) {
    constexpr int64_t kPiece = 1 << 16;  // takes far longer than starting a thread
    data::for_each_index((count + kPiece - 1) / kPiece, [&](int64_t piece) {
      for (int64_t i = piece * kPiece; i < std::min((piece + 1) * kPiece, count); ++i)
        values[i] += distribution.factor * standard_draw(distribution.kind, data::mix(key, i));
    });
  }

  const int64_t rows = sizes.empty() ? 1 : sizes[0];
  if (filler.sparse() >= 0) {
    const float kept = static_cast<float>(filler.sparse()) / rows;
    for (int64_t i = 0; i < count; ++i) {
      if (unit(data::mix(~key, i)) >= kept) values[i] = 0;
    }
  } else if (filler.type() == "positive_unitball") {
    for (auto row = values.begin(); row != values.end(); row += count / rows) {
      const double sum = std::accumulate(row, row + count / rows, 0.0);
      for (int64_t i = 0; i < count / rows; ++i) row[i] = static_cast<float>(row[i] / sum);
    }
  } else if (filler.type() == "bilinear") {
    const int64_t side = sizes[3], reach = (side + 1) / 2;
    const auto tent = [&](int64_t at) { return 1 - std::abs(at - (side - 1) / 2.0F) / reach; };
    for (int64_t i = 0; i < count; ++i) values[i] = tent(i % side) * tent(i / side % side);
  }
  return values;
}

proto::FillerParameter constant_filler(float value) {
  proto::FillerParameter filler;
  filler.set_value(value);
  return filler;
}

}  // namespace cortado::framework
