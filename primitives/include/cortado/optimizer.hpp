// The parameter update: every parameter of a net in one launch.
#pragma once

#include <vector>

#include "cortado/problem.hpp"

namespace cortado {

// With r = rate * rate_mult, u = momentum, and h and h2 the two histories, w decreases by:
enum class UpdateRule {
  sgd,       // h = u h + r g
  nesterov,  // (1 + u) h' - u h, where h' = u h + r g replaces h
  adagrad,   // r g / (sqrt(h) + delta), after h += g^2
  rmsprop,   // the same, after h = momentum2 h + (1 - momentum2) g^2
  adadelta,  // r q, where h = u h + (1 - u) g^2, q = g sqrt((h2 + delta) / (h + delta)),
             // and then h2 = u h2 + (1 - u) q^2
  adam,      // r sqrt(1 - momentum2^t) / (1 - u^t) h / (sqrt(h2) + delta), with t = step + 1,
             // after h = u h + (1 - u) g and h2 = momentum2 h2 + (1 - momentum2) g^2
  adamw,     // PyTorch's AdamW: decay is left out of g, and r * decay * w is added to the step
  lars,      // sgd, with each segment's r times trust |w| / (|g| + decay |w|), the norms taken
             // before decay joins g; the factor is 1 where the decay or either norm is 0
  lamb,      // adamw, with each segment's r times |w| / |q|, where r q is adamw's step; the factor
             // is 1 where the decay or either norm is 0
};

// One parameter's place in the flat buffers. Elements outside every segment are left alone.
struct UpdateSegment {
  int64_t offset = 0;  // a multiple of 8
  int64_t count = 0;
  float rate_mult = 1;
  float decay_mult = 1;
};

// g = gradient_scale * gradients + decay * decay_mult * (l1 ? sign(w) : w), and then the rule.
// What changes between steps is read from device memory, so that a replayed graph sees it.
struct Update {
  // Packed f32 vectors of one length.
  Tensor weights;
  Tensor gradients;
  Tensor history;
  Tensor history2;  // adadelta, adam, adamw and lamb
  Tensor rounded;   // optional output: the new weights as f16 or bf16
  // One element each.
  Tensor rate;            // f32
  Tensor step;            // i32, the updates made so far: adam, adamw and lamb
  Tensor gradient_scale;  // optional f32: clipping, iter_size and loss scaling
  Tensor skip;            // optional i32: nothing is written unless it is 0

  std::vector<UpdateSegment> segments;
  UpdateRule rule = UpdateRule::sgd;
  float momentum = 0;
  float momentum2 = 0.999F;
  float delta = 1e-8F;
  float decay = 0;
  bool l1 = false;
  float trust = 0.001F;

  static const Operation& operation();
};

}  // namespace cortado
