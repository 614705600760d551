#include "ops/conv/sm80/kernel.cuh"

namespace cortado::conv::sm80 {

template std::span<const Variant> variants<f16>(ConvPass, size_t);

}  // namespace cortado::conv::sm80
