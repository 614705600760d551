// The kernels that are compiled ahead. Each type's are instantiated in a file of their own.
#pragma once

#include "ops/conv/sm80/normalizer.cuh"

namespace cortado::conv::sm80 {

using ImageKernel = void (*)(ImageParams, ConvOperands);
template <class... Norm>
using FilterKernel = void (*)(FilterParams, ConvOperands, Norm...);

template <class T>
struct Kernels {
  // By their place in kImageShapes, or in kFilterShapes.
  static ImageKernel image(bool backward, int shape);
  static FilterKernel<> filter(int shape);
  static FilterKernel<NormOnLoad<T>> normalizing(int shape);
};

}  // namespace cortado::conv::sm80
