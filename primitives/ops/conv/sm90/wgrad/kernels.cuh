// Finds the weight gradient's kernel for a tile. Each type is instantiated in a file of its own, to
// spread the compiling.
#pragma once

#include "ops/conv/sm90/wgrad/tf32_kernel.cuh"
#include "ops/conv/sm90/wgrad/wgrad_kernel.cuh"

namespace cortado::sm90 {

template <class T, int kIndex, class... Norm>
auto find_wgrad_kernel(int tile) -> void (*)(WgradParams, Norm...) {
  if constexpr (kIndex < std::size(kWgradTiles)) {
    if (tile != kIndex) return find_wgrad_kernel<T, kIndex + 1, Norm...>(tile);
    constexpr WgradTile kTile = kWgradTile<kIndex>;
    if constexpr (sizeof...(Norm) == 0 || kTile.can_normalize()) {
      if constexpr (sizeof(T) == 4 && kTile.tf32) return sm90_tf32_wgrad<kIndex, Norm...>;
      if constexpr (sizeof(T) == 2 && !kTile.tf32)
        return sm90_implicit_gemm_wgrad<T, kIndex, Norm...>;
    }
  }
  return nullptr;
}

template <class T>
WgradKernel wgrad_kernel(int tile) {
  return find_wgrad_kernel<T, 0>(tile);
}

template <class T>
NormalizingKernel<T> normalizing_kernel(int tile) {
  return find_wgrad_kernel<T, 0, NormOnLoad<T>>(tile);
}

}  // namespace cortado::sm90
