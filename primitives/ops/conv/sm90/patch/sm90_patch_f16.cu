#include "ops/conv/sm90/patch/patch_kernel.cuh"
#include "ops/conv/sm90/patch/patch_wgrad_kernel.cuh"

namespace cortado::sm90 {
template PatchKernel patch_kernel<f16>(int, int, bool, Extras);
template PatchWgradKernel patch_wgrad_kernel<f16>(int, int);
}  // namespace cortado::sm90
