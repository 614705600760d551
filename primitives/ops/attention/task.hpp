// Both directions of attention in the one form that the engines work on.
#pragma once

#include <string>

#include "cortado/attention.hpp"
#include "ops/attention/dropout.hpp"
#include "plan/engine.hpp"
#include "runtime/numeric.hpp"

namespace cortado::attention {

// A forward pass is a backward pass's tensors less the gradients.
struct Task : AttentionBackward {
  explicit Task(const AttentionForward& p)
      : AttentionBackward{p.q, p.k, p.v, p.y, p.log_sums, {}, {}, {}, {}, p.settings} {}
  explicit Task(const AttentionBackward& p) : AttentionBackward(p) {}

  bool backward() const { return static_cast<bool>(dy); }
  // Two products forward and five backward, over the scores that a causal mask leaves.
  double flops() const;
  double bytes() const;
  // Whether scores need more than their position to become probabilities.
  bool has_extras() const { return settings.mask || settings.dropout > 0; }
};

// A tensor of up to four axes in memory. Axes of size 1 have a stride of 0, and so broadcast.
struct View {
  void* data = nullptr;
  DataType type = DataType::none;
  int64_t strides[4] = {};

  View() = default;
  View(const Tensor& tensor, const Arguments& args);

  CORTADO_HOST_DEVICE int64_t at(int sample, int head, int row, int column = 0) const {
    return sample * strides[0] + head * strides[1] + row * strides[2] + column * strides[3];
  }
};

// Which scores of one sample count.
struct Extent {
  int queries;
  int keys;
  int diagonal;  // query i sees no key beyond i + diagonal

  // A query sees the keys before this one.
  CORTADO_HOST_DEVICE int key_end(int query) const {
    const int end = query + diagonal + 1;
    return query >= queries || end < 0 ? 0 : end < keys ? end : keys;
  }
  // No earlier query sees this key.
  CORTADO_HOST_DEVICE int first_query(int key) const {
    return key >= keys ? INT32_MAX : key > diagonal ? key - diagonal : 0;
  }
};

// A task with its addresses: plain data, which kernels take by value.
struct Operands {
  int batch, heads, key_heads, queries, keys, head_size, value_size;
  int group;  // heads to a key head
  float scale;
  Causal causal;
  float dropout;
  float kept_scale;  // 1 / (1 - dropout)
  uint32_t dropout_threshold;
  int64_t salt;
  const uint32_t* random_key;
  View q, k, v, y, log_sums, dy, dq, dk, dv, mask, query_lengths, key_lengths;

  Operands() = default;
  Operands(const Task& task, const Arguments& args);

  CORTADO_HOST_DEVICE Extent extent(int sample) const {
    const int rows = length(query_lengths, sample, queries);
    const int columns = length(key_lengths, sample, keys);
    if (causal == Causal::none) return {rows, columns, columns};
    return {rows, columns, causal == Causal::top_left ? 0 : columns - rows};
  }

  CORTADO_HOST_DEVICE Dropout draws() const {
    const int down = ceil_div(queries, Dropout::kBlock), across = ceil_div(keys, Dropout::kBlock);
    uint64_t origin = 0;
    if (dropout > 0) {
      const uint32_t key[] = {random_key[0], random_key[1], random_key[2], random_key[3]};
      origin = pointwise::random_origin(key, salt, uint64_t{1} * heads * down * across);
    }
    return {origin, heads, down, across, dropout_threshold};
  }

  CORTADO_HOST_DEVICE float& log_sum(int sample, int head, int query) const {
    return static_cast<float*>(log_sums.data)[log_sums.at(sample, head, query)];
  }

 private:
  CORTADO_HOST_DEVICE static int length(const View& lengths, int sample, int most) {
    if (lengths.data == nullptr) return most;
    const int64_t at = lengths.at(sample, 0, 0);
    if (lengths.type == DataType::i32) {
      const int given = static_cast<const int32_t*>(lengths.data)[at];
      return given > most ? most : given > 0 ? given : 0;
    }
    const float given = static_cast<const float*>(lengths.data)[at];
    return given >= static_cast<float>(most) ? most : given > 0 ? static_cast<int>(given) : 0;
  }
};

}  // namespace cortado::attention
