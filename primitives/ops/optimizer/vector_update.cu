// The parameter update on the GPU: one launch, in which a block takes one entry of a table of
// chunks and a thread moves four parameters with 16-byte accesses.
//
// LARS and LAMB first need each segment's norms. With workspace an earlier launch sums them in 32
// parts; without, a block takes a whole segment, part by part. Both give the same bits.
#include <vector>

#include "cuda/kernel.cuh"
#include "ops/optimizer/engines.hpp"

namespace cortado::optimizer {
namespace {

constexpr int kThreads = 512;
constexpr int kChunkSize = 4 * kThreads;
constexpr int kNormParts = kWarpSize;

struct State {
  float* weights;
  const float* gradients;
  float* history;
  float* history2;  // null unless the rule uses it
  void* rounded;
  const float* rate;
  const int32_t* step;
  const float* gradient_scale;
  const int32_t* skip;
  DataType rounded_type;
  UpdateRule rule;
  bool aligned = true;
  Coefficients settings;

  State(const Update& p, const Arguments& args)
      : weights(args.data<float>(p.weights)),
        gradients(args.data<float>(p.gradients)),
        history(args.data<float>(p.history)),
        history2(has_two_histories(p.rule) ? args.data<float>(p.history2) : nullptr),
        rounded(args.data(p.rounded)),
        rate(args.data<float>(p.rate)),
        step(args.data<int32_t>(p.step)),
        gradient_scale(args.data<float>(p.gradient_scale)),
        skip(args.data<int32_t>(p.skip)),
        rounded_type(p.rounded.type),
        rule(p.rule),
        settings(p) {
    for (const Tensor* t : {&p.weights, &p.gradients, &p.history, &p.history2, &p.rounded}) {
      aligned = aligned && (!*t || t->alignment() == 16);
    }
  }

  CORTADO_DEVICE bool skipped() const { return skip != nullptr && *skip != 0; }

  CORTADO_DEVICE Coefficients coefficients(float rate_mult, float decay_mult) const {
    Coefficients k = settings;
    k.rate = *rate * rate_mult;
    k.decay *= decay_mult;
    if (gradient_scale != nullptr) k.gradient_scale = *gradient_scale;
    if (is_adam(rule)) k.correct_bias(rule, *step);
    return k;
  }

  CORTADO_DEVICE void update_one(const Coefficients& k, int64_t i) const {
    float w = weights[i];
    float h = history[i];
    float h2 = history2 != nullptr ? history2[i] : 0;
    k.apply(rule, gradients[i], w, h, h2);
    weights[i] = w;
    history[i] = h;
    if (history2 != nullptr) history2[i] = h2;
    if (rounded != nullptr) store_from_float(rounded_type, rounded, i, w);
  }

