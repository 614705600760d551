// Makes one element of c from its product, for any type and strides.
#pragma once

#include "cuda/kernel.cuh"
#include "ops/common/activation_bounds.hpp"
#include "ops/matmul/engines.hpp"

namespace cortado::matmul {

struct Epilogue {
  Matrices c, addend;
  Vector bias;
  float alpha, beta;
  ActivationBounds bounds;

  Epilogue(const Matmul& p, const Arguments& args)
      : c(p.c, p.c, args.data(p.c)),
        addend(p.addend, p.c, args.data(p.addend)),
        bias(args, p.bias),
        alpha(p.alpha),
        beta(p.beta),
        bounds(p.activation) {}

  __device__ __noinline__ void store(int64_t batch, int64_t i, int64_t j, float product) const {
    const DataType type = c.batches.type;
    const int64_t at = c.at(batch, i, j);
    float value = alpha * product + bias.value_or(j, 0);
    if (beta != 0) value += beta * load_as_float(type, c.batches.data, at);
    if (addend) value += load_as_float(type, addend.batches.data, addend.at(batch, i, j));
    store_from_float(type, c.batches.data, at, bounds.apply(value));
  }
};

}  // namespace cortado::matmul
