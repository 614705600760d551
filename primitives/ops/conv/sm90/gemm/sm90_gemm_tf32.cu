#include "ops/conv/sm90/gemm/gemm_kernel.cuh"

namespace cortado::sm90 {
template GemmKernel gemm_kernel<float, false>(int, Extras);
template GemmKernel gemm_kernel<float, true>(int, Extras);
}  // namespace cortado::sm90
