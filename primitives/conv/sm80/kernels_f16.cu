#include "conv/sm80/kernel.cuh"

namespace cortado::conv::sm80 {

template std::span<const Variant> variants<f16>(ConvPass);

}  // namespace cortado::conv::sm80
