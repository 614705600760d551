// Whether views share memory. Both answers are exact for what slicing and permuting make, and err
// towards true for other interleavings.
#pragma once

#include "cortado/tensor.hpp"

namespace cortado {

bool overlaps_itself(const Tensor& tensor);
bool may_overlap(const Tensor& a, const Tensor& b);

}  // namespace cortado
