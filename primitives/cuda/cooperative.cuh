// Kernels whose blocks wait for one another. A cooperative launch guarantees that they all run at
// once; it fails if they do not fit.
#pragma once

#include "cuda/kernel.cuh"

namespace cortado {

// Lets a kernel have as much dynamic shared memory as the device allows. It must have no static.
template <class... Parameters>
void allow_all_shared_memory(void (*kernel)(Parameters...), const Device& device) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  static_cast<int>(device.shared_bytes)),
             "raising a kernel's shared memory");
}

template <class... Parameters>
void launch_together(void (*kernel)(Parameters...), const Launch& how, const Stream& stream,
                     std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  check_cuda(cudaLaunchCooperativeKernel(reinterpret_cast<const void*>(kernel), how.grid, how.block,
                                         pointers, how.shared_bytes, cuda_stream(stream)),
             "launching blocks that run together");
}

// A count of arrivals in global memory, which starts at zero. All threads of a block
// make each call. After wait(), __ldcg sees what the counted blocks wrote before they arrived.
struct Meeting {
  unsigned* count;

  CORTADO_DEVICE void arrive() const {
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
    }
  }
  // Gives up with an error after 2^34 cycles, about ten seconds, rather than hang the GPU.
  CORTADO_DEVICE void wait(unsigned arrivals) const {
    if (threadIdx.x == 0) {
      for (const int64_t start = clock64();;) {
        unsigned seen;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
        if (static_cast<int>(seen - arrivals) >= 0) break;
        if (clock64() - start > int64_t{1} << 34) __trap();
      }
    }
    __syncthreads();
  }
  // For a meeting that is held once: the last of the blocks to leave puts the count back to zero.
  CORTADO_DEVICE void leave(unsigned blocks) const {
    if (threadIdx.x == 0) atomicInc(count, 2 * blocks - 1);
  }
};

}  // namespace cortado
