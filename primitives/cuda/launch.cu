#include "cuda/kernel.cuh"

namespace cortado {

void launch_untyped(const void* kernel, const Launch& launch, const Stream& stream,
                    void** arguments) {
  // Static shared memory counts towards the default limit of 48 KiB, hence the margin.
  if (launch.shared_bytes > 16 * 1024) {
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    // The most that is allowed, not what this launch needs: another thread may need more.
    const auto most = static_cast<int>(stream.device().shared_bytes - attributes.sharedSizeBytes);
    if (attributes.maxDynamicSharedSizeBytes != most) {
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
                 "raising a kernel's shared memory");
    }
  }
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  // wait_for_previous_kernel() is empty in code for earlier cards, which Hopper may have loaded.
  const bool starts_early =
      launch.early && stream.device().architecture == 90 && stream.device().code_architecture == 90;
  const cudaLaunchConfig_t config{.gridDim = launch.grid,
                                  .blockDim = launch.block,
                                  .dynamicSmemBytes = launch.shared_bytes,
                                  .stream = cuda_stream(stream),
                                  .attrs = &early,
                                  .numAttrs = starts_early ? 1U : 0U};
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace cortado
