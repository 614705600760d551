// The parts of channels-last 2-D pooling that its plain and its fused kernels share. A thread works
// on one octet of channels.
#pragma once

#include <climits>

#include "cuda/octets.cuh"
#include "ops/pool/windows.hpp"

namespace cortado::pool {

constexpr int kThreads = 128;

// Why Plane cannot describe the pooling between these tensors, or "".
inline std::string why_not_a_plane(const Tensor& x, const Tensor& y, const Tensor& indices,
                                   const PoolGeometry& geometry) {
  if (x.rank() > 4) return "it pools in three dimensions";
  if (indices.type == DataType::i32) return "the indices are not bytes";
  const Windows windows(x.sizes, y.sizes, geometry);
  double padded_octets = static_cast<double>(x.sizes[0]) * x.sizes[1] / 8;
  for (const Axis<int64_t>& axis : {windows.h, windows.w}) {
    if (axis.inputs(0).size() == 0 || axis.inputs(axis.output - 1).size() == 0) {
      return "a window holds no real element";
    }
    const int64_t padded = axis.input + axis.pad + axis.pad_after;
    if (padded + axis.stride > INT_MAX) return "an axis is longer than 2^31";
    padded_octets *= padded + 1;
  }
  if (padded_octets > INT_MAX) return "the padded input has more than 2^34 elements";
  return "";
}

inline std::string why_not_nhwc(const Tensor& x, const Tensor& y, const Tensor& indices,
                                const PoolGeometry& geometry) {
  const std::string why = why_not_a_plane(x, y, indices, geometry);
  return why.empty() ? why_not_octets({x, y, indices}) : why;
}

// A thread's octet, in a grid of images.
struct Site {
  int n, h, w, column;
  uint32_t pixel;
};

// Numbers the octets of N images of some height and width, channels fastest.
struct Sites {
  Divisor columns, width, height;
  uint32_t count;

  Sites(const Tensor& x, int64_t h, int64_t w)
      : columns(x.sizes[1] / 8), width(w), height(h), count(x.sizes[0] * h * w * columns.value) {}

  Launch how(int threads_each = 1) const {
    const int64_t blocks = ceil_div(int64_t{count} * threads_each, kThreads);
    return {.grid = static_cast<unsigned>(blocks), .block = kThreads, .early = true};
  }
  CORTADO_DEVICE Site operator[](uint32_t i) const {
    const int column = columns.split(i);
    const uint32_t pixel = i;
    const int w = width.split(i);
    const int h = height.split(i);
    return {static_cast<int>(i), h, w, column, pixel};
  }
};

CORTADO_DEVICE uint32_t thread_number() { return blockIdx.x * kThreads + threadIdx.x; }

// Windows in two dimensions and 32 bits.
struct Plane {
  PoolMode mode;
  Axis<int> h, w;

  Plane(const Tensor& x, const Tensor& y, const PoolGeometry& geometry) : mode(geometry.mode) {
    const auto narrow = [](const Axis<int64_t>& a) {
      const auto cut = [](int64_t value) { return static_cast<int>(value); };
      return Axis<int>{cut(a.input),  cut(a.output), cut(a.window),
                       cut(a.stride), cut(a.pad),    cut(a.pad_after)};
    };
    const Windows windows(x.sizes, y.sizes, geometry);
    h = narrow(windows.h);
    w = narrow(windows.w);
  }

  // The side of the window if it is 2x2 or 3x3, which have unrolled kernels; else 0.
  int small_window() const {
    return h.window == w.window && (h.window == 2 || h.window == 3) ? h.window : 0;
  }
  // Whether CellGradient can take it.
  bool has_cells() const {
    return mode == PoolMode::max && small_window() != 0 && h.stride == 2 && w.stride == 2;
  }
  Sites outputs(const Tensor& x) const { return {x, h.output, w.output}; }
  Sites cells(const Tensor& x) const {
    return {x, ceil_div(h.input + h.pad, 2), ceil_div(w.input + w.pad, 2)};
  }

  CORTADO_DEVICE uint32_t input_pixel(int n, int i, int j) const {
    return (n * h.input + i) * w.input + j;
  }
  CORTADO_DEVICE uint32_t output_pixel(int n, int p, int q) const {
    return (n * h.output + p) * w.output + q;
  }
};

CORTADO_DEVICE int clamp_to(int i, int size) { return min(max(i, 0), size - 1); }

// Axis::outputs(), without its slow divisions.
CORTADO_DEVICE Range<int> windows_holding(const Axis<int>& axis, const Divisor& stride, int i) {
  const int padded = i + axis.pad;
  return {padded < axis.window ? 0 : static_cast<int>(stride.divide(padded - axis.window)) + 1,
          min(static_cast<int>(stride.divide(padded)) + 1, axis.output)};
}

// The winners of a window so far, with a channel's position held in that channel's bits.
template <class T>
struct Maximum {
  Octet<T> value = {}, source = {}, position = {};

  // `candidate` competes; `origin` is what it was computed from.
  CORTADO_DEVICE void add(bool first, Octet<T> candidate, Octet<T> origin, uint32_t at) {
    using W = Words<T>;
    const uint32_t spread = sizeof(T) == 4 ? at : at * 0x10001;
#pragma unroll
    for (int i = 0; i < W::kCount; ++i) {
      const uint32_t best = W::of(value, i);
      const uint32_t wins =
          first ? ~0U : W::above(W::of(candidate, i), best) & ~W::above(best, best);
      W::of(value, i) = W::select(wins, W::of(candidate, i), best);
      W::of(source, i) = W::select(wins, W::of(origin, i), W::of(source, i));
      W::of(position, i) = W::select(wins, spread, W::of(position, i));
    }
  }

