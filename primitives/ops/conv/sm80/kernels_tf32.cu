#include "ops/conv/sm80/kernel.cuh"

namespace cortado::conv::sm80 {

template std::span<const Variant> variants<float>(ConvPass, size_t);

}  // namespace cortado::conv::sm80
