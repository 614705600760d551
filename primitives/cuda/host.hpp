// The host side of CUDA that engines share. Included only in builds with CUDA.
#pragma once

#include <cuda_runtime.h>

#include "plan/engine.hpp"

namespace cortado {

// Throws Error unless the status is success. `what` names the call.
void check_cuda(cudaError_t status, const char* what);

inline cudaStream_t cuda_stream(const Stream& stream) {
  return static_cast<cudaStream_t>(stream.native());
}

// Device memory that belongs to a stream, or to the graph that it is being captured into, and is
// all zero between its kernels. A kernel may count in it (tiles handed out, blocks finished) if it
// puts the zeros back, which saves a memset a launch. Ask for it at each launch.
constexpr int kStreamCounters = 4096;
unsigned* stream_counters(const Stream& stream);

// Why mma.sync cannot multiply this type on the device, or "" if it can.
std::string obstacle_to_mma(const Device& device, DataType type);

// A function of the driver API, found at run time so that programs start with no driver.
void* driver_function(const char* name);

}  // namespace cortado
