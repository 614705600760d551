// How generated kernels move a few elements of any type at once.
#pragma once

#include "cuda/kernel.cuh"

namespace cortado::pointwise {

using f32 = float;
using i32 = int32_t;
using u8 = uint8_t;

// Integers are rounded to nearest and saturate, and NaN becomes 0 in them.
template <class T>
CORTADO_DEVICE T narrow(float x) {
  if constexpr (std::is_same_v<T, i32>) {
    return x != x ? 0 : __float2int_rn(x);
  } else if constexpr (std::is_same_v<T, u8>) {
    return __float2int_rn(fminf(fmaxf(x, 0.0F), 255.0F));
  } else {
    return x;
  }
}

// N elements, as the widest words that they fill.
template <class T, int N>
union Pack {
  static constexpr int kBytes = sizeof(T) * N;
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  using Short =
      std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;
  using Word =
      std::conditional_t<kBytes >= 16, uint4, std::conditional_t<kBytes == 8, uint2, Short>>;

  Word words[kBytes / sizeof(Word)];
  uint32_t pairs[kPaired ? N / 2 : 1];
  T elements[N];

  CORTADO_DEVICE float operator[](int i) const {
    if constexpr (kPaired) {
      const float2 pair = unpack_pair<T>(pairs[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else {
      return elements[i];
    }
  }
};

// Consecutive and aligned elements, or with `step` any others.

template <class T, int N, class Index>
CORTADO_DEVICE void load(Pack<T, N>& x, const char* base, Index at) {
  using Word = typename Pack<T, N>::Word;
  const auto* from = reinterpret_cast<const Word*>(reinterpret_cast<const T*>(base) + at);
#pragma unroll
  for (int i = 0; i < x.kBytes / sizeof(Word); ++i) x.words[i] = from[i];
}

template <class T, int N, class Index, class Step>
CORTADO_DEVICE void load(Pack<T, N>& x, const char* base, Index at, Step step) {
#pragma unroll
  for (int i = 0; i < N; ++i) x.elements[i] = reinterpret_cast<const T*>(base)[at + i * step];
}

template <class T, int N, class Index>
CORTADO_DEVICE void store(const float (&y)[N], char* base, Index at) {
  using Word = typename Pack<T, N>::Word;
  Pack<T, N> x;
  if constexpr (Pack<T, N>::kPaired) {
#pragma unroll
    for (int i = 0; i < N; i += 2) x.pairs[i / 2] = pack_pair<T>(y[i], y[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) x.elements[i] = narrow<T>(y[i]);
  }
  auto* to = reinterpret_cast<Word*>(reinterpret_cast<T*>(base) + at);
#pragma unroll
  for (int i = 0; i < x.kBytes / sizeof(Word); ++i) to[i] = x.words[i];
}

template <class T, int N, class Index, class Step>
CORTADO_DEVICE void store(const float (&y)[N], char* base, Index at, Step step) {
#pragma unroll
  for (int i = 0; i < N; ++i) reinterpret_cast<T*>(base)[at + i * step] = narrow<T>(y[i]);
}

// Returns i % size and leaves the quotient in i, as Divisor does.
template <class Index>
CORTADO_DEVICE Index split(Index& i, Index size, unsigned multiplier, unsigned shift) {
  const Index quotient = sizeof(Index) == 4 ? (__umulhi(i, multiplier) + i) >> shift : i / size;
  const Index remainder = i - quotient * size;
  i = quotient;
  return remainder;
}

}  // namespace cortado::pointwise
