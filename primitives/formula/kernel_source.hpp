// Turns formulas into a launch of one of kernels.cuh's kernels. Sizes, strides and most constants
// are its parameters, not its text, so that one compiled kernel serves every layer of a kind.
#pragma once

#include <cstdint>
#include <vector>

#include "cortado/device.hpp"
#include "cortado/pointwise.hpp"
#include "runtime/kernel_text.hpp"

namespace cortado::pointwise {

struct KernelSource : KernelText {
  // The one parameter is 64-bit words: these tensors' addresses, the workspace's, the stream's
  // counters', and then the numbers.
  std::vector<Tensor> tensors;
  std::vector<int64_t> numbers;
  int64_t blocks = 0;
  int threads = 0;
  size_t workspace_bytes = 0;  // if several blocks share each total
  double efficiency = 1;       // the share of the device's bandwidth that it should reach
  double instructions = 0;     // that all its threads issue together, roughly
};

// With `may_split` false it needs no workspace.
KernelSource generate(const Region& problem, const Device& device, bool may_split = true);

}  // namespace cortado::pointwise
