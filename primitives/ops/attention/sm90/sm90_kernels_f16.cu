#include "ops/attention/sm90/kernel.cuh"

namespace cortado::attention::hopper {
template KernelFunction find_kernel<f16>(Shape);
}
