#include "ops/conv/sm90/wgrad/kernels.cuh"

namespace cortado::sm90 {
template WgradKernel wgrad_kernel<float>(int);
template NormalizingKernel<float> normalizing_kernel<float>(int);
}  // namespace cortado::sm90
