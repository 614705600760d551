// The addresses of a running convolution, and what it does with each finished sum.
#pragma once

#include "ops/conv/formula_operands.hpp"
#include "ops/conv/shape.hpp"
#ifndef __CUDACC_RTC__
#include "ops/conv/task.hpp"
#include "plan/engine.hpp"
#endif

namespace cortado::conv {

// Plain data, which a kernel can take by value. The names are implicit_gemm.hpp's.
struct ConvOperands {
  const void* source;
  void* filter;
  void* target;
  const void* addend;  // or null, as is bias
  const float* bias;
  int64_t bias_stride;
  DataType type;
  DataType filter_type;  // differs only for an f32 weight gradient
  float alpha;
  float beta;
  Activation activation;
  void* workspace;
  FormulaOperands formulas = {};

#ifndef __CUDACC_RTC__
  ConvOperands(const ConvTask& task, const Arguments& arguments)
      : source(address(task.source(), arguments)),
        filter(address(task.w, arguments)),
        target(address(task.target(), arguments)),
        addend(address(task.addend, arguments)),
        bias(arguments.data<float>(task.bias)),
        bias_stride(task.bias ? task.bias.strides[0] : 0),
        type(task.x.type),
        filter_type(task.w.type),
        alpha(task.alpha),
        beta(task.beta),
        activation(task.activation),
        workspace(arguments.workspace) {}

 private:
  static void* address(const Tensor& tensor, const Arguments& arguments) {
    return tensor && tensor.count() > 0 ? arguments.data(tensor) : nullptr;
  }
#endif
};

#ifndef __CUDACC_RTC__
inline void* element_at(DataType type, const void* data, int64_t offset) {
  return static_cast<std::byte*>(const_cast<void*>(data)) +
         offset * static_cast<int64_t>(size_of(type));
}
#endif

}  // namespace cortado::conv
