#include "ops/conv/sm90/gemm/gemm_kernel.cuh"

namespace cortado::sm90 {
template GemmKernel gemm_kernel<f16, false>(int, Extras);
}  // namespace cortado::sm90
