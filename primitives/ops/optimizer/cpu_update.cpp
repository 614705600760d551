// The parameter update on the CPU.
#include <functional>
#include <vector>

#include "ops/optimizer/engines.hpp"
#include "runtime/parallel.hpp"

namespace cortado::optimizer {
namespace {

constexpr int32_t kChunkSize = 4096;
constexpr int64_t kChunksPerThread = 4;

template <UpdateRule kRule>
[[gnu::always_inline]] inline void apply_rule(Coefficients k, int32_t n, const float* g, float* w,
                                              float* h, float* h2) {
#pragma omp simd
  for (int32_t i = 0; i < n; ++i) {
    float second = has_two_histories(kRule) ? h2[i] : 0;
    k.apply(kRule, g[i], w[i], h[i], second);
    if (has_two_histories(kRule)) h2[i] = second;
  }
}

[[gnu::flatten]] CORTADO_VECTORIZED void update_chunk(UpdateRule rule, Coefficients k, int32_t n,
                                                      const float* g, float* w, float* h,
                                                      float* h2) {
  using enum UpdateRule;
  switch (rule) {
    case sgd:
    case lars: return apply_rule<sgd>(k, n, g, w, h, h2);
    case nesterov: return apply_rule<nesterov>(k, n, g, w, h, h2);
    case adagrad: return apply_rule<adagrad>(k, n, g, w, h, h2);
    case rmsprop: return apply_rule<rmsprop>(k, n, g, w, h, h2);
    case adadelta: return apply_rule<adadelta>(k, n, g, w, h, h2);
    case adam: return apply_rule<adam>(k, n, g, w, h, h2);
    case adamw:
    case lamb: return apply_rule<adamw>(k, n, g, w, h, h2);
  }
}

CORTADO_VECTORIZED double sum_squares(int32_t n, const float* values) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int32_t i = 0; i < n; ++i) sum += static_cast<double>(values[i]) * values[i];
  return sum;
}

// `of_chunk` gives a chunk's sum.
std::vector<double> segment_sums(const Update& p, const std::vector<Chunk>& chunks,
                                 const std::function<double(const Chunk&)>& of_chunk) {
  std::vector<double> parts(chunks.size());
  parallel_for(chunks.size(), kChunksPerThread, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) parts[i] = of_chunk(chunks[i]);
  });
  std::vector<double> sums(p.segments.size());
  for (size_t i = 0; i < chunks.size(); ++i) sums[chunks[i].segment] += parts[i];
  return sums;
}

void run(const Update& p, const std::vector<Chunk>& chunks, const Arguments& args) {
  if (p.skip && *args.data<int32_t>(p.skip) != 0) return;
  auto* weights = args.data<float>(p.weights);
  const auto* gradients = args.data<float>(p.gradients);
  auto* history = args.data<float>(p.history);
  auto* history2 = args.data<float>(p.history2);
  auto* rounded = args.data<uint16_t>(p.rounded);
  Coefficients common(p);
  common.rate = *args.data<float>(p.rate);
  if (p.gradient_scale) common.gradient_scale = *args.data<float>(p.gradient_scale);
  if (is_adam(p.rule)) common.correct_bias(p.rule, *args.data<int32_t>(p.step));
  const auto coefficients = [&](const Chunk& chunk) {
    Coefficients k = common;
    k.rate *= chunk.rate_mult;
    k.decay *= chunk.decay_mult;
    return k;
  };
  std::vector<double> weight_squares, other_squares;
  if (adapts_rate(p.rule)) {
    weight_squares = segment_sums(p, chunks, [&](const Chunk& chunk) {
      return sum_squares(chunk.count, weights + chunk.offset);
    });
    other_squares = segment_sums(p, chunks, [&](const Chunk& chunk) {
      const Coefficients k = coefficients(chunk);
      const int64_t at = chunk.offset;
      if (p.rule == UpdateRule::lars)
        return sum_squares(chunk.count, gradients + at) * k.gradient_scale * k.gradient_scale;
      float directions[kChunkSize];
#pragma omp simd
      for (int64_t i = at; i < at + chunk.count; ++i)
        directions[i - at] = k.lamb_direction(gradients[i], weights[i], history[i], history2[i]);
      return sum_squares(chunk.count, directions);
    });
  }
  parallel_for(chunks.size(), kChunksPerThread, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      const auto [at, count, segment, rate_mult, decay_mult] = chunks[i];
      Coefficients k = coefficients(chunks[i]);
      if (adapts_rate(p.rule))
        k.adapt_rate(p.rule, weight_squares[segment], other_squares[segment]);
      update_chunk(p.rule, k, count, gradients + at, weights + at, history + at,
                   p.history2 ? history2 + at : nullptr);
      if (p.rounded) from_floats(p.rounded.type, weights + at, rounded + at, 1, count);
    }
  });
}

}  // namespace

Offer cpu_update(const Update& p, const Device& device) {
  return offer(streaming_seconds(p, device), [p, chunks = cut_into_chunks(p.segments, kChunkSize)](
                                                 const Arguments& args) { run(p, chunks, args); });
}

}  // namespace cortado::optimizer
