// A kernel that is compiled at run time, with NVRTC.
#pragma once

#include <string>

namespace cortado {

// The text may include the library's kernel headers, which are built into the program. What the
// host alone needs of such a header stands under #ifndef __CUDACC_RTC__.
struct KernelText {
  std::string text;
  std::string name;  // of the kernel, with its namespaces and template arguments
};

struct CompiledKernel {
  std::string symbol;
  std::string code;  // machine code for the architecture, or PTX if that is newer than NVRTC
};

// It needs no GPU, and the result is cached on disk. Only in builds with CUDA.
CompiledKernel compile(const KernelText& kernel, int architecture);

// Compiles the kernel and puts it on the current GPU. Kernels stay loaded for the life of the
// process, and serve every GPU of their architecture.
const void* load_kernel(const KernelText& kernel, int architecture);

}  // namespace cortado
