// Words for a GPU that cannot be opened. Included only in builds with CUDA.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "cortado/error.hpp"

namespace cortado {

// `what`, then CUDA's own words for the status, and the cure on a card of this architecture.
Error gpu_fault(const std::string& what, cudaError_t status, int architecture);

// Whether CUDA_FORCE_PTX_JIT has the driver compile every kernel from its PTX.
bool driver_ignores_machine_code();

}  // namespace cortado
