// The choices that kernels know too. It includes nothing, so that NVRTC can read it.
#pragma once

namespace cortado {

enum class DataType { none, f32, f16, bf16, u8, i32 };

// The activations that other operations can apply to their result. NaN stays NaN.
enum class Activation { none, relu, relu6 };

}  // namespace cortado
