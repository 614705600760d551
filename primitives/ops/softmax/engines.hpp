// The engines of softmax and cross-entropy. All but `rows` and `short` take every valid problem.
#pragma once

#include "cortado/softmax.hpp"
#include "plan/engine.hpp"
#include "runtime/numeric.hpp"

namespace cortado::softmax {

Offer cpu_forward(const SoftmaxForward& p, const Device& device);
Offer cpu_backward(const SoftmaxBackward& p, const Device& device);
Offer cpu_loss_forward(const CrossEntropyForward& p, const Device& device);
Offer cpu_loss_backward(const CrossEntropyBackward& p, const Device& device);

Offer rows_forward(const SoftmaxForward& p, const Device& device);
Offer rows_backward(const SoftmaxBackward& p, const Device& device);

Offer short_loss_forward(const CrossEntropyForward& p, const Device& device);
Offer short_loss_backward(const CrossEntropyBackward& p, const Device& device);

Offer general_forward(const SoftmaxForward& p, const Device& device);
Offer general_backward(const SoftmaxBackward& p, const Device& device);
Offer general_loss_forward(const CrossEntropyForward& p, const Device& device);
Offer general_loss_backward(const CrossEntropyBackward& p, const Device& device);

// The target distribution of cross-entropy, in the form that the engines use.
struct Target {
  int64_t classes;
  int64_t ignore;
  float hit;     // the label's extra weight
  float spread;  // every class's weight

  Target(const CrossEntropySettings& settings, int64_t length)
      : classes(length),
        ignore(settings.ignore.value_or(-1)),
        hit(1 - settings.smoothing),
        spread(length > 0 ? settings.smoothing / length : 0) {}

  // The class that a label names, or -1 if the position is not scored.
  CORTADO_HOST_DEVICE int64_t class_of(float label) const {
    if (!(label > -1 && label < 0x1p62F)) return -1;
    const auto index = static_cast<int64_t>(label);
    return index >= classes || index == ignore ? -1 : index;
  }
};

// -log(max(p, FLT_MIN)) from log(p).
CORTADO_HOST_DEVICE float surprise(float log_probability) {
  constexpr float kLogOfLeastFloat = -87.33654475F;
  return log_probability < kLogOfLeastFloat ? -kLogOfLeastFloat : 0 - log_probability;
}

}  // namespace cortado::softmax
