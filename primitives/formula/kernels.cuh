// The two kernels that run formulas. F is a struct that kernel_source.cpp writes, with:
//
//   Index, Parameters, the k... constants and the count_...() functions
//   advance_kept() and advance_reduced(), which move every cursor to one step of the loops
//   Fixed and load_fixed(): the operands that stay the same along the reduced loops
//   Inputs and load_inputs(): the others. Both hold a vector of kWidth elements
//   of each Held, prepare() and evaluate(), which work on one element (device_code.hpp)
//   store_outputs() and store_totals()
#pragma once

#include "cuda/formula_math.cuh"
#include "formula/packs.cuh"
#include "formula/random.hpp"

namespace cortado::pointwise {

CORTADO_DEVICE uint64_t origin_at(const char* words, uint64_t step, uint64_t salt,
                                  uint64_t sample_size) {
  const auto* key = reinterpret_cast<const uint32_t*>(words);
  return random_origin({key[0], key[step], key[2 * step], key[3 * step]}, salt, sample_size);
}

// What a thread works out once, and then uses for each vector.
template <class F>
struct Evaluator {
  using Cursors = typename F::Index[F::kCursors];

  CORTADO_DEVICE Evaluator(const typename F::Parameters& p, const Cursors& at)
      : origins(F::find_origins(p)) {
    typename F::Fixed fixed;
    F::load_fixed(p, at, fixed);
#pragma unroll
    for (int e = 0; e < F::kWidth; ++e) held[e] = F::prepare(p, fixed, e);
  }

  CORTADO_DEVICE void operator()(const typename F::Parameters& p, const Cursors& at,
                                 const typename F::Inputs& inputs,
                                 float (&results)[F::kOutputs + F::kReductions][F::kWidth]) const {
#pragma unroll
    for (int e = 0; e < F::kWidth; ++e) {
      float y[F::kOutputs + F::kReductions];
      F::evaluate(p, origins, at, held[e], inputs, e, y);
#pragma unroll
      for (int i = 0; i < F::kOutputs + F::kReductions; ++i) results[i][e] = y[i];
    }
  }

  typename F::Origins origins;
  typename F::Held held[F::kWidth];
};

// With nothing to reduce or hold. A thread takes kDepth vectors. All its loads come before its
// first store, which puts them in flight together and lets an output be an input. Past the end it
// loads the last vector again.
template <class F>
__global__ void __launch_bounds__(F::kThreads) pointwise(const typename F::Parameters p) {
  using Index = typename F::Index;
  const Index first = Index(blockIdx.x) * (F::kThreads * F::kDepth) + threadIdx.x;
  const Index count = F::count_kept(p);
  Index at[F::kDepth][F::kCursors] = {};
#pragma unroll
  for (int u = 0; u < F::kDepth; ++u) {
    const Index i = first + u * F::kThreads;
    F::advance_kept(p, i < count ? i : count - 1, at[u]);
  }
  wait_for_previous_kernel();
  typename F::Inputs inputs[F::kDepth];
#pragma unroll
  for (int u = 0; u < F::kDepth; ++u) F::load_inputs(p, at[u], inputs[u]);
  const Evaluator<F> evaluate(p, at[0]);
#pragma unroll
  for (int u = 0; u < F::kDepth; ++u) {
    float y[F::kOutputs][F::kWidth];
    evaluate(p, at[u], inputs[u], y);
    if (first + u * F::kThreads < count) F::store_outputs(p, at[u], y);
  }
}

// A thread's totals: of each reduction, one for each element of its vector if those differ in
// where they go (kAlongOutputs).
template <class F>
struct Totals {
  static constexpr int kEach = F::kAlongOutputs ? F::kWidth : 1;
  static constexpr int kCount = F::kReductions * kEach;

  CORTADO_DEVICE static bool is_max(int i) { return (F::kMaxima >> i / kEach & 1) != 0; }
  CORTADO_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = is_max(i) ? __uint_as_float(0xff800000) : 0;
  }
  CORTADO_DEVICE void add(int i, float term) {
    values[i] = is_max(i) ? greatest(values[i], term) : values[i] + term;
  }

  // Leaves the team's totals in its first member. Members are `distance` threads apart.
  CORTADO_DEVICE void merge_team(unsigned member, unsigned team, unsigned distance) {
    __shared__ float shared[kCount][F::kThreads];
#pragma unroll
    for (int i = 0; i < kCount; ++i) shared[i][threadIdx.x] = values[i];
    __syncthreads();
    for (unsigned left = team; left > 1; left = (left + 1) / 2) {
      const unsigned half = (left + 1) / 2;
      if (member + half < left) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          add(i, shared[i][threadIdx.x + half * distance]);
          shared[i][threadIdx.x] = values[i];
        }
      }
      __syncthreads();
    }
  }

  alignas(16) float values[kCount > 0 ? kCount : 1];
};

