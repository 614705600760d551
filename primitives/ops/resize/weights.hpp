// Either pass of a resize gives each target pixel a weighted sum of a few source pixels.
#pragma once

#include "cortado/resize.hpp"
#include "plan/engine.hpp"
#include "runtime/numeric.hpp"

namespace cortado::resize {

// Pixel p of y lies at (p * slope + offset) / divisor in x. Whole numbers keep that exact.
struct Axis {
  Axis(int64_t x_size, int64_t y_size, Interpolation interpolation, bool backward);

  // The source pixels that can reach this target are first() to last().
  CORTADO_HOST_DEVICE int64_t first(int64_t target) const {
    if (!backward) return place(target) / divisor;
    const int64_t start = (target - (nearest ? 0 : 1)) * divisor - offset;
    return slope == 0 || target == 0 || start <= 0 ? 0 : ceil_div(start, slope);
  }
  CORTADO_HOST_DEVICE int64_t last(int64_t target) const {
    if (!backward) return nearest ? place(target) / divisor : ceil_div(place(target), divisor);
    if (slope == 0 || target == x_size - 1) return y_size - 1;
    const int64_t end = ceil_div((target + 1) * divisor - offset, slope);
    return (end < y_size ? end : y_size) - 1;
  }
  // For a source in that range.
  CORTADO_HOST_DEVICE float weight(int64_t target, int64_t source) const {
    if (nearest) return 1;
    const int64_t distance =
        place(backward ? source : target) - (backward ? target : source) * divisor;
    const int64_t share = divisor - (distance < 0 ? -distance : distance);
    return share > 0 ? static_cast<float>(share) / static_cast<float>(divisor) : 0;
  }

  int64_t x_size, y_size;
  int64_t slope, offset = 0, divisor;
  bool nearest, backward;

 private:
  // Times the divisor.
  CORTADO_HOST_DEVICE int64_t place(int64_t p) const {
    const int64_t at = p * slope + offset, end = nearest ? at : (x_size - 1) * divisor;
    return at < 0 ? 0 : at > end ? end : at;
  }
};

struct Task {
  explicit Task(const ResizeForward& p) : Task(p.x, p.y, p.interpolation, false) {}
  explicit Task(const ResizeBackward& p) : Task(p.dx, p.dy, p.interpolation, true) {}

  Tensor source, target;
  Axis rows, columns;

 private:
  Task(const Tensor& x, const Tensor& y, Interpolation interpolation, bool backward)
      : source(backward ? y : x),
        target(backward ? x : y),
        rows(x.sizes[2], y.sizes[2], interpolation, backward),
        columns(x.sizes[3], y.sizes[3], interpolation, backward) {}
};

// Calls add(row, column, weight) for each source pixel of a target pixel, in a fixed order.
template <class Add>
CORTADO_HOST_DEVICE void for_each_source(const Axis& rows, const Axis& columns, int64_t row,
                                         int64_t column, const Add& add) {
  const int64_t left = columns.first(column), right = columns.last(column);
  for (int64_t i = rows.first(row), bottom = rows.last(row); i <= bottom; ++i) {
    for (int64_t j = left; j <= right; ++j) {
      const float weight = rows.weight(row, i) * columns.weight(column, j);
      if (weight != 0) add(i, j, weight);
    }
  }
}

Offer cpu_resize(const Task& task, double bytes, const Device& device);
Offer general_resize(const Task& task, double bytes, const Device& device);

}  // namespace cortado::resize
