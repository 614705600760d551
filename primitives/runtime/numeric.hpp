// Element types and small arithmetic, for host and device code alike.
#pragma once

#ifdef __CUDACC_RTC__
#include "cuda/run_time.cuh"
#else
#include <cstdint>
#include <cstring>

#include "cortado/problem.hpp"
#endif

#ifdef __CUDACC__
#define CORTADO_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CORTADO_HOST_DEVICE inline
#endif

namespace cortado {

template <class A, class B>
CORTADO_HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
CORTADO_HOST_DEVICE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// NaN fails each comparison, and so passes through.
CORTADO_HOST_DEVICE float activate(Activation activation, float value) {
  if (activation != Activation::none && value < 0) return 0;
  if (activation == Activation::relu6 && value > 6) return 6;
  return value;
}

// Whether a gradient passes where the activation's output is y.
CORTADO_HOST_DEVICE bool passes_gradient(Activation activation, float y) {
  return activation == Activation::none || !(y <= 0 || (activation == Activation::relu6 && y >= 6));
}

// Host conversions of `count` elements, `stride` elements apart, to and from consecutive floats.
// They round to nearest even; integers saturate, and NaN becomes 0 in them.
void to_floats(DataType type, const void* from, int64_t stride, float* to, int64_t count);
void from_floats(DataType type, const float* from, void* to, int64_t stride, int64_t count);

}  // namespace cortado