  // The low byte of each channel's position.
  CORTADO_DEVICE uint2 indices() const {
    const auto even_bytes = [](uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x6420); };
    const uint4 low = position.words[0];
    if constexpr (sizeof(T) == 2) {
      return {even_bytes(low.x, low.y), even_bytes(low.z, low.w)};
    } else {
      const uint4 high = position.words[1];
      return {even_bytes(even_bytes(low.x, low.y), even_bytes(low.z, low.w)),
              even_bytes(even_bytes(high.x, high.y), even_bytes(high.z, high.w))};
    }
  }
};

// The maximum of transform(x) over one window. kWindow is Plane::small_window(). A tap in the
// padding reads the nearest real element again, which cannot beat itself, so no load is
// conditional.
template <int kWindow, class T, class F>
CORTADO_DEVICE Maximum<T> find_maximum(const Plane& g, const OctetRows<T>& x, const Site& o,
                                       const F& transform) {
  const int top = g.h.origin(o.h);
  const int left = g.w.origin(o.w);
  Maximum<T> best;
  if constexpr (kWindow != 0) {
    Octet<T> taps[kWindow * kWindow];
    int positions[kWindow * kWindow];
#pragma unroll
    for (int t = 0; t < kWindow * kWindow; ++t) {
      const int i = clamp_to(top + t / kWindow, g.h.input);
      const int j = clamp_to(left + t % kWindow, g.w.input);
      taps[t] = x.load(g.input_pixel(o.n, i, j), o.column);
      positions[t] = (i - top) * kWindow + j - left;
    }
#pragma unroll
    for (int t = 0; t < kWindow * kWindow; ++t)
      best.add(t == 0, transform(taps[t]), taps[t], positions[t]);
  } else {
    const Range<int> rows = g.h.inputs(o.h), columns = g.w.inputs(o.w);
    for (int i = rows.first; i < rows.end; ++i) {
#pragma unroll 4
      for (int j = columns.first; j < columns.end; ++j) {
        const Octet<T> tap = x.load(g.input_pixel(o.n, i, j), o.column);
        best.add(i == rows.first && j == columns.first, transform(tap), tap,
                 (i - top) * g.w.window + j - left);
      }
    }
  }
  return best;
}

CORTADO_DEVICE uint2& index_octet(const OctetRows<uint8_t>& indices, uint32_t pixel, int column) {
  return *reinterpret_cast<uint2*>(indices.at(pixel, column));
}

// Adds dy to the channels whose winner is at this position.
template <class T>
CORTADO_DEVICE void add_winners(const Octet<T>& dy, uint2 winners, uint32_t position,
                                float (&sums)[8]) {
  float values[8];
  dy.unpack(values);
  const uint32_t differences[2] = {winners.x ^ position * 0x01010101,
                                   winners.y ^ position * 0x01010101};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if ((differences[i / 4] & 0xffU << i % 4 * 8) == 0) sums[i] += values[i];
  }
}

// The gradient of max pooling at stride 2, for a cell of 2x2 pixels of the padded input. The four
// pixels lie in the same one (2x2) or four (3x3) windows, which are loaded once and together.
template <class T, int kWindow>
struct CellGradient {
  static constexpr int kReach = kWindow - 1;  // windows that touch a cell, along each axis

  Octet<T> dys[kReach][kReach];
  uint2 winners[kReach][kReach];
  // A position that no window has, or 0. Applied to the indices, it would wait for their loads.
  uint32_t absent[kReach][kReach];

  CORTADO_DEVICE CellGradient(const Plane& g, const OctetRows<T>& dy,
                              const OctetRows<uint8_t>& indices, const Site& cell) {
#pragma unroll
    for (int up = 0; up < kReach; ++up) {
#pragma unroll
      for (int back = 0; back < kReach; ++back) {
        const int p = clamp_to(cell.h - up, g.h.output);
        const int q = clamp_to(cell.w - back, g.w.output);
        const uint32_t pixel = g.output_pixel(cell.n, p, q);
        absent[up][back] = p == cell.h - up && q == cell.w - back ? 0 : 0xf0;
        dys[up][back] = dy.load(pixel, cell.column);
        winners[up][back] = index_octet(indices, pixel, cell.column);
      }
    }
  }

  // The gradient of the cell's pixel (a, b).
  CORTADO_DEVICE void gather(int a, int b, float (&sums)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = 0;
#pragma unroll
    for (int up = kReach - 1; up >= 0; --up) {
#pragma unroll
      for (int back = kReach - 1; back >= 0; --back) {
        const int r = a + 2 * up;
        const int s = b + 2 * back;
        if (r < kWindow && s < kWindow)
          add_winners(dys[up][back], winners[up][back], absent[up][back] | (r * kWindow + s), sums);
      }
    }
  }
};

// Calls visit(a, b, pixel) for the real pixels of a cell.
template <class F>
CORTADO_DEVICE void for_each_in_cell(const Plane& g, const Site& cell, const F& visit) {
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const int i = 2 * cell.h + t / 2 - g.h.pad;
    const int j = 2 * cell.w + t % 2 - g.w.pad;
    if (i >= 0 && i < g.h.input && j >= 0 && j < g.w.input)
      visit(t / 2, t % 2, g.input_pixel(cell.n, i, j));
  }
}

}  // namespace cortado::pool
