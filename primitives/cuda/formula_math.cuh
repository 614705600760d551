// The functions that generated formulas call. NaN passes through each.
#pragma once

#include "cuda/kernel.cuh"

namespace cortado {

CORTADO_DEVICE float least(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

CORTADO_DEVICE float greatest(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// The brief forms are for results that are rounded to 16 bits. With the library's own, a pass that
// applies SiLU or GELU would be bound by arithmetic and not by memory.

CORTADO_DEVICE float brief_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

CORTADO_DEVICE float brief_exp(float x) { return brief_exp2(x * 1.44269504F); }

CORTADO_DEVICE float brief_sigmoid(float x) {
  float y = 1 + brief_exp(-x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

// 1 - erf(a) = 2^(a p(a)), for the polynomial with the least largest error up to 4, which is 6e-7.
// Beyond 4 the power goes on falling.
CORTADO_DEVICE float erf_tail_slope(float a) {
  return -1.62788904F +
         a * (-0.918509364F + a * (-0.148665622F + a * (0.0295900404F - a * 0.00294415723F)));
}

// Near 0 the subtraction would lose the relative precision, so there it is the tangent.
CORTADO_DEVICE float brief_erf(float x) {
  const float a = fabsf(x);
  return a < 1.0F / 128 ? x * 1.12837917F : copysignf(1 - brief_exp2(a * erf_tail_slope(a)), x);
}

// (1 + erf(x)) / 2, as GELU has it.
CORTADO_DEVICE float brief_erf_share(float x) {
  const float tail = brief_exp2(fmaf(fabsf(x), erf_tail_slope(fabsf(x)), -1));
  return x < 0 ? tail : 1 - tail;
}

}  // namespace cortado