// A block takes `lanes` steps of the kept loops, with a `team` of threads for each, and `splits`
// blocks share the same steps. With reductions, those blocks take turns along the reduced loops,
// and the last to finish merges their totals in a fixed order. Without, each takes one run, from
// the last to the first, because the kernel before ran the other way and left its end in L2.
template <class F>
__global__ void __launch_bounds__(F::kThreads, F::kResident)
    region(const typename F::Parameters p) {
  using Index = typename F::Index;
  constexpr bool kReduces = F::kReductions > 0;
  const unsigned lanes = F::count_lanes(p), team = F::count_team(p);
  const unsigned groups = F::count_groups(p), splits = F::count_splits(p);
  const unsigned block = kReduces ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const unsigned group = block % groups, part = block / groups;
  const unsigned lane = F::kAlongOutputs ? threadIdx.x % lanes : threadIdx.x / team;
  const unsigned member = F::kAlongOutputs ? threadIdx.x / lanes : threadIdx.x % team;
  const Index output = Index(group) * lanes + lane;
  const bool active = member < team && output < F::count_kept(p);
  const Index run = F::count_run(p);
  const Index stride = kReduces ? team * splits : team;
  const Index terms = active ? F::count_reduced(p) : 0;
  const Index end = kReduces || (part + 1) * run > terms ? terms : (part + 1) * run;
  Index base[F::kCursors] = {};
  F::advance_kept(p, active ? output : 0, base);
  wait_for_previous_kernel();

  Totals<F> totals;
  totals.clear();
  Index first = part * run + member;
  Index at[F::kDepth][F::kCursors];
  typename F::Inputs inputs[F::kDepth];
  const auto load_batch = [&] {
#pragma unroll
    for (int u = 0; u < F::kDepth; ++u) {
#pragma unroll
      for (int c = 0; c < F::kCursors; ++c) at[u][c] = base[c];
      F::advance_reduced(p, first + u * stride < end ? first + u * stride : first, at[u]);
      F::load_inputs(p, at[u], inputs[u]);
    }
    asm volatile("" ::: "memory");  // or the compiler moves each load down to its use
  };
  if (first < end) {
    load_batch();
    const Evaluator<F> evaluate(p, base);  // while the first batch is in flight
    while (true) {
#pragma unroll
      for (int u = 0; u < F::kDepth; ++u) {
        // A branch would part the loads, so a reduction takes a term past the end and drops it.
        const bool real = first + u * stride < end;
        if (F::kOutputs > 0 && !real) break;
        float y[F::kOutputs + F::kReductions][F::kWidth];
        evaluate(p, at[u], inputs[u], y);
        F::store_outputs(p, at[u], y);
#pragma unroll
        for (int i = 0; i < F::kReductions * F::kWidth; ++i) {
          if (!real) continue;
          totals.add(F::kAlongOutputs ? i : i / F::kWidth,
                     y[F::kOutputs + i / F::kWidth][i % F::kWidth]);
        }
      }
      first += F::kDepth * stride;
      if (first >= end) break;
      load_batch();
    }
  }

  if constexpr (kReduces) {
    const unsigned distance = F::kAlongOutputs ? lanes : 1;
    totals.merge_team(member, team, distance);
    if (splits > 1) {
      constexpr int kCount = Totals<F>::kCount;
      constexpr int kAtOnce = kCount % 4 == 0 ? 4 : 1;
      float* partials = p.workspace + uint64_t{output} * kCount * splits;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (active && member == 0) partials[part * kCount + i] = totals.values[i];
      }
      if (!is_last_block(p.counters + group, splits)) return;
      totals.clear();
#pragma unroll 4
      for (unsigned other = member; active && other < splits; other += team) {
#pragma unroll
        for (int i = 0; i < kCount; i += kAtOnce) {
          const float* from = partials + other * kCount + i;
          const float4 four =
              kAtOnce == 4 ? __ldcg(reinterpret_cast<const float4*>(from)) : float4{__ldcg(from)};
          const float each[] = {four.x, four.y, four.z, four.w};
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) totals.add(i + j, each[j]);
        }
      }
      totals.merge_team(member, team, distance);
    }
    if (active && member == 0) F::store_totals(p, base, totals.values);
  }
}

}  // namespace cortado::pointwise
