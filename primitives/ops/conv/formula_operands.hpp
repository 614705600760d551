// The addresses that a convolution's formulas need (formulas.hpp). Plain data, for a kernel.
#pragma once

namespace cortado::conv {

struct FormulaOperands {
  static constexpr int kMostImages = 3;
  static constexpr int kMostOutputs = 2;
  static constexpr int kMostVectors = 12;
  static constexpr int kMostSums = 2;

  const void* images[kMostImages];
  void* outputs[kMostOutputs];
  const void* vectors[kMostVectors];
};

}  // namespace cortado::conv
