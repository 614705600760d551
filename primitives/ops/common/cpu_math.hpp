// Lets the compiler vectorise loops that call these functions, through glibc's libmvec. glibc says
// this itself only under -ffast-math, which would also give up NaN and infinity.
#pragma once

#include <cmath>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__FAST_MATH__)
#if __GLIBC_PREREQ(2, 35)
#define CORTADO_LIBMVEC noexcept __attribute__((simd("notinbranch")))
extern "C" {
float expf(float) CORTADO_LIBMVEC;
float expm1f(float) CORTADO_LIBMVEC;
float logf(float) CORTADO_LIBMVEC;
float log1pf(float) CORTADO_LIBMVEC;
float tanhf(float) CORTADO_LIBMVEC;
float erff(float) CORTADO_LIBMVEC;
float cosf(float) CORTADO_LIBMVEC;
float powf(float, float) CORTADO_LIBMVEC;
}
#undef CORTADO_LIBMVEC
#endif
#endif
