// The Attention layer. It has no parameters: InnerProduct layers before and after it project.
#include "cortado/attention.hpp"

#include <array>

#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

// Samples x positions x channels, with the channels adjacent as the fast engines want them.
Tensor sequence(LayerCalls& calls, const Tensor& x) {
  if (x.type == calls.type() && x.strides[2] == 1) return x;
  return calls.compute(Tensor::packed(calls.type(), x.sizes), x);
}

// A view of a sequence as samples x heads x positions x head size.
Tensor split_heads(const Tensor& x, int64_t heads) {
  return x.reshape({x.sizes[0], x.sizes[1], heads, x.sizes[2] / heads}).value().transpose(1, 2);
}

// Queries, keys and values, from three sequences or side by side in one.
std::array<Tensor, 3> split_sources(const std::vector<Tensor>& sources, int64_t heads,
                                    int64_t key_heads) {
  if (sources.size() == 3) {
    return {split_heads(sources[0], heads), split_heads(sources[1], key_heads),
            split_heads(sources[2], key_heads)};
  }
  const Tensor all = split_heads(sources[0], heads + 2 * key_heads);
  return {all.slice(1, 0, heads), all.slice(1, heads, key_heads),
          all.slice(1, heads + key_heads, key_heads)};
}

AttentionSettings read_settings(Forward& f, int sources) {
  const proto::AttentionParameter& given = f.config().attention_param();
  AttentionSettings settings{.scale = given.scale(),
                             .causal = given.causal() ? Causal::top_left : Causal::none,
                             .math = f.math()};
  if (given.lengths()) {
    const Tensor keys = f.bottom(sources == 1 ? 0 : 1);
    settings.key_lengths = f.indices(sources, {keys.sizes[0]}, keys.sizes[1] + 1);
    if (sources == 1) settings.query_lengths = settings.key_lengths;
  }
  if (given.mask()) {
    const Tensor& mask = f.bottom(f.bottoms() - 1);
    require(mask.rank() <= 4, "the mask is {}, but may have 4 axes at most", to_string(mask.sizes));
    settings.mask = mask.along(4 - mask.rank(), 4);
  }
  require(given.dropout_ratio() >= 0 && given.dropout_ratio() < 1,
          "dropout_ratio is {}, but must be at least 0 and below 1", given.dropout_ratio());
  if (f.training() && given.dropout_ratio() > 0) {
    const Expression draw = f.random();
    settings.dropout = given.dropout_ratio();
    settings.random_key = draw.tensors().front();
    settings.salt = draw.number();
  }
  return settings;
}

void attention(Forward& f) {
  const proto::AttentionParameter& given = f.config().attention_param();
  const int64_t heads = given.num_heads();
  const int64_t key_heads = given.has_num_key_heads() ? given.num_key_heads() : heads;
  require(heads > 0 && key_heads > 0 && heads % key_heads == 0,
          "num_heads is {} and num_key_heads is {}; the first must be a multiple of the second, "
          "and both above 0",
          heads, key_heads);
  const int count = f.bottoms() - int{given.lengths()} - int{given.mask()};
  require(count == 1 || count == 3,
          "it has {} bottoms; give one for queries, keys and values together, or three, and then "
          "one each for `lengths` and `mask` if they are set",
          f.bottoms());
  require(!given.mask() || !f.needs_gradient(f.bottoms() - 1),
          "the mask gets no gradient; set propagate_down to false for it");

  std::vector<Tensor> sources;
  for (int i = 0; i < count; ++i) {
    const Tensor x = f.bottom(i);
    const int64_t parts = count == 1 ? heads + 2 * key_heads : i == 0 ? heads : key_heads;
    require(x.rank() == 3 && x.sizes[2] % parts == 0,
            "\"{}\" is {}, but must be samples x positions x channels, with channels that divide "
            "into {} heads",
            f.config().bottom(i), to_string(x.sizes), parts);
    sources.push_back(sequence(f, x));
  }
  const AttentionSettings settings = read_settings(f, count);
  const std::array<Tensor, 3> inputs = split_sources(sources, heads, key_heads);
  const auto& [q, k, v] = inputs;
  const Tensor top = Tensor::packed(f.type(), {q.sizes[0], q.sizes[2], heads * v.sizes[3]});
  const Tensor y = split_heads(top, heads);
  const Tensor log_sums = Tensor::packed(DataType::f32, {q.sizes[0], heads, q.sizes[2]});
  f.add(AttentionForward{q, k, v, y, log_sums, settings});
  f.set_top(0, top);

  f.on_backward([=](Backward& b) {
    std::vector<Tensor> gradients(count);
    for (int i = 0; i < count; ++i) gradients[i] = Tensor::packed(b.type(), sources[i].sizes);
    const auto [dq, dk, dv] = split_sources(gradients, heads, key_heads);
    const Tensor dy = split_heads(sequence(b, b.top(0)), heads);
    b.add(
        AttentionBackward{inputs[0], inputs[1], inputs[2], y, log_sums, dy, dq, dk, dv, settings});
    for (int i = 0; i < count; ++i) b.set_bottom(i, gradients[i]);
  });
}

const LayerType kAttention("Attention", attention, {.bottoms = {1, 5}});

}  // namespace
}  // namespace cortado::framework
