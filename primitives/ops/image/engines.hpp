// The engines of ImageTransform.
#pragma once

#include "cortado/image.hpp"
#include "plan/engine.hpp"

namespace cortado {

Offer cpu_image_transform(const ImageTransform& problem, const Device& device);
// Channels-last output with 1 to 4 channels, written 16 bytes at a time.
Offer vector_image_transform(const ImageTransform& problem, const Device& device);
Offer general_image_transform(const ImageTransform& problem, const Device& device);

}  // namespace cortado
