// Caffe's im2col and col2im, for one group of one image.
#pragma once

#include "ops/conv/operands.hpp"

namespace cortado::conv {

// The column matrix has a row of output pixels for each tap and channel, in the filter's order.
struct Lowering {
  CORTADO_HOST_DEVICE int64_t row_start(int64_t tap, int64_t channel) const {
    return (tap * tap_rows + channel * channel_rows) * shape.output_pixels();
  }
  // What a tap adds to output * stride to give the input pixel.
  CORTADO_HOST_DEVICE int64_t shift(int axis, int64_t tap) const {
    for (int inner = kConvAxes - 1; inner > axis; --inner) tap /= shape.filter[inner];
    tap %= shape.filter[axis];
    return (shape.flip ? shape.filter[axis] - 1 - tap : tap) * shape.dilation[axis] -
           shape.pad[axis];
  }
  CORTADO_HOST_DEVICE int64_t plane(const ConvStrides& strides, int64_t channel) const {
    return image * strides.outer + (first_channel + channel) * strides.channel;
  }

  ConvShape shape;
  ConvStrides x;  // or dx
  ConvStrides addend;
  int64_t tap_rows;
  int64_t channel_rows;
  int64_t image;
  int64_t first_channel;
};

// im2col copies the operands' source into columns of its type. col2im adds up FP32 columns, and
// blends the sums into the operands' target.
using Lower = void(const Lowering&, const ConvOperands&, void* columns, const Stream&);
Lower cpu_im2col;
Lower cpu_col2im;
Lower cuda_im2col;
Lower cuda_col2im;

}  // namespace cortado::conv
