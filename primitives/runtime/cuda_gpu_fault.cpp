#include <fmt/core.h>

#include <cstdlib>

#include "runtime/gpu_fault.hpp"

namespace cortado {
namespace {

std::string cure(cudaError_t status, int architecture) {
  const std::string rebuild =
      fmt::format("build again with {} in CORTADO_CUDA_ARCHITECTURES", architecture);
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      if (architecture >= 75 && driver_ignores_machine_code()) {
        return "this build has no PTX for it, so unset CUDA_FORCE_PTX_JIT, or build again with 80 "
               "in CORTADO_CUDA_ARCHITECTURES";
      }
      return architecture < 75 ? "Cortado needs compute capability 7.5 or later"
                               : "this build has no code for it, so " + rebuild;
    case cudaErrorUnsupportedPtxVersion:
      return fmt::format(
          "the driver must compile this build's PTX, but is older than its toolkit, so "
          "install a driver for CUDA {}.{} or later, or {}",
          CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, rebuild);
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return "the driver must compile this build's PTX, so install its libnvidia-ptxjitcompiler "
             "and "
             "unset CUDA_DISABLE_PTX_JIT, or " +
             rebuild;
    case cudaErrorMemoryAllocation:
      return "its memory is full, so end what holds it (see nvidia-smi) or choose another GPU";
    case cudaErrorDevicesUnavailable:
    case cudaErrorDeviceAlreadyInUse:
      return "another process has it to itself, or its compute mode forbids its use (see "
             "nvidia-smi); choose another GPU";
    case cudaErrorSystemDriverMismatch:
      return "the driver's library and its kernel module differ in version, as after an update, so "
             "restart the machine";
    case cudaErrorSystemNotReady: return "start nvidia-fabricmanager, or wait for it";
    case cudaErrorInitializationError:
      return "if this process was forked from one that uses CUDA, start it afresh instead; "
             "otherwise see nvidia-smi";
    default: return "see nvidia-smi for its state";
  }
}

}  // namespace

bool driver_ignores_machine_code() {
  const char* forced = std::getenv("CUDA_FORCE_PTX_JIT");
  return forced != nullptr && std::string(forced) == "1";
}

Error gpu_fault(const std::string& what, cudaError_t status, int architecture) {
  return Error(fmt::format("{}: {} (CUDA error {}); {}", what, cudaGetErrorString(status),
                           static_cast<int>(status), cure(status, architecture)),
               status == cudaErrorMemoryAllocation ? ErrorKind::out_of_memory : ErrorKind::device);
}

}  // namespace cortado
