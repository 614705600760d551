// How ImageScale makes a pixel, for the CPU's engine and the GPU's alike.
#pragma once

#include "cortado/image_scale.hpp"
#include "plan/engine.hpp"
#include "runtime/numeric.hpp"

namespace cortado::image_scale {

// Distances within a filter, and its weights, are whole numbers of 1 / kUnit.
constexpr int kUnit = 1024;

CORTADO_HOST_DEVICE int64_t between(int64_t low, int64_t value, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// A small a / b, rounded down. A GPU takes a hundred instructions to divide 64 bits, so floats
// guess.
CORTADO_HOST_DEVICE int quotient(int64_t a, int64_t b) {
  const auto guess = static_cast<int>(static_cast<float>(a) / static_cast<float>(b));
  const int64_t rest = a - guess * b;
  return guess + (rest >= b ? 1 : rest < 0 ? -1 : 0);
}

// One axis of a plane's filter. It is one pixel wide, or one step if that is more.
struct Axis {
  int size, start, step, radius;
  uint32_t inverse;  // kUnit / width, in 2^-32ths

  CORTADO_HOST_DEVICE static Axis of(int size, int start, int step, bool bicubic) {
    const int width = step > Cutting::kOne ? step : Cutting::kOne;
    return {size, start, step, bicubic ? 2 * width : width,
            static_cast<uint32_t>((uint64_t{kUnit} << 32) / width)};
  }
};

// The pixels along an axis that one output sums.
template <bool kBicubic>
struct Taps {
  int centre, first, last;  // pixel t lies at t kOne
  uint32_t inverse;

  CORTADO_HOST_DEVICE Taps(const Axis& axis, int64_t output) : inverse(axis.inverse) {
    const int64_t place = axis.start + ((2 * output + 1) * axis.step >> 1);
    centre = static_cast<int>(between(0, place, axis.size * Cutting::kOne)) - Cutting::kOne / 2;
    first = centre < axis.radius ? 0 : ((centre - axis.radius) >> 16) + 1;
    last = (centre + axis.radius - 1) >> 16;
    if (last >= axis.size) last = axis.size - 1;
  }

  // A triangle, or Keys's cubic with a = -0.5.
  CORTADO_HOST_DEVICE int weight(int tap) const {
    const int offset = tap * Cutting::kOne - centre;
    const auto distance = static_cast<uint32_t>(offset < 0 ? -offset : offset);
    const auto u = static_cast<int>(uint64_t{distance} * inverse >> 32);
    if constexpr (!kBicubic) return kUnit - u;
    const int near = kUnit - u, far = 2 * kUnit - u;
    return u < kUnit ? static_cast<int>(int64_t{near} * (2 * kUnit * (kUnit + u) - 3 * u * u) >> 21)
                     : near * far * far >> 21;
  }
};

struct Plane {
  const uint8_t* pixels;
  int row_stride, column_stride;
  Axis rows, columns;

  template <bool kBicubic>
  CORTADO_HOST_DEVICE int at(int64_t i, int64_t j) const {
    const Taps<kBicubic> down(rows, i), across(columns, j);
    int64_t sum = 0;
    int down_total = 0, across_total = 0;
    // Four columns at a time, which is all of them unless the image shrinks to under half.
    constexpr int kColumns = 4;
    for (int first = across.first; first <= across.last; first += kColumns) {
      int weights[kColumns], offsets[kColumns];
      for (int k = 0; k < kColumns; ++k) {
        const bool present = first + k <= across.last;
        weights[k] = present ? across.weight(first + k) : 0;
        offsets[k] = (present ? first + k : first) * column_stride;
        across_total += weights[k];
      }
      down_total = 0;
      for (int h = down.first; h <= down.last; ++h) {
        int row_sum = 0;
        for (int k = 0; k < kColumns; ++k)
          row_sum += weights[k] * pixels[h * row_stride + offsets[k]];
        const int weight = down.weight(h);
        sum += int64_t{weight} * row_sum;
        down_total += weight;
      }
    }
    const int64_t total = int64_t{down_total} * across_total;
    return quotient(between(0, sum + total / 2, 255 * total), total);
  }
};

// What the pixels of one image share.
struct Sample {
  Plane planes[3];
  int colours;
  bool bicubic, black;
};

// The whole batch.
struct Job {
  Job(const ImageScale& p, const Arguments& args)
      : x(args.data<const uint8_t>(p.x)),
        y(args.data<uint8_t>(p.y)),
        cuttings(args.data<const Cutting>(p.cuttings)),
        bytes(p.x.count()),
        y_strides{p.y.strides[0], p.y.strides[1], p.y.strides[2], p.y.strides[3]},
        channels(static_cast<int>(p.y.sizes[1])),
        height(static_cast<int>(p.y.sizes[2])),
        width(static_cast<int>(p.y.sizes[3])) {}

  CORTADO_HOST_DEVICE bool is_sound(const Cutting::Plane& p) const {
    const auto within = [](int64_t value, int64_t most) { return value > 0 && value <= most; };
    if (!within(p.height, Cutting::kLongestSide) || !within(p.width, Cutting::kLongestSide) ||
        !within(p.row_step, Cutting::kLongestStep) || !within(p.column_step, Cutting::kLongestStep))
      return false;
    for (int corner = 0; corner < 4; ++corner) {
      const int64_t at = p.start + int64_t{corner / 2} * (p.height - 1) * p.row_stride +
                         int64_t{corner % 2} * (p.width - 1) * p.column_stride;
      if (at < 0 || at >= bytes) return false;
    }
    return true;
  }

  CORTADO_HOST_DEVICE Sample sample(int64_t n) const {
    const Cutting& cutting = cuttings[n];
    Sample s = {.colours = channels == 3 ? cutting.colours : 0, .bicubic = cutting.bicubic != 0};
    for (int c = 0; c < channels; ++c) {
      const Cutting::Plane& p = cutting.planes[c];
      s.black = !is_sound(p);
      if (s.black) break;
      s.planes[c] = {x + p.start, p.row_stride, p.column_stride,
                     Axis::of(p.height, p.top, p.row_step, s.bicubic),
                     Axis::of(p.width, p.left, p.column_step, s.bicubic)};
    }
    return s;
  }

  CORTADO_HOST_DEVICE void write_pixel(const Sample& s, int64_t n, int i, int j) const {
    const auto scaled = [&](int c) {
      if (s.black || c >= channels) return 0;
      return s.bicubic ? s.planes[c].at<true>(i, j) : s.planes[c].at<false>(i, j);
    };
    int values[3] = {scaled(0), scaled(1), scaled(2)};
    if (!s.black && (s.colours == Cutting::ycc_to_bgr || s.colours == Cutting::ycc_to_rgb)) {
      // JFIF's factors, in 65536ths.
      const int luma = (values[0] << 16) + (1 << 15), cb = values[1] - 128, cr = values[2] - 128;
      const int red = (luma + 91881 * cr) >> 16, blue = (luma + 116130 * cb) >> 16;
      values[0] = s.colours == Cutting::ycc_to_rgb ? red : blue;
      values[1] = (luma - 22554 * cb - 46802 * cr) >> 16;
      values[2] = s.colours == Cutting::ycc_to_rgb ? blue : red;
    }
    uint8_t* to = y + n * y_strides[0] + i * y_strides[2] + j * y_strides[3];
    for (int c = 0; c < 3; ++c) {
      if (c < channels) to[c * y_strides[1]] = static_cast<uint8_t>(between(0, values[c], 255));
    }
  }

  const uint8_t* x;
  uint8_t* y;
  const Cutting* cuttings;
  int64_t bytes, y_strides[4];
  int channels, height, width;
};

Offer cpu_scale(const ImageScale& problem, const Device& device);
Offer general_scale(const ImageScale& problem, const Device& device);

}  // namespace cortado::image_scale
