// fprop, or dgrad at stride 1, as a filter that slides over a source image. A data gradient is a
// convolution of dy with the reversed filter.
#pragma once

#include "ops/conv/task.hpp"

namespace cortado::sm90 {

struct Sliding {
  explicit Sliding(const ConvTask& task) {
    const ConvShape& shape = task.shape;
    const bool backward = task.pass == ConvPass::dgrad;
    for (int axis = 0; axis < kConvAxes; ++axis) {
      source[axis] = backward ? shape.output[axis] : shape.input[axis];
      result[axis] = backward ? shape.input[axis] : shape.output[axis];
      reach[axis] = (shape.filter[axis] - 1) * shape.dilation[axis];
      first[axis] = backward ? shape.pad[axis] - reach[axis] : -shape.pad[axis];
    }
    source_channels = backward ? shape.group_k() : shape.group_c();
    result_channels = backward ? shape.group_c() : shape.group_k();
    reversed = shape.flip != backward;
  }

  int64_t source[kConvAxes];
  int64_t result[kConvAxes];
  int64_t reach[kConvAxes];  // from a window's first pixel to its last
  int64_t first[kConvAxes];  // where the first window starts
  int64_t source_channels;   // of one group, as is the next
  int64_t result_channels;
  bool reversed;  // the filter's last tap meets the window's first pixel
};

}  // namespace cortado::sm90
