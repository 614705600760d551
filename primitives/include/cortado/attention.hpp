// Scaled dot-product attention. The scores are never stored, so memory is linear in the lengths.
//
//   scores = scale * q k^T + mask        y = dropout(softmax(scores)) v
//
//   q  [batch, heads, queries, head size]       k  [batch, key heads, keys, head size]
//   y  [batch, heads, queries, value size]      v  [batch, key heads, keys, value size]
//
// `heads` is a multiple of `key heads`, and consecutive heads share a key head. Tensors have any
// floating types and any strides. Outputs are overwritten, and may not overlap inputs.
//
// A query that sees no key has an output and a gradient of 0, and so has a key that no query sees.
// What is masked out may still be multiplied by 0, so padding must hold finite values.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

enum class Causal {
  none,
  top_left,      // query i sees keys 0 to i
  bottom_right,  // a sample's last query sees all its keys, and each earlier one a key fewer
};

struct AttentionSettings {
  float scale = 0;  // 0 stands for 1 / sqrt(head size)
  Causal causal = Causal::none;
  // Optional, i32 or f32 [batch]: positions from a sample's length on are padding. A length is
  // clamped to the tensor's.
  Tensor query_lengths;
  Tensor key_lengths;
  // Optional: [batch, heads, queries, keys], or 1 along any of these. -inf hides a key.
  Tensor mask;
  // This share of the probabilities is dropped, and the others are divided by 1 - dropout. Which
  // ones depends on the key and salt, as in formula::uniform, and on the position alone.
  float dropout = 0;
  Tensor random_key;
  int64_t salt = 0;
  Math math = Math::exact;
};

struct AttentionForward {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor y;
  // Optional, for the backward pass: f32 [batch, heads, queries], log(sum(exp(scores))).
  Tensor log_sums;
  AttentionSettings settings;

  static const Operation& operation();
};

// y, log_sums and the settings are the forward pass's. The mask gets no gradient.
struct AttentionBackward {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor y;
  Tensor log_sums;
  Tensor dy;
  Tensor dq;
  Tensor dk;
  Tensor dv;
  AttentionSettings settings;

  static const Operation& operation();
};

}  // namespace cortado
