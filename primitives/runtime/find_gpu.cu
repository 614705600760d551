// Finds GPUs, and says exactly why when there is none that this build can use.
#include <algorithm>
#include <cstdlib>
#include <string>

#include "cuda/host.hpp"
#include "runtime/backend.hpp"
#include "runtime/cards.hpp"
#include "runtime/gpu_fault.hpp"

namespace cortado {
namespace {

// Compiled for the same cards as every other kernel, so it shows whether a card has code to run.
__global__ void probe() {}

std::string dotted(int major, int minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, index), "cudaDeviceGetAttribute");
  return value;
}

void require_driver() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  const std::string needed = "this build needs a driver for CUDA " +
                             dotted(CUDART_VERSION / 1000, 0) + " or later (version 580 or later)";
  if (driver == 0) throw Error("no NVIDIA driver was found; " + needed, ErrorKind::device);
  if (driver / 1000 < CUDART_VERSION / 1000) {
    throw Error("the NVIDIA driver is for CUDA " + dotted(driver / 1000, driver % 1000 / 10) +
                    "; " + needed,
                ErrorKind::device);
  }
}

Device within_limits(Device gpu) {
  if (const char* card = std::getenv("CORTADO_AS_CARD"); card != nullptr && *card != 0) {
    try {
      gpu = limited_to_card(gpu, card);
    } catch (const Error& error) {
      throw Error(std::string("CORTADO_AS_CARD: ") + error.what(), error.kind());
    }
  }
  return driver_ignores_machine_code() ? limited_to_ptx(gpu) : gpu;
}

constexpr int kOldestCode = std::min({__CUDA_ARCH_LIST__}) / 10;

}  // namespace

int cuda_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

bool cuda_device_is_supported(int index) {
  if (index < 0 || index >= cuda_device_count()) return false;
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
             attribute(cudaDevAttrComputeCapabilityMinor, index) >=
         kOldestCode;
}

Device Device::cuda(int index) {
  require_driver();
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    if (status != cudaErrorNoDevice) throw gpu_fault("the NVIDIA driver cannot start", status, 0);
    count = 0;
  }
  if (index < 0 || index >= count) {
    throw Error("there is no GPU " + std::to_string(index) + ": the NVIDIA driver shows " +
                    std::to_string(count) + "; see nvidia-smi and CUDA_VISIBLE_DEVICES",
                ErrorKind::device);
  }
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  const int architecture = properties.major * 10 + properties.minor;
  Device device{.kind = DeviceKind::cuda,
                .index = index,
                .name = properties.name,
                .architecture = architecture,
                .processors = properties.multiProcessorCount,
                .shared_bytes = properties.sharedMemPerBlockOptin,
                .cache_bytes = static_cast<size_t>(properties.l2CacheSize),
                .memory_bytes = properties.totalGlobalMem};
  set_rates(device, 1e3 * attribute(cudaDevAttrClockRate, index),
            2e3 * attribute(cudaDevAttrMemoryClockRate, index) * properties.memoryBusWidth / 8);

  const auto require_success = [&](cudaError_t status) {
    if (status == cudaSuccess) return;
    cudaGetLastError();
    throw gpu_fault("GPU " + std::to_string(index) + " (" + device.name + ", compute capability " +
                        dotted(properties.major, properties.minor) + ") cannot be used",
                    status, architecture);
  };
  if (architecture < kOldestCode) require_success(cudaErrorNoKernelImageForDevice);
  // Opened before it is made current, so that a failure is this GPU's and leaves the thread's
  // alone.
  require_success(cudaInitDevice(index, 0, 0));
  const DeviceScope scope(device);
  cudaFuncAttributes attributes{};
  require_success(cudaFuncGetAttributes(&attributes, probe));
  device.code_architecture = std::min(attributes.ptxVersion, architecture);
  return within_limits(device);
}

}  // namespace cortado
