// Which images the tensor-core engines can address as rows of channels, one row a pixel.
#pragma once

#include <string>

#include "ops/conv/fused_task.hpp"

namespace cortado::conv {

// The elements from one pixel to the next, if channels are consecutive and all pixels of all images
// are evenly spaced: a channels-last tensor, or some channels of one. Otherwise 0.
int64_t pixel_pitch(const Tensor& image);

// Why the image, if it is present, is not such rows that each start at a multiple of 16 bytes; or
// "".
std::string obstacle_to_rows(const Tensor& image);
// Why OutputParams (output.cuh) cannot describe what the task does with its result, or "".
std::string obstacle_to_output(const FusedTask& task);

}  // namespace cortado::conv
