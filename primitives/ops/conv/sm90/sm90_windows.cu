#include "ops/conv/sm90/task.hpp"
#include "ops/conv/sm90/windows.cuh"

namespace cortado::sm90 {
namespace {

int64_t last_origin(const Windows& windows, int axis) {
  return windows.first[axis] + int64_t{windows.count[axis].value - 1} * windows.step[axis];
}

}  // namespace

Windows forward_windows(const ConvShape& shape) {
  constexpr int64_t kFarOutOfRange = 1 << 20;
  Windows windows{.total = static_cast<uint32_t>(shape.n * shape.output_pixels()),
                  .volume = shape.axes == 3};
  for (int axis = 0; axis < kConvAxes; ++axis) {
    windows.count[axis] = Divisor(shape.output[axis]);
    windows.first[axis] = -static_cast<int>(std::min(shape.pad[axis], kFarOutOfRange));
    windows.step[axis] = shape.output[axis] == 1
                             ? 1
                             : static_cast<int>(std::min(shape.stride[axis], kFarOutOfRange));
  }
  return windows;
}

bool tma_can_address(const Windows& windows, const int64_t* sizes, const int64_t* reach) {
  const int64_t span = windows.volume ? 32 : 256;
  const auto fits = [&](int64_t corner) { return corner >= -span / 2 && corner < span / 2; };
  for (int axis = 0; axis < kConvAxes; ++axis) {
    if (!fits(windows.first[axis]) || !fits(last_origin(windows, axis) - (sizes[axis] - 1)) ||
        windows.step[axis] > 8 || reach[axis] >= span) {
      return false;
    }
  }
  return true;
}

CUtensorMap windows_map(const Windows& windows, const Tensor& image, const void* data, int pixels) {
  Dims sizes = {image.sizes[1]};
  Dims strides = {pixel_pitch(image)};
  Dims first;
  Dims last;
  Dims step;
  for (int axis = kConvAxes - 1; axis >= (windows.volume ? 0 : 1); --axis) {
    const int tensor_axis = image.rank() - kConvAxes + axis;
    sizes.push_back(tensor_axis >= 2 ? image.sizes[tensor_axis] : 1);
    strides.push_back(strides.back() * sizes.back());
    first.push_back(windows.first[axis]);
    last.push_back(last_origin(windows, axis));
    step.push_back(windows.step[axis]);
  }
  sizes.push_back(image.sizes[0]);
  return im2col_map(data, sizes, strides, first, last, step, pixels, image.type);
}

CUtensorMap boxes_map(const Tensor& image, const void* data, int columns, int rows) {
  Dims sizes = {image.sizes[1]};
  Dims strides = {pixel_pitch(image)};
  for (int axis = image.rank() - 1; axis >= image.rank() - kConvAxes; --axis) {
    sizes.push_back(axis >= 2 ? image.sizes[axis] : 1);
    strides.push_back(strides.back() * sizes.back());
  }
  sizes.push_back(image.sizes[0]);
  return tiled_map(data, sizes, strides,
                   {kRowBytes / static_cast<int>(size_of(image.type)), columns, rows, 1, 1},
                   image.type);
}

CUtensorMap filter_map(const ConvShape& shape, DataType type, const void* data, int filters) {
  const int64_t filter_row = shape.taps() * shape.group_c();
  return tiled_map(data, {shape.group_c(), shape.taps(), shape.group_k(), shape.groups},
                   {shape.group_c(), filter_row, shape.group_k() * filter_row},
                   {kRowBytes / static_cast<int>(size_of(type)), 1, filters, 1}, type);
}

}  // namespace cortado::sm90
