// The parts of a generated kernel that are the same for every formula. They include no header,
// which is what lets NVRTC compile one in a tenth of a second. kernel_source.cpp writes what they
// use:
//
//   Index, Parameters, the k... constants and the count_...() functions
//   advance_kept() and advance_reduced(), which move every cursor to one step of the loops
//   Inputs, load_inputs(), evaluate() and store_outputs(), which work on one vector of kWidth
#pragma once

namespace cortado::pointwise {

constexpr const char* kPrelude = R"cuda(
#define DEVICE __device__ __forceinline__
typedef unsigned long long u64;
typedef float f32;
typedef int i32;
typedef unsigned char u8;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

DEVICE float widen(f32 x) { return x; }
DEVICE float widen(i32 x) { return x; }
DEVICE float widen(u8 x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
DEVICE float widen(f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }

DEVICE void narrow(float x, f32& y) { y = x; }
DEVICE void narrow(float x, i32& y) { y = x != x ? 0 : __float2int_rn(x); }
DEVICE void narrow(float x, u8& y) { y = __float2int_rn(fminf(fmaxf(x, 0.0f), 255.0f)); }
DEVICE void narrow(float x, f16& y) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
DEVICE void narrow(float x, bf16& y) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
  const unsigned bits = __float_as_uint(x);
  y.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// N elements, as the widest words that they fill.
template <int kBytes> struct WordOf { typedef uint4 Type; };
template <> struct WordOf<8> { typedef uint2 Type; };
template <> struct WordOf<4> { typedef unsigned Type; };
template <> struct WordOf<2> { typedef unsigned short Type; };
template <> struct WordOf<1> { typedef unsigned char Type; };
template <class T, int N> union Pack {
  typedef typename WordOf<sizeof(T) * N>::Type Word;
  Word words[sizeof(T) * N / sizeof(Word)];
  T elements[N];
};

template <class T, int N> DEVICE void load(Pack<T, N>& x, const char* base, Index at) {
  typedef typename Pack<T, N>::Word Word;
#pragma unroll
  for (int i = 0; i < sizeof(x) / sizeof(Word); ++i) x.words[i] = ((const Word*)((const T*)base + at))[i];
}
template <class T, int N> DEVICE void load(Pack<T, N>& x, const char* base, Index at, Index step) {
#pragma unroll
  for (int i = 0; i < N; ++i) x.elements[i] = ((const T*)base)[at + i * step];
}
template <class T, int N> DEVICE void store(const float (&y)[N], char* base, Index at) {
  typedef typename Pack<T, N>::Word Word;
  Pack<T, N> x;
#pragma unroll
  for (int i = 0; i < N; ++i) narrow(y[i], x.elements[i]);
#pragma unroll
  for (int i = 0; i < sizeof(x) / sizeof(Word); ++i) ((Word*)((T*)base + at))[i] = x.words[i];
}
template <class T, int N> DEVICE void store(const float (&y)[N], char* base, Index at, Index step) {
#pragma unroll
  for (int i = 0; i < N; ++i) narrow(y[i], ((T*)base)[at + i * step]);
}

// Returns i % size and leaves the quotient in i.
DEVICE Index split(Index& i, Index size, unsigned multiplier, unsigned shift) {
  const Index quotient = sizeof(Index) == 4 ? (__umulhi(i, multiplier) + i) >> shift : i / size;
  const Index remainder = i - quotient * size;
  i = quotient;
  return remainder;
}

DEVICE float least(float a, float b) { return a < b || a != a ? a : b; }
DEVICE float greatest(float a, float b) { return a > b || a != a ? a : b; }

// random.hpp
const u64 kGoldenRatio = 0x9e3779b97f4a7c15;
DEVICE u64 scramble(u64 z) {
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}
DEVICE u64 random_origin(const char* words, u64 step, u64 salt, u64 sample_size) {
  const unsigned* key = (const unsigned*)words;
  const u64 seed = scramble((u64(key[step]) << 32 | key[0]) + kGoldenRatio);
  const u64 sequence = scramble(scramble(seed + key[2 * step] * kGoldenRatio) + salt * kGoldenRatio);
  return sequence + key[3 * step] * sample_size * kGoldenRatio;
}
DEVICE float random_at(u64 origin, u64 position) {
  return int(scramble(origin + position * kGoldenRatio) >> 40) * (1.0f / 16777216);
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
)cuda";

// A thread takes kDepth vectors. All its loads come before its first store, which puts them in
// flight together and lets an output be an input. Past the end it loads the last vector again.
constexpr const char* kPointwiseKernel = R"cuda(
extern "C" __global__ void __launch_bounds__(kThreads) pointwise(const Parameters p) {
  const Index first = Index(blockIdx.x) * (kThreads * kDepth) + threadIdx.x;
  const Index count = count_kept(p);
  Index at[kDepth][kCursors] = {};
#pragma unroll
  for (int u = 0; u < kDepth; ++u) {
    const Index i = first + u * kThreads;
    advance_kept(p, i < count ? i : count - 1, at[u]);
  }
  wait_for_previous_kernel();
  Inputs inputs[kDepth];
#pragma unroll
  for (int u = 0; u < kDepth; ++u) load_inputs(p, at[u], inputs[u]);
  const Origins origins = find_origins(p);
#pragma unroll
  for (int u = 0; u < kDepth; ++u) {
    float y[kOutputs][kWidth];
    evaluate(p, origins, at[u], inputs[u], y);
    if (first + u * kThreads < count) store_outputs(p, at[u], y);
  }
}
)cuda";

// A block takes `lanes` outputs (vectors of them if kAlongOutputs), with a `team` of threads for
// each. `splits` blocks share the same outputs, and the last to finish merges their totals in a
// fixed order.
constexpr const char* kReduceKernel = R"cuda(
const int kTotals = kAlongOutputs ? kWidth : 1;

DEVICE float combine(float a, float b) { return kSums ? a + b : greatest(a, b); }

// Leaves the team's totals in its first member. Members are `distance` threads apart.
DEVICE void merge_team(float (&totals)[kTotals], unsigned member, unsigned team, unsigned distance) {
  __shared__ float shared[kTotals][kThreads];
#pragma unroll
  for (int e = 0; e < kTotals; ++e) shared[e][threadIdx.x] = totals[e];
  __syncthreads();
  for (unsigned left = team; left > 1; left = (left + 1) / 2) {
    const unsigned half = (left + 1) / 2;
    if (member + half < left) {
#pragma unroll
      for (int e = 0; e < kTotals; ++e) {
        totals[e] = combine(totals[e], shared[e][threadIdx.x + half * distance]);
        shared[e][threadIdx.x] = totals[e];
      }
    }
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) reduce(const Parameters p) {
  const unsigned lanes = count_lanes(p), team = count_team(p), splits = count_splits(p);
  const unsigned group = blockIdx.x / splits, part = blockIdx.x % splits;
  const unsigned lane = kAlongOutputs ? threadIdx.x % lanes : threadIdx.x / team;
  const unsigned member = kAlongOutputs ? threadIdx.x / lanes : threadIdx.x % team;
  const unsigned distance = kAlongOutputs ? lanes : 1;
  const Index output = Index(group) * lanes + lane;
  const bool active = member < team && output < count_kept(p);
  const Index terms = active ? count_reduced(p) : 0;
  const Index stride = team * splits;
  const float nothing = kSums ? 0 : __uint_as_float(0xff800000);
  Index base[kCursors] = {};
  advance_kept(p, output, base);
  wait_for_previous_kernel();
  const Origins origins = find_origins(p);

  float sums[kWidth];
#pragma unroll
  for (int e = 0; e < kWidth; ++e) sums[e] = nothing;
  for (Index first = part * team + member; first < terms; first += kDepth * stride) {
    Index at[kDepth][kCursors];
    Inputs inputs[kDepth];
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
#pragma unroll
      for (int c = 0; c < kCursors; ++c) at[u][c] = base[c];
      advance_reduced(p, first + u * stride < terms ? first + u * stride : first, at[u]);
      load_inputs(p, at[u], inputs[u]);
    }
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      float y[1][kWidth];
      evaluate(p, origins, at[u], inputs[u], y);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        sums[e] = combine(sums[e], first + u * stride < terms ? y[0][e] : nothing);
      }
    }
  }
  float totals[kTotals];
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    totals[e % kTotals] = e < kTotals ? sums[e] : combine(totals[0], sums[e]);
  }
  merge_team(totals, member, team, distance);

  if (splits > 1) {
    float* partials = p.workspace + u64(output) * kTotals * splits;
#pragma unroll
    for (int e = 0; e < kTotals; ++e) {
      if (active && member == 0) partials[part * kTotals + e] = totals[e];
      totals[e] = nothing;
    }
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(p.counters + group, splits - 1) == splits - 1)) return;
    __threadfence();
#pragma unroll 4
    for (unsigned i = member; active && i < splits; i += team) {
#pragma unroll
      for (int e = 0; e < kTotals; ++e) totals[e] = combine(totals[e], __ldcg(partials + i * kTotals + e));
    }
    merge_team(totals, member, team, distance);
  }
  if (active && member == 0) store_totals(p, base[0], totals);
}
)cuda";

}  // namespace cortado::pointwise
