// NumPy's .npy format, for floats.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "cortado/tensor.hpp"

namespace cortado::data {

// Every row has the same sizes.
using AddRow = std::function<void(const Dims& sizes, std::span<const float> values)>;

// Writes the rows that `produce` adds, along a new first axis, and holds none in memory. If it
// throws, `path` stays as it was.
void write_npy(const std::string& path, const std::function<void(const AddRow&)>& produce);

}  // namespace cortado::data
