// Where pooling's windows lie, for the engines: always three spatial axes, defaults filled in.
#pragma once

#include <cstdint>

#include "cortado/pool.hpp"
#include "ops/common/lines.hpp"

namespace cortado::pool {

template <class Int>
struct Range {
  Int first;
  Int end;

  CORTADO_HOST_DEVICE Int size() const { return end > first ? end - first : 0; }
};

template <class Int>
struct Axis {
  Int input = 1;
  Int output = 1;
  Int window = 1;
  Int stride = 1;
  Int pad = 0;
  Int pad_after = 0;

  // Where window `o` starts; negative in the padding.
  CORTADO_HOST_DEVICE Int origin(Int o) const { return o * stride - pad; }
  // The real elements in window `o`.
  CORTADO_HOST_DEVICE Range<Int> inputs(Int o) const {
    const Int first = origin(o);
    return {first > 0 ? first : 0, first + window < input ? first + window : input};
  }
  // The windows that hold element `i`.
  CORTADO_HOST_DEVICE Range<Int> outputs(Int i) const {
    const Int end = (i + pad) / stride + 1;
    return {i + pad < window ? 0 : (i + pad - window) / stride + 1, end < output ? end : output};
  }
  // This axis's factor of an average's divisor. At least 1, so that an empty window gives 0.
  CORTADO_HOST_DEVICE Int divisor(PoolMode mode, Int o) const {
    const Int room = input + pad_after - origin(o);
    const Int size = mode == PoolMode::average ? (window < room ? window : room) : inputs(o).size();
    return size > 1 ? size : 1;
  }
};

// A pixel by its coordinates.
struct Point {
  int64_t n, d, h, w;
};

// Pixels are numbered as the Lines of axis 1 are.
struct Windows {
  PoolMode mode = PoolMode::max;
  Axis<int64_t> d, h, w;

  Windows(const Dims& x, const Dims& y, const PoolGeometry& geometry);

  CORTADO_HOST_DEVICE float divisor(const Point& o) const {
    return static_cast<float>(d.divisor(mode, o.d) * h.divisor(mode, o.h) * w.divisor(mode, o.w));
  }
  CORTADO_HOST_DEVICE Point output_point(int64_t pixel) const {
    const int64_t ow = split_index(pixel, w.output);
    const int64_t oh = split_index(pixel, h.output);
    const int64_t od = split_index(pixel, d.output);
    return {pixel, od, oh, ow};
  }
  CORTADO_HOST_DEVICE Point input_point(int64_t pixel) const {
    const int64_t iw = split_index(pixel, w.input);
    const int64_t ih = split_index(pixel, h.input);
    const int64_t id = split_index(pixel, d.input);
    return {pixel, id, ih, iw};
  }
  // The row-major position of input `i` within window `o`.
  CORTADO_HOST_DEVICE int32_t position(const Point& i, const Point& o) const {
    return ((i.d - d.origin(o.d)) * h.window + i.h - h.origin(o.h)) * w.window + i.w -
           w.origin(o.w);
  }

  // Calls visit(input pixel, position) for the real elements of a window, in row order.
  template <class F>
  CORTADO_HOST_DEVICE void for_each_input(const Point& o, const F& visit) const {
    const Range<int64_t> depths = d.inputs(o.d), rows = h.inputs(o.h), columns = w.inputs(o.w);
    Point i = o;
    for (i.d = depths.first; i.d < depths.end; ++i.d) {
      for (i.h = rows.first; i.h < rows.end; ++i.h) {
        for (i.w = columns.first; i.w < columns.end; ++i.w) {
          visit(((i.n * d.input + i.d) * h.input + i.h) * w.input + i.w, position(i, o));
        }
      }
    }
  }

  // Calls visit(output pixel, output point) for the windows that hold an input.
  template <class F>
  CORTADO_HOST_DEVICE void for_each_output(const Point& i, const F& visit) const {
    for_each_output(i.n, d.outputs(i.d), h.outputs(i.h), w.outputs(i.w), visit);
  }
  template <class F>
  CORTADO_HOST_DEVICE void for_each_output(int64_t n, Range<int64_t> depths, Range<int64_t> rows,
                                           Range<int64_t> columns, const F& visit) const {
    Point o = {n, 0, 0, 0};
    for (o.d = depths.first; o.d < depths.end; ++o.d) {
      for (o.h = rows.first; o.h < rows.end; ++o.h) {
        for (o.w = columns.first; o.w < columns.end; ++o.w) {
          visit(((o.n * d.output + o.d) * h.output + o.h) * w.output + o.w, o);
        }
      }
    }
  }
};

// Whether `value` replaces the best so far: NaN beats all, and of equals the first stays.
CORTADO_HOST_DEVICE bool beats(float value, float best) { return !(value <= best) && best == best; }

}  // namespace cortado::pool
