// Convolution as matrix products whose first operand is never built.
//
// A row of that operand is one pixel of the *target* image, and holds the *source* pixels under
// each tap. The forward pass has source x and target y; the data gradient has source dy and target
// dx. Both compute, for each group,
//
//   target[row, column] = sum over tap, channel of source[row, tap, channel] * w[column, tap,
//   channel]
//
// The weight gradient has source x and target dy, and sums over the rows instead.
//
// The target's pixels are dealt into *phases*, each a product of its own. There is one phase, with
// two exceptions. A strided data gradient has one for each remainder of the stride, since those
// pixels meet the same taps and no others: no product with a skipped pixel is computed. An unshared
// filter has one for each pixel.
#pragma once

#include "ops/conv/shape.hpp"
#ifndef __CUDACC_RTC__
#include "ops/conv/task.hpp"
#endif

namespace cortado::conv {

// One spatial axis of one phase.
struct PhaseAxis {
  int64_t rows;
  int64_t taps;  // may be 0
  // The source pixel is origin + row * step + tap * tap_step, and reads as 0 outside the image.
  int64_t origin;
  int64_t step;
  int64_t tap_step;
  // The target pixel is first + row * spacing.
  int64_t first;
  int64_t spacing;
  // The tap lies filter_offset + tap * filter_stride elements into w.
  int64_t filter_offset;
  int64_t filter_stride;
};

struct Phase {
  PhaseAxis axis[kConvAxes];

  CORTADO_HOST_DEVICE int64_t pixels() const { return axis[0].rows * axis[1].rows * axis[2].rows; }
  CORTADO_HOST_DEVICE int64_t taps() const { return axis[0].taps * axis[1].taps * axis[2].taps; }
};

// Plain data, which a kernel can take by value.
struct ImplicitGemm {
#ifndef __CUDACC_RTC__
  explicit ImplicitGemm(const ConvTask& task);
#endif

  // From here on, a pixel's offset in the target is its number.
  void number_pixels();

  CORTADO_HOST_DEVICE int64_t phase_count() const { return phases[0] * phases[1] * phases[2]; }

  // No phase has more rows than the first.
  CORTADO_HOST_DEVICE Phase phase(int64_t index) const {
    return {{phase_axis(0, index / phases[2] / phases[1]),
             phase_axis(1, index / phases[2] % phases[1]), phase_axis(2, index % phases[2])}};
  }

  CORTADO_HOST_DEVICE PhaseAxis phase_axis(int axis, int64_t index) const {
    return pass == ConvPass::dgrad ? backward_axis(axis, index) : forward_axis(axis, index);
  }

  ConvPass pass;
  ConvShape shape;
  int64_t channels;  // of the source, in one group
  int64_t columns;   // the target's channels in one group
  int64_t source_size[kConvAxes];
  int64_t phases[kConvAxes];
  ConvStrides source;
  ConvStrides target;
  ConvStrides addend;
  ConvStrides filter;
  int64_t filter_group_stride;
  int64_t filter_column_stride;
  int64_t filter_channel_stride;

 private:
  // Points the axis at the taps `first`, `first + period`, ..., counted along the image.
  CORTADO_HOST_DEVICE void select_taps(PhaseAxis& a, int axis, int64_t first,
                                       int64_t period) const {
    a.filter_offset = (shape.flip ? shape.filter[axis] - 1 - first : first) * filter.spatial[axis];
    a.filter_stride = (shape.flip ? -period : period) * filter.spatial[axis];
  }

  CORTADO_HOST_DEVICE PhaseAxis forward_axis(int axis, int64_t index) const {
    PhaseAxis a = {.rows = shape.unshared ? 1 : shape.output[axis],
                   .taps = shape.filter[axis],
                   .origin = index * shape.stride[axis] - shape.pad[axis],
                   .step = shape.stride[axis],
                   .tap_step = shape.dilation[axis],
                   .first = index,
                   .spacing = 1};
    select_taps(a, axis, 0, 1);
    a.filter_offset += index * filter.position[axis];
    return a;
  }

  // Pixel h of dx meets tap r at pixel (h + pad - r * dilation) / stride of dy, where that divides.
  CORTADO_HOST_DEVICE PhaseAxis backward_axis(int axis, int64_t index) const {
    const int64_t stride = shape.stride[axis];
    const int64_t period = tap_period_[axis];
    const auto reach = [&](int64_t tap) {
      return index + shape.pad[axis] - tap * shape.dilation[axis];
    };
    // Unshared filters exist only for the pixels of dy, so taps outside it are left out.
    const auto meets = [&](int64_t tap) {
      return reach(tap) % stride == 0 &&
             (!shape.unshared || (reach(tap) >= 0 && reach(tap) / stride < shape.output[axis]));
    };
    int64_t first_tap = 0;
    while (first_tap < shape.filter[axis] && !meets(first_tap)) ++first_tap;
    int64_t taps = ceil_div(shape.filter[axis] - first_tap, period);
    while (shape.unshared && taps > 0 && !meets(first_tap + (taps - 1) * period)) --taps;

    PhaseAxis a = {.rows = shape.unshared ? 1 : ceil_div(shape.input[axis] - index, stride),
                   .taps = taps,
                   .origin = reach(first_tap) / stride,
                   .step = 1,
                   .tap_step = -(period * shape.dilation[axis] / stride),
                   .first = index,
                   .spacing = stride};
    select_taps(a, axis, first_tap, period);
    a.filter_offset += a.origin * filter.position[axis];
    a.filter_stride += a.tap_step * filter.position[axis];
    return a;
  }

  int64_t tap_period_[kConvAxes];  // taps this far apart meet the same pixels of dx
};

}  // namespace cortado::conv
