// Blends finished sums into a convolution's result, an element or a vector at a time, and applies
// its epilogue, whose images are laid out as the result is.
#pragma once

#include "ops/conv/formulas.cuh"
#include "ops/conv/operands.hpp"

namespace cortado::conv {

#ifndef __CUDACC_RTC__
// Whether each group's channels can be moved `width` elements at a time, in aligned accesses.
inline bool moves_in_vectors(const Tensor& tensor, int64_t group_channels, int width) {
  if (!tensor || width == 1) return true;
  if (group_channels % width != 0 || tensor.strides[1] != 1) return false;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (axis != 1 && tensor.sizes[axis] > 1 && tensor.strides[axis] % width != 0) return false;
  }
  return tensor.alignment() % (width * size_of(tensor.type)) == 0;
}
#endif

// kCount consecutive elements, moved with one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  static constexpr bool kPaired = sizeof(T) == 2 && kCount > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? kCount / 2 : kCount];

  CORTADO_DEVICE static Vector load(const void* data, uint32_t offset) {
    return *reinterpret_cast<const Vector*>(static_cast<const T*>(data) + offset);
  }
  CORTADO_DEVICE void store(void* data, uint32_t offset) const {
    *reinterpret_cast<Vector*>(static_cast<T*>(data) + offset) = *this;
  }
  CORTADO_DEVICE float operator[](int i) const {
    if constexpr (kPaired) {
      const float2 pair = unpack_pair<T>(words[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else {
      return static_cast<float>(words[i]);
    }
  }
  CORTADO_DEVICE static Vector pack(const float (&values)[kCount]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kCount; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        vector.words[i / 2] = pack_pair<T>(values[i], values[i + 1]);
      } else {
        vector.words[i] = static_cast<T>(values[i]);
      }
    }
    return vector;
  }
};

// The result, and then the epilogue's other outputs.
CORTADO_DEVICE void* output_of(const ConvOperands& operands, int i) {
  return i == 0 ? operands.target : operands.formulas.outputs[i - 1];
}

// Finishes kCount consecutive channels of the target, at any number of pixels.
template <class T, int kCount>
class TargetWriter {
 public:
  // What one pixel's blend reads. A kernel can fetch several before it stores the first.
  struct Inputs {
    Vector<T, kCount> old;
    Vector<T, kCount> addend;
    Vector<T, kCount> images[Epilogue::kImages + 1];  // the last is unused
  };

  CORTADO_DEVICE TargetWriter(const ConvOperands& operands, uint32_t channel)
      : operands_(operands) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      bias_[i] = operands.bias != nullptr ? operands.bias[(channel + i) * operands.bias_stride] : 0;
    }
    prepare_channels<Epilogue>(held_, operands.formulas, channel);
  }

  CORTADO_DEVICE Inputs fetch(uint32_t target_offset, uint32_t addend_offset) const {
    Inputs inputs = {};
    if (operands_.beta != 0) inputs.old = Vector<T, kCount>::load(operands_.target, target_offset);
    if (operands_.addend != nullptr) {
      inputs.addend = Vector<T, kCount>::load(operands_.addend, addend_offset);
    }
#pragma unroll
    for (int i = 0; i != Epilogue::kImages; ++i)
      inputs.images[i] = Vector<T, kCount>::load(operands_.formulas.images[i], target_offset);
    return inputs;
  }

  CORTADO_DEVICE void store(uint32_t target_offset, const float* sums, const Inputs& inputs) const {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = operands_.alpha * sums[i] + bias_[i];
    if (operands_.beta != 0 || operands_.addend != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] += operands_.beta * inputs.old[i] + inputs.addend[i];
      }
    }
    if (operands_.activation != Activation::none) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = activate(operands_.activation, values[i]);
    }
    const auto result = Vector<T, kCount>::pack(values);
    if constexpr (Epilogue::kPresent) {
      store_formulas(target_offset, result, inputs);
    } else {
      result.store(operands_.target, target_offset);
    }
  }

  CORTADO_DEVICE void store_formulas(uint32_t target_offset, const Vector<T, kCount>& result,
                                     const Inputs& inputs) const {
    EpilogueRun<kCount> run;
#pragma unroll
    for (int i = 0; i < (1 + Epilogue::kImages) * kCount; ++i)
      run.x[i / kCount][i % kCount] =
          (i < kCount ? result : inputs.images[i / kCount - 1])[i % kCount];
    run.evaluate(held_);
#pragma unroll
    for (int i = 0; i <= Epilogue::kOutputs; ++i) {
      Vector<T, kCount>::pack(run.y[i]).store(output_of(operands_, i), target_offset);
    }
  }

  CORTADO_DEVICE void store(uint32_t target_offset, uint32_t addend_offset,
                            const float* sums) const {
    store(target_offset, sums, fetch(target_offset, addend_offset));
  }

 private:
  const ConvOperands& operands_;
  float bias_[kCount];
  Epilogue::Held held_[kCount];
};

// One element of the target, of any type.
CORTADO_DEVICE void store_target(const ConvOperands& o, int64_t offset, int64_t addend_offset,
                                 int64_t channel, float sum) {
  float value = o.alpha * sum;
  if (o.beta != 0) value += o.beta * load_as_float(o.type, o.target, offset);
  if (o.bias != nullptr) value += o.bias[channel * o.bias_stride];
  if (o.addend != nullptr) value += load_as_float(o.type, o.addend, addend_offset);
  value = activate(o.activation, value);
  if (Epilogue::kPresent && o.type == DataType::bf16) value = bf16(value);
  if (Epilogue::kPresent && o.type == DataType::f16) value = f16(value);
  EpilogueRun<1> run = {{{value}}};
#pragma unroll
  for (int i = 0; i != Epilogue::kImages; ++i)
    run.x[1 + i][0] = load_as_float(o.type, o.formulas.images[i], offset);
  run.evaluate({Epilogue::prepare(o.formulas, static_cast<int>(channel))});
#pragma unroll
  for (int i = 0; i <= Epilogue::kOutputs; ++i)
    store_from_float(o.type, output_of(o, i), offset, run.y[i][0]);
}

// One element of the weight gradient, of any type.
CORTADO_DEVICE void store_filter(const ConvOperands& o, int64_t offset, float sum) {
  float value = o.alpha * sum;
  if (o.beta != 0) value += o.beta * load_as_float(o.filter_type, o.filter, offset);
  store_from_float(o.filter_type, o.filter, offset, value);
}

}  // namespace cortado::conv