  CORTADO_DEVICE void update_four(const Coefficients& k, int64_t i) const {
    const auto four = [i](float* values) -> float4& {
      return *reinterpret_cast<float4*>(values + i);
    };
    const float4 g = *reinterpret_cast<const float4*>(gradients + i);
    float4 w = four(weights);
    float4 h = four(history);
    float4 h2 = {};
    if (history2 != nullptr) h2 = four(history2);
    k.apply(rule, g.x, w.x, h.x, h2.x);
    k.apply(rule, g.y, w.y, h.y, h2.y);
    k.apply(rule, g.z, w.z, h.z, h2.z);
    k.apply(rule, g.w, w.w, h.w, h2.w);
    four(weights) = w;
    four(history) = h;
    if (history2 != nullptr) four(history2) = h2;
    if (rounded == nullptr) return;
    static_cast<uint2*>(rounded)[i / 4] =
        rounded_type == DataType::bf16 ? uint2{pack_pair<bf16>(w.x, w.y), pack_pair<bf16>(w.z, w.w)}
                                       : uint2{pack_pair<f16>(w.x, w.y), pack_pair<f16>(w.z, w.w)};
  }
};

// The block's two sums for adapt_rate(), over one of a segment's parts.
template <UpdateRule kRule>
CORTADO_DEVICE float2 sum_squares(const State& s, const UpdateSegment& segment, int part) {
  const Coefficients k = s.coefficients(segment.rate_mult, segment.decay_mult);
  float2 sums = {};
#pragma unroll 8
  for (int64_t i = part * kThreads + threadIdx.x; i < segment.count; i += kNormParts * kThreads) {
    const int64_t at = segment.offset + i;
    const float w = s.weights[at];
    const float other = kRule == UpdateRule::lamb
                            ? k.lamb_direction(s.gradients[at], w, s.history[at], s.history2[at])
                            : s.gradients[at] * k.gradient_scale;
    sums = {fmaf(w, w, sums.x), fmaf(other, other, sums.y)};
  }
  __shared__ float2 warps[kThreads / kWarpSize];
  sums = {warp_sum(sums.x), warp_sum(sums.y)};
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) warps[threadIdx.x / kWarpSize] = sums;
  __syncthreads();
  sums = lane < kThreads / kWarpSize ? warps[lane] : float2{};
  return {warp_sum(sums.x), warp_sum(sums.y)};
}

template <UpdateRule kRule>
__global__ __launch_bounds__(kThreads) void segment_norms(State s, const UpdateSegment* segments,
                                                          float2* squares) {
  const float2 sums =
      sum_squares<kRule>(s, segments[blockIdx.x / kNormParts], blockIdx.x % kNormParts);
  if (threadIdx.x == 0) squares[blockIdx.x] = sums;
}

template <UpdateRule kRule>
__global__ __launch_bounds__(kThreads) void update_whole_segments(State s,
                                                                  const UpdateSegment* segments) {
  if (s.skipped()) return;
  const UpdateSegment segment = segments[blockIdx.x];
  Coefficients k = s.coefficients(segment.rate_mult, segment.decay_mult);
  float2 own = {};
  for (int part = 0; part < kNormParts && part * kThreads < segment.count; ++part) {
    const float2 sums = sum_squares<kRule>(s, segment, part);
    if (part == threadIdx.x % kWarpSize) own = sums;
    __syncthreads();  // before sum_squares() reuses its shared memory
  }
  k.adapt_rate(kRule, warp_sum(own.x), warp_sum(own.y));
  for (int64_t i = threadIdx.x; i < segment.count; i += kThreads)
    s.update_one(k, segment.offset + i);
}

__global__ __launch_bounds__(kThreads) void update_chunks(State s, const Chunk* chunks,
                                                          const float2* squares) {
  const Chunk chunk = chunks[blockIdx.x];  // no kernel writes the table
  wait_for_previous_kernel();
  Coefficients k = s.coefficients(chunk.rate_mult, chunk.decay_mult);
  if (s.skipped()) return;
  if (adapts_rate(s.rule)) {
    const float2 part = squares[chunk.segment * kNormParts + threadIdx.x % kWarpSize];
    k.adapt_rate(s.rule, warp_sum(part.x), warp_sum(part.y));
  }
  const int vector_end = s.aligned ? chunk.count / 4 * 4 : 0;
  const int thread = threadIdx.x;
  if (4 * thread < vector_end) s.update_four(k, chunk.offset + 4 * thread);
#pragma unroll 1
  for (int i = vector_end + thread; i < chunk.count; i += kThreads)
    s.update_one(k, chunk.offset + i);
}

template <class T>
Buffer upload(const std::vector<T>& table, const Device& device) {
  Buffer buffer(device, table.size() * sizeof(T));
  Stream stream(device);
  stream.copy(buffer.data(), table.data(), buffer.size());
  stream.synchronize();
  return buffer;
}

Kernel build(const Update& p, const Device& device, bool whole_segments) {
  const std::vector<Chunk> chunks = cut_into_chunks(p.segments, kChunkSize);
  if (chunks.empty()) return [](const Arguments&) {};
  const bool adapts = adapts_rate(p.rule);
  return [p, adapts, whole_segments, blocks = static_cast<unsigned>(chunks.size()),
          chunk_table = whole_segments ? Buffer() : upload(chunks, device),
          segment_table = adapts ? upload(p.segments, device) : Buffer()](const Arguments& args) {
    const State state(p, args);
    const auto count = static_cast<unsigned>(p.segments.size());
    const auto* segments = static_cast<const UpdateSegment*>(segment_table.data());
    auto* squares = static_cast<float2*>(args.workspace);
    using enum UpdateRule;
    const auto whole = p.rule == lamb ? update_whole_segments<lamb> : update_whole_segments<lars>;
    const auto norms = p.rule == lamb ? segment_norms<lamb> : segment_norms<lars>;
    if (whole_segments) return launch(whole, {count, kThreads}, args.stream, state, segments);
    if (adapts)
      launch(norms, {count * kNormParts, kThreads}, args.stream, state, segments, squares);
    launch(update_chunks, {.grid = blocks, .block = kThreads, .early = true}, args.stream, state,
           static_cast<const Chunk*>(chunk_table.data()), squares);
  };
}

}  // namespace

Offer vector_update(const Update& p, const Device& device) {
  const auto builder = [&](bool whole_segments) {
    return [p, device, whole_segments] { return build(p, device, whole_segments); };
  };
  if (!adapts_rate(p.rule)) {
    return {{{.seconds = streaming_seconds(p, device), .build = builder(false)}}};
  }
  return {{{.config = "chunks",
            .seconds = kLaunchSeconds + streaming_seconds(p, device, 0.6),
            .workspace_bytes = p.segments.size() * kNormParts * sizeof(float2),
            .build = builder(false)},
           {.config = "segments",
            .seconds = streaming_seconds(p, device, 0.05),
            .build = builder(true)}}};
}

}  // namespace cortado::optimizer
