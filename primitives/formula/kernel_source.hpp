// Turns a Pointwise or a Reduce into CUDA source. Sizes, strides and most constants are the
// kernel's parameters, not its text, so that one compiled kernel serves every layer of a kind.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cortado/device.hpp"
#include "cortado/pointwise.hpp"

namespace cortado::pointwise {

struct KernelSource {
  std::string name;
  std::string text;
  // The one parameter is 64-bit words: these tensors' addresses, the workspace's, the stream's
  // counters', and then the numbers.
  std::vector<Tensor> tensors;
  std::vector<int64_t> numbers;
  int64_t blocks = 0;
  int threads = 0;
  int64_t splits = 1;  // blocks that share each output of a Reduce
  size_t workspace_bytes = 0;
  double efficiency = 1;  // the share of the device's bandwidth that it should reach
};

KernelSource generate(const Pointwise& problem);
// With `may_split` false it needs no workspace.
KernelSource generate(const Reduce& problem, const Device& device, bool may_split);

// Machine code for the architecture, or PTX if it is newer than NVRTC. It needs no GPU, and the
// result is cached on disk. Only in builds with CUDA.
std::string compile(const KernelSource& source, int architecture);

}  // namespace cortado::pointwise
