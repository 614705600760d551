// An activation's mask: one bit for each element of an image. See BatchNormForward::mask.
#pragma once

#include "plan/checks.hpp"

namespace cortado {

// A new mask for an image whose channels are a multiple of 8.
inline Tensor mask_for(const Tensor& image) {
  Dims sizes = image.sizes;
  sizes[1] /= 8;
  return Tensor::channels_last(DataType::u8, sizes);
}

// The mask, if it is present, fits the image that is called `name`.
inline void require_mask(const Tensor& mask, std::string_view name, const Tensor& image) {
  if (!mask) return;
  require(image.sizes[1] % 8 == 0,
          "a mask needs a multiple of 8 channels, but {} has {}; leave it out", name,
          image.sizes[1]);
  require_tensor("mask", mask, DataType::u8, mask_for(image).sizes);
}

}  // namespace cortado
