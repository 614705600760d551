#include "ops/conv/sm90/halo/halo_kernel.cuh"

namespace cortado::sm90 {
template HaloKernel halo_kernel<float>(bool, Extras);
}  // namespace cortado::sm90
