// The engines of the parameter update, and the arithmetic that they share.
#pragma once

#include <cmath>

#include "cortado/optimizer.hpp"
#include "plan/engine.hpp"
#include "runtime/numeric.hpp"

namespace cortado::optimizer {

Offer cpu_update(const Update& p, const Device& device);
Offer vector_update(const Update& p, const Device& device);

CORTADO_HOST_DEVICE constexpr bool decouples_decay(UpdateRule rule) {
  return rule == UpdateRule::adamw || rule == UpdateRule::lamb;
}

CORTADO_HOST_DEVICE constexpr bool is_adam(UpdateRule rule) {
  return rule == UpdateRule::adam || decouples_decay(rule);
}

// Whether each segment's rate depends on two norms over it.
CORTADO_HOST_DEVICE constexpr bool adapts_rate(UpdateRule rule) {
  return rule == UpdateRule::lars || rule == UpdateRule::lamb;
}

CORTADO_HOST_DEVICE constexpr bool has_two_histories(UpdateRule rule) {
  return is_adam(rule) || rule == UpdateRule::adadelta;
}

// The numbers that update one segment in one step.
struct Coefficients {
  float momentum, momentum2, delta, decay, trust;
  bool l1;
  float rate = 0;
  float gradient_scale = 1;
  float correction = 1;  // Adam's, for the bias of its histories

  explicit Coefficients(const Update& p)
      : momentum(p.momentum),
        momentum2(p.momentum2),
        delta(p.delta),
        decay(p.decay),
        trust(p.trust),
        l1(p.l1) {}

  CORTADO_HOST_DEVICE void correct_bias(UpdateRule rule, int32_t step) {
    // 1 - m^t, without the cancellation that it has while t is small.
    const float t = static_cast<float>(step) + 1;
    const float root = sqrtf(-expm1f(t * logf(momentum2)));
    correction = root / -expm1f(t * logf(momentum));
    if (decouples_decay(rule)) delta *= root;
  }

  // From the segment's sums of squares of the weights, and of the scaled gradients for LARS or of
  // lamb_direction() for LAMB.
  CORTADO_HOST_DEVICE void adapt_rate(UpdateRule rule, float weight_squares, float other_squares) {
    const float w = sqrtf(weight_squares);
    const float other = sqrtf(other_squares);
    if (decay == 0 || w == 0 || other == 0) return;
    rate *= rule == UpdateRule::lamb ? w / other : trust * w / (other + decay * w);
  }

  CORTADO_HOST_DEVICE float penalty_of(float w) const {
    const float sign = (w > 0 ? 1.0F : 0.0F) - (w < 0 ? 1.0F : 0.0F);
    return decay * (l1 ? sign : w);
  }

  // Takes g into both histories, and returns the step for a rate of 1.
  CORTADO_HOST_DEVICE float adam_direction(float g, float& h, float& h2) const {
    h = momentum * h + (1 - momentum) * g;
    h2 = momentum2 * h2 + (1 - momentum2) * g * g;
    return correction * h / (sqrtf(h2) + delta);
  }

  // What apply() is going to multiply by the rate.
  CORTADO_HOST_DEVICE float lamb_direction(float g, float w, float h, float h2) const {
    return adam_direction(g * gradient_scale, h, h2) + penalty_of(w);
  }

  CORTADO_HOST_DEVICE void apply(UpdateRule rule, float g, float& w, float& h, float& h2) const {
    const float penalty = penalty_of(w);
    g = g * gradient_scale + (decouples_decay(rule) ? 0 : penalty);
    switch (rule) {
      case UpdateRule::sgd:
      case UpdateRule::lars:
        h = momentum * h + rate * g;
        w -= h;
        break;
      case UpdateRule::nesterov:
        h = momentum * h + rate * g;
        w -= momentum * h + rate * g;
        break;
      case UpdateRule::adagrad:
      case UpdateRule::rmsprop:
        h = rule == UpdateRule::adagrad ? h + g * g : momentum2 * h + (1 - momentum2) * g * g;
        w -= rate * g / (sqrtf(h) + delta);
        break;
      case UpdateRule::adadelta:
        h = momentum * h + (1 - momentum) * g * g;
        g *= sqrtf((h2 + delta) / (h + delta));
        h2 = momentum * h2 + (1 - momentum) * g * g;
        w -= rate * g;
        break;
      case UpdateRule::adam:
      case UpdateRule::adamw:
      case UpdateRule::lamb:
        w -= rate * (adam_direction(g, h, h2) + (decouples_decay(rule) ? penalty : 0));
        break;
    }
  }
};

// A piece of a segment, small enough to be one thread's or one block's work.
struct Chunk {
  int64_t offset;
  int32_t count;
  int32_t segment;
  float rate_mult;
  float decay_mult;
};

std::vector<Chunk> cut_into_chunks(const std::vector<UpdateSegment>& segments, int32_t size);

}  // namespace cortado::optimizer
