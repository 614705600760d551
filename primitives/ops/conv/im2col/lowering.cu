#include "ops/conv/im2col/lowering.hpp"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv {
namespace {

constexpr int kThreads = 256;

// Leaves the channel in `index`. The engine keeps the column matrix below 2^31 elements.
CORTADO_DEVICE void split_pixel(uint32_t& index, const int64_t (&sizes)[kConvAxes],
                                int64_t (&place)[kConvAxes]) {
#pragma unroll
  for (int axis = kConvAxes - 1; axis >= 0; --axis) {
    place[axis] = index % static_cast<uint32_t>(sizes[axis]);
    index /= static_cast<uint32_t>(sizes[axis]);
  }
}

// Calls visit(tap, shifts) for each tap. See Lowering::shift().
template <class Visit>
CORTADO_DEVICE void for_each_tap(const ConvShape& s, Visit visit) {
  const auto shift = [&](int axis, int64_t tap) {
    return (s.flip ? s.filter[axis] - 1 - tap : tap) * s.dilation[axis] - s.pad[axis];
  };
  int64_t tap = 0;
#pragma unroll 1
  for (int64_t d = 0; d < s.filter[0]; ++d) {
#pragma unroll 1
    for (int64_t h = 0; h < s.filter[1]; ++h) {
#pragma unroll 1
      for (int64_t w = 0; w < s.filter[2]; ++w) {
        const int64_t shifts[kConvAxes] = {shift(0, d), shift(1, h), shift(2, w)};
        visit(tap++, shifts);
      }
    }
  }
}

// A thread takes one channel of one output pixel.
__global__ void im2col(const Lowering lowering, const ConvOperands operands, void* columns) {
  const ConvShape& s = lowering.shape;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  uint32_t channel = index;
  int64_t place[kConvAxes];
  split_pixel(channel, s.output, place);
  if (channel >= s.group_c()) return;
  const int64_t pixel = index - channel * s.output_pixels();
  for_each_tap(s, [&](int64_t tap, const int64_t* shifts) {
    int64_t offset = lowering.plane(lowering.x, channel);
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < kConvAxes; ++axis) {
      const int64_t input = place[axis] * s.stride[axis] + shifts[axis];
      inside &= input >= 0 && input < s.input[axis];
      offset += input * lowering.x.spatial[axis];
    }
    store_from_float(operands.type, columns, lowering.row_start(tap, channel) + pixel,
                     inside ? load_as_float(operands.type, operands.source, offset) : 0);
  });
}

// A thread takes one element of dx.
__global__ void col2im(const Lowering lowering, const ConvOperands operands, const float* columns) {
  const ConvShape& s = lowering.shape;
  uint32_t channel = blockIdx.x * kThreads + threadIdx.x;
  int64_t place[kConvAxes];
  split_pixel(channel, s.input, place);
  if (channel >= s.group_c()) return;
  float sum = 0;
  for_each_tap(s, [&](int64_t tap, const int64_t* shifts) {
    int64_t pixel = 0;
#pragma unroll
    for (int axis = 0; axis < kConvAxes; ++axis) {
      const int64_t reach = place[axis] - shifts[axis];
      if (reach < 0) return;
      const int64_t output = reach / s.stride[axis];
      if (output * s.stride[axis] != reach || output >= s.output[axis]) return;
      pixel = pixel * s.output[axis] + output;
    }
    sum += columns[lowering.row_start(tap, channel) + pixel];
  });
  const auto offset = [&](const ConvStrides& strides) {
    return lowering.plane(strides, channel) + place[0] * strides.spatial[0] +
           place[1] * strides.spatial[1] + place[2] * strides.spatial[2];
  };
  store_target(operands, offset(lowering.x), offset(lowering.addend),
               lowering.first_channel + channel, sum);
}

Launch one_thread_each(int64_t count) {
  return {static_cast<unsigned>(ceil_div(count, kThreads)), kThreads};
}

}  // namespace

void cuda_im2col(const Lowering& lowering, const ConvOperands& operands, void* columns,
                 const Stream& stream) {
  launch(im2col, one_thread_each(lowering.shape.group_c() * lowering.shape.output_pixels()), stream,
         lowering, operands, columns);
}

void cuda_col2im(const Lowering& lowering, const ConvOperands& operands, void* columns,
                 const Stream& stream) {
  launch(col2im, one_thread_each(lowering.shape.group_c() * lowering.shape.input_pixels()), stream,
         lowering, operands, static_cast<const float*>(columns));
}

}  // namespace cortado::conv
