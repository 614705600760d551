#pragma once

#include <array>
#include <utility>

#include "ops/conv/sm80/filter_kernel.cuh"
#include "ops/conv/sm80/image_kernel.cuh"
#include "ops/conv/sm80/kernels.cuh"

namespace cortado::conv::sm80 {

template <int kIndex>
using Index = std::integral_constant<int, kIndex>;

// kernel(Index<index>()), of the kCount that there are.
template <int kCount, class F>
auto kernel_at(int index, F kernel) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{kernel(Index<kIndex>())...}[index];
  }(std::make_integer_sequence<int, kCount>());
}

template <class T>
ImageKernel Kernels<T>::image(bool backward, int shape) {
  return kernel_at<std::size(kImageShapes)>(shape, [=]<int kIndex>(Index<kIndex>) -> ImageKernel {
    return backward ? sm80_implicit_gemm<T, true, kIndex> : sm80_implicit_gemm<T, false, kIndex>;
  });
}

template <class T>
FilterKernel<> Kernels<T>::filter(int shape) {
  return kernel_at<std::size(kFilterShapes)>(
      shape, []<int kIndex>(Index<kIndex>) -> FilterKernel<> { return sm80_wgrad<T, kIndex>; });
}

template <class T>
FilterKernel<NormOnLoad<T>> Kernels<T>::normalizing(int shape) {
  return kernel_at<std::size(kFilterShapes)>(shape, []<int kIndex>(Index<kIndex>) {
    FilterKernel<NormOnLoad<T>> kernel = nullptr;
    if constexpr (kFilterShapes[kIndex].normalizes) kernel = sm80_wgrad<T, kIndex, NormOnLoad<T>>;
    return kernel;
  });
}

}  // namespace cortado::conv::sm80
