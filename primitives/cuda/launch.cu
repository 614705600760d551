#include "cuda/launch_clusters.cuh"
#include "runtime/cards.hpp"

namespace cortado {

void launch_untyped(const void* kernel, const Launch& launch, const Stream& stream,
                    void** arguments) {
  launch_untyped(kernel, launch, 1, stream, arguments);
}

void launch_untyped(const void* kernel, const Launch& launch, unsigned cluster_blocks,
                    const Stream& stream, void** arguments) {
  const Device& device = stream.device();
  // Static shared memory counts towards the default limit of 48 KiB, hence the margin.
  if (launch.shared_bytes > 16 * 1024) {
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    // The most that is allowed, not what this launch needs: another thread may need more.
    const auto most = static_cast<int>(device.shared_bytes - attributes.sharedSizeBytes);
    if (launch.shared_bytes + attributes.sharedSizeBytes > device.shared_bytes) {
      throw Error("a kernel asks for " +
                      std::to_string(launch.shared_bytes + attributes.sharedSizeBytes) +
                      " bytes of shared memory, but the " + device.name + " has " +
                      std::to_string(device.shared_bytes) + "; name another engine",
                  ErrorKind::unsupported);
    }
    if (attributes.maxDynamicSharedSizeBytes != most) {
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
                 "raising a kernel's shared memory");
    }
  }
  cudaLaunchAttribute extras[3]{};
  unsigned count = 0;
  // wait_for_previous_kernel() is empty in code for earlier cards, which Hopper may have loaded.
  if (launch.early && device.architecture == 90 && device.code_architecture == 90) {
    extras[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    extras[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster_blocks > 1) {
    extras[count].id = cudaLaunchAttributeClusterDimension;
    extras[count++].val.clusterDim = {cluster_blocks, 1, 1};
  }
  // A limited GPU holds no more blocks at once than the lesser card's shared memory would. The
  // driver rounds this percentage up to a size that it has.
  if (const size_t own = unlimited(device).shared_bytes; device.shared_bytes < own) {
    extras[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    extras[count++].val.sharedMemCarveout = 100 * device.shared_bytes / own;
  }
  const cudaLaunchConfig_t config{.gridDim = launch.grid,
                                  .blockDim = launch.block,
                                  .dynamicSmemBytes = launch.shared_bytes,
                                  .stream = cuda_stream(stream),
                                  .attrs = extras,
                                  .numAttrs = count};
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace cortado
