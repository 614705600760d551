#include "ops/conv/implicit_gemm.hpp"

#include <algorithm>
#include <numeric>

namespace cortado::conv {

ImplicitGemm::ImplicitGemm(const ConvTask& task) : pass(task.pass), shape(task.shape) {
  const bool backward = pass == ConvPass::dgrad;
  channels = backward ? shape.group_k() : shape.group_c();
  columns = backward ? shape.group_c() : shape.group_k();
  source = conv_strides(task.source(), shape);
  target = conv_strides(task.target(), shape);
  addend = conv_strides(task.addend, shape);
  filter = conv_strides(task.w, shape);
  filter_group_stride = shape.group_k() * filter.outer;
  filter_column_stride = backward ? filter.channel : filter.outer;
  filter_channel_stride = backward ? filter.outer : filter.channel;
  for (int axis = 0; axis < kConvAxes; ++axis) {
    source_size[axis] = backward ? shape.output[axis] : shape.input[axis];
    const int64_t target_size = backward ? shape.input[axis] : shape.output[axis];
    phases[axis] = shape.unshared ? target_size
                   : backward     ? std::min(shape.stride[axis], target_size)
                                  : 1;
    tap_period_[axis] = shape.stride[axis] / std::gcd(shape.stride[axis], shape.dilation[axis]);
  }
}

void ImplicitGemm::number_pixels() {
  target.outer = 1;
  for (int axis = kConvAxes - 1; axis >= 0; --axis) {
    target.spatial[axis] = target.outer;
    target.outer *= pass == ConvPass::dgrad ? shape.input[axis] : shape.output[axis];
  }
}

}  // namespace cortado::conv
