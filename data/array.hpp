// Values in host memory.
#pragma once

#include <vector>

#include "cortado/tensor.hpp"

namespace cortado::data {

// Floats in row-major (NCHW) order, as files and callers hold them.
struct Array {
  Dims sizes;
  std::vector<float> values;
};

}  // namespace cortado::data
