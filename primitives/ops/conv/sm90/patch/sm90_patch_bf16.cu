#include "ops/conv/sm90/patch/patch_kernel.cuh"
#include "ops/conv/sm90/patch/patch_wgrad_kernel.cuh"

namespace cortado::sm90 {
template PatchKernel patch_kernel<bf16>(int, int, bool, Extras);
template PatchWgradKernel patch_wgrad_kernel<bf16>(int, int);
}  // namespace cortado::sm90
