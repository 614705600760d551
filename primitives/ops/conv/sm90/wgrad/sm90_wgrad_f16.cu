#include "ops/conv/sm90/wgrad/kernels.cuh"

namespace cortado::sm90 {
template WgradKernel wgrad_kernel<f16>(int);
template NormalizingKernel<f16> normalizing_kernel<f16>(int);
}  // namespace cortado::sm90
