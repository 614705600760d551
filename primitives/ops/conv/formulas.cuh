// The one interface between convolution kernels and formulas. Kernels that are compiled ahead get
// the two empty structs below. For any other formulas, formulas.cpp writes the structs and NVRTC
// compiles the same kernel with them. SiLU after batch norm would be:
//
//   struct Prologue {
//     static constexpr bool kPresent = true;
//     struct Held { float mean, gain, shift; };
//     static Held prepare(const FormulaOperands& p, int channel) { ... }
//     static void evaluate(const Held& held, const float* x, float* y) {
//       const float v = (x[0] - held.mean) * held.gain + held.shift;
//       y[0] = v * brief_sigmoid(v);
//     }
//   };
#pragma once

#include "cuda/kernel.cuh"
#include "ops/conv/formula_operands.hpp"

namespace cortado::conv {

struct NoFormula {
  static constexpr bool kPresent = false;
  static constexpr int kImages = 0;
  static constexpr int kOutputs = 0;
  static constexpr int kSums = 0;
  static constexpr bool kKeepsResult = true;  // y[0] is x[0]

  // What depends on the channel alone.
  struct Held {};
  static CORTADO_DEVICE Held prepare(const FormulaOperands& /*p*/, int /*channel*/) { return {}; }
  // x is the given value and then the images'. y is the value to use in its place, then the other
  // outputs, and then the terms of the sums.
  static CORTADO_DEVICE void evaluate(const Held& /*held*/, const float* x, float* y) {
    y[0] = x[0];
  }
};

#ifndef CORTADO_PROLOGUE
using Prologue = NoFormula;
#endif
#ifndef CORTADO_EPILOGUE
using Epilogue = NoFormula;
#endif

// The epilogue over kCount consecutive channels of one pixel.
template <int kCount>
struct EpilogueRun {
  static constexpr int kFirstSum = 1 + Epilogue::kOutputs;

  float x[1 + Epilogue::kImages][kCount];
  float y[kFirstSum + Epilogue::kSums][kCount];

  CORTADO_DEVICE void evaluate(const Epilogue::Held (&held)[kCount]) {
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      float inputs[1 + Epilogue::kImages], results[kFirstSum + Epilogue::kSums];
#pragma unroll
      for (int i = 0; i <= Epilogue::kImages; ++i) inputs[i] = x[i][e];
      Epilogue::evaluate(held[e], inputs, results);
#pragma unroll
      for (int i = 0; i < kFirstSum + Epilogue::kSums; ++i) y[i][e] = results[i];
    }
  }
};

template <class F, int kCount>
CORTADO_DEVICE void prepare_channels(typename F::Held (&held)[kCount], const FormulaOperands& p,
                                     int first) {
#pragma unroll
  for (int e = 0; e < kCount; ++e) held[e] = F::prepare(p, first + e);
}

}  // namespace cortado::conv
