// Attention: fields, checks and the list of engines.
#include <cmath>

#include "ops/attention/engines.hpp"
#include "ops/attention/reference.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

using attention::Task;

constexpr int64_t kLargestSize = 1'000'000'000;  // engines add two positions in 32 bits

template <class P>
void input_fields(P& p, Fields& f) {
  f.input("q", p.q);
  f.input("k", p.k);
  f.input("v", p.v);
}

void settings_fields(AttentionSettings& s, Fields& f) {
  f.setting("scale", s.scale);
  f.setting("causal", s.causal, {"none", "top_left", "bottom_right"});
  f.input("query_lengths", s.query_lengths);
  f.input("key_lengths", s.key_lengths);
  f.input("mask", s.mask);
  f.setting("dropout", s.dropout);
  f.input("random_key", s.random_key);
  f.setting("salt", s.salt);
  f.setting("math", s.math);
}

void fields(AttentionForward& p, Fields& f) {
  input_fields(p, f);
  f.output("y", p.y);
  f.output("log_sums", p.log_sums);
  settings_fields(p.settings, f);
}

void fields(AttentionBackward& p, Fields& f) {
  input_fields(p, f);
  f.input("y", p.y);
  f.input("log_sums", p.log_sums);
  f.input("dy", p.dy);
  f.output("dq", p.dq);
  f.output("dk", p.dk);
  f.output("dv", p.dv);
  settings_fields(p.settings, f);
}

void require_heads(const char* name, const Tensor& tensor) {
  require_floating(name, tensor);
  require(tensor.rank() == 4 && tensor.sizes[1] > 0 && tensor.sizes[3] > 0,
          "{} is {}, but must be batch x heads x length x head size, with heads and a size above 0",
          name, to_string(tensor.sizes));
  for (const int64_t size : tensor.sizes) {
    require(size <= kLargestSize, "{} is {}, but no axis may be longer than {}", name,
            to_string(tensor.sizes), kLargestSize);
  }
}

void require_sizes(const char* name, const Tensor& tensor, const Dims& sizes) {
  require_floating(name, tensor);
  require_tensor(name, tensor, tensor.type, sizes);
}

void require_lengths(const char* name, const Tensor& lengths, int64_t batch) {
  require_optional(name, lengths, lengths.type == DataType::f32 ? DataType::f32 : DataType::i32,
                   {batch});
}

void validate_settings(const AttentionSettings& s, const Dims& scores) {
  require(s.scale >= 0 && std::isfinite(s.scale),
          "scale is {}, but must be above 0, or 0 for 1 / sqrt(head size)", s.scale);
  require_lengths("query_lengths", s.query_lengths, scores[0]);
  require_lengths("key_lengths", s.key_lengths, scores[0]);
  if (s.mask) {
    require_floating("mask", s.mask);
    bool fits = s.mask.rank() == 4;
    for (int axis = 0; fits && axis < 4; ++axis) {
      fits = s.mask.sizes[axis] == 1 || s.mask.sizes[axis] == scores[axis];
    }
    require(fits, "mask is {}, but the scores are {}; give each axis that size or 1",
            to_string(s.mask.sizes), to_string(scores));
  }
  require(s.dropout >= 0 && s.dropout < 1, "dropout is {}, but must be at least 0 and below 1",
          s.dropout);
  if (s.dropout > 0 || s.random_key) {
    require_tensor("random_key", s.random_key, DataType::i32, {4});
    require(s.random_key.is_packed(), "random_key has gaps; give it a stride of 1");
  }
}

void validate(const AttentionForward& p) {
  require_heads("q", p.q);
  require_heads("k", p.k);
  require_heads("v", p.v);
  const int64_t batch = p.q.sizes[0], heads = p.q.sizes[1], queries = p.q.sizes[2];
  const int64_t key_heads = p.k.sizes[1], keys = p.k.sizes[2];
  require(heads % key_heads == 0, "q has {} heads, which is not a multiple of k's {}", heads,
          key_heads);
  require_sizes("k", p.k, {batch, key_heads, keys, p.q.sizes[3]});
  require_sizes("v", p.v, {batch, key_heads, keys, p.v.sizes[3]});
  require_sizes("y", p.y, {batch, heads, queries, p.v.sizes[3]});
  require_optional("log_sums", p.log_sums, DataType::f32, {batch, heads, queries});
  validate_settings(p.settings, {batch, heads, queries, keys});
}

void validate(const AttentionBackward& p) {
  validate(AttentionForward{p.q, p.k, p.v, p.y, p.log_sums, p.settings});
  require(static_cast<bool>(p.log_sums), "log_sums is missing; have the forward pass write it");
  require_sizes("dy", p.dy, p.y.sizes);
  require_sizes("dq", p.dq, p.q.sizes);
  require_sizes("dk", p.dk, p.k.sizes);
  require_sizes("dv", p.dv, p.v.sizes);
}

template <class P>
Operation define_direction(const char* name, void (*reference)(const P&, Values&)) {
  const auto on_task = [](Offer (*engine)(const Task&, const Device&)) {
    return [=](const P& p, const Device& device) { return engine(Task(p), device); };
  };
  const auto flop_rate = [](const P& p, const Device& device) {
    return matrix_flop_rate(device, p.q.type, p.settings.math);
  };
  return define<P>(
      {.name = name,
       .fields = [](P& p, Fields& f) { fields(p, f); },
       .validate = [](const P& p) { validate(p); },
       .flops = [](const P& p) { return Task(p).flops(); },
       .flop_rate = flop_rate,
       .reference = reference,
       .engines =
           {
               {"cpu", DeviceKind::cpu, on_task(attention::cpu_engine)},
#if CORTADO_WITH_CUDA
               {"general", DeviceKind::cuda, on_task(attention::general_engine)},
               {"sm80", DeviceKind::cuda, on_task(attention::sm80_engine)},
               {"whole_head", DeviceKind::cuda, on_task(attention::whole_head_engine)},
#endif
#if CORTADO_WITH_HOPPER
               {"sm90", DeviceKind::cuda, on_task(attention::sm90_engine)},
               {"sm90_whole_head", DeviceKind::cuda, on_task(attention::sm90_whole_head_engine)},
#endif
           }});
}

}  // namespace

const Operation& AttentionForward::operation() {
  static const Operation op = define_direction("attention_fwd", attention::forward_reference);
  return op;
}

const Operation& AttentionBackward::operation() {
  static const Operation op = define_direction("attention_bwd", attention::backward_reference);
  return op;
}

}  // namespace cortado
