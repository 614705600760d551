// Softmax along one axis, and its cross-entropy. Tensors have any floating types and any strides.
// Outputs are overwritten. A row that is all -inf gives probabilities of 0.
#pragma once

#include <optional>

#include "cortado/problem.hpp"

namespace cortado {

struct SoftmaxForward {
  Tensor x;
  Tensor y;
  int64_t axis = 1;
  bool log = false;

  static const Operation& operation();
};

struct SoftmaxBackward {
  Tensor y;
  Tensor dy;
  Tensor dx;
  int64_t axis = 1;
  bool log = false;

  static const Operation& operation();
};

// Labels are f32, truncated to integers, with the sizes of x but 1 at `axis`. A position whose
// label is `ignore` or out of range has no loss and no gradient; CheckRange reports the latter.
struct CrossEntropySettings {
  int64_t axis = 1;
  std::optional<int64_t> ignore;
  float smoothing = 0;  // the target is (1 - smoothing) * one-hot + smoothing / classes
};

// losses = -sum(target * log(max(softmax(x), FLT_MIN))), f32 with the sizes of the labels.
struct CrossEntropyForward {
  Tensor x;
  Tensor labels;
  Tensor losses;
  CrossEntropySettings settings;

  static const Operation& operation();
};

// dx = alpha * dloss * (softmax(x) - target)
struct CrossEntropyBackward {
  Tensor x;
  Tensor labels;
  Tensor dloss;  // optional: f32, one element
  Tensor dx;
  CrossEntropySettings settings;
  float alpha = 1;

  static const Operation& operation();
};

}  // namespace cortado
