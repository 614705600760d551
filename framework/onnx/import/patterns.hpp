// Exporters spell some layers as several operators. Each function here is tried at the last
// operator of such a spelling, and gives the one layer's top, or nothing.
#pragma once

#include "framework/onnx/import/builder.hpp"

namespace cortado::framework::onnx {

// At a Mul: SiLU, HardSwish or GELU.
std::optional<Value> match_activation(Builder& b, const Call& c);
// At a Div: LayerNorm, as before opset 17.
std::optional<Value> match_layer_norm(Builder& b, const Call& c);
// At the MatMul with the values.
std::optional<Value> match_attention(Builder& b, const Call& c);

// Over the axes from `axis` on. `parameters` are the scale, and then the shift, as far as it has
// them.
Value normalized(Builder& b, const std::string& type, const Value& x, int axis, float epsilon,
                 const Values& parameters);
// Of samples x heads x positions x head size, as the result is. `mask` may be absent.
Value attention(Builder& b, const Value& q, const Value& k, const Value& v, double scale,
                bool causal = false, const Value& mask = {});

}  // namespace cortado::framework::onnx
