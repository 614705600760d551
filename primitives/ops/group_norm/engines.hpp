// The engines of group norm, and the view of its operands that they share.
#pragma once

#include <cmath>

#include "ops/common/lines.hpp"
#include "ops/group_norm/adding.hpp"

namespace cortado::group_norm {

Offer cpu_forward(const GroupNormForward& p, const Device& device);
Offer cpu_backward(const GroupNormBackward& p, const Device& device);
Offer rows_forward(const GroupNormForward& p, const Device& device);
Offer rows_backward(const GroupNormBackward& p, const Device& device);
Offer rows_adding_forward(const AddingNormForward& p, const Device& device);
Offer rows_adding_backward(const AddingNormBackward& p, const Device& device);
Offer tiles_forward(const GroupNormForward& p, const Device& device);
Offer tiles_backward(const GroupNormBackward& p, const Device& device);
Offer general_forward(const GroupNormForward& p, const Device& device);
Offer general_backward(const GroupNormBackward& p, const Device& device);

struct Shape {
  int64_t samples, channels, pixels = 1, groups, group_channels;

  Shape(const Tensor& x, int64_t groups)
      : samples(x.sizes[0]),
        channels(x.sizes[1]),
        groups(groups),
        group_channels(channels / groups) {
    for (int axis = 2; axis < x.rank(); ++axis) pixels *= x.sizes[axis];
  }
  explicit Shape(const GroupNormForward& p) : Shape(p.x, p.groups) {}
  explicit Shape(const GroupNormBackward& p) : Shape(p.x, p.inverse_deviation.sizes[1]) {}

  CORTADO_HOST_DEVICE int64_t group_size() const { return group_channels * pixels; }
};

// An f32 [N, G], which may be absent.
struct PerGroup {
  float* data;
  int64_t sample_step, group_step;

  PerGroup(const Arguments& arguments, const Tensor& tensor)
      : data(arguments.data<float>(tensor)),
        sample_step(tensor ? tensor.strides[0] : 0),
        group_step(tensor ? tensor.strides[1] : 0) {}

  CORTADO_HOST_DEVICE float get(int64_t sample, int64_t group) const {
    return data != nullptr ? data[sample * sample_step + group * group_step] : 0;
  }
  CORTADO_HOST_DEVICE void set(int64_t sample, int64_t group, float value) const {
    if (data != nullptr) data[sample * sample_step + group * group_step] = value;
  }
};

// All of a problem but the tensors of x's sizes. Plain data, which a kernel can take by value.
struct Settings {
  Shape shape;
  bool centred;
  float epsilon = 0, beta = 0;
  PerGroup mean, inverse_deviation;
  Vector scale, shift, dscale, dshift;

  Settings(const GroupNormForward& p, const Arguments& arguments)
      : shape(p),
        centred(p.centred),
        epsilon(p.epsilon),
        mean(arguments, p.mean),
        inverse_deviation(arguments, p.inverse_deviation),
        scale(arguments, p.scale),
        shift(arguments, p.shift) {}
  Settings(const GroupNormBackward& p, const Arguments& arguments)
      : shape(p),
        centred(static_cast<bool>(p.mean)),
        beta(p.beta),
        mean(arguments, p.mean),
        inverse_deviation(arguments, p.inverse_deviation),
        scale(arguments, p.scale),
        dscale(arguments, p.dscale),
        dshift(arguments, p.dshift) {}

  CORTADO_HOST_DEVICE bool wants_channel_sums() const {
    return dscale.data != nullptr || dshift.data != nullptr;
  }
  // Takes a channel's sums of dy and of dy * x^.
  CORTADO_HOST_DEVICE void store_channel_sums(int64_t channel, float dy, float dy_x) const {
    if (dshift.data != nullptr) dshift[channel] = dy + (beta == 0 ? 0 : beta * dshift[channel]);
    if (dscale.data != nullptr) dscale[channel] = dy_x + (beta == 0 ? 0 : beta * dscale[channel]);
  }
};

}  // namespace cortado::group_norm
