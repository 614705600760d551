#include "ops/conv/sm90/wgrad/kernels.cuh"

namespace cortado::sm90 {
template WgradKernel wgrad_kernel<bf16>(int);
template NormalizingKernel<bf16> normalizing_kernel<bf16>(int);
}  // namespace cortado::sm90
