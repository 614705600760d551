// Rows times one matrix of weights is a 1x1 convolution. The convolution engines add the bias and
// the addend and activate while the sums are in registers, where cuBLASLt needs a second pass.
#include "ops/conv/delegation.hpp"
#include "ops/matmul/as_convolution.hpp"
#include "ops/matmul/engines.hpp"
#include "plan/operation.hpp"

namespace cortado::matmul {

Offer convolution_matmul(const Matmul& p, const Device& device) {
  if (!has_epilogue(p)) return decline("there is nothing to fuse");
  if (p.c.type == DataType::f32) return decline("it takes only f16 and bf16");
  const std::optional<Problem> convolution = as_convolution(p, /*any_strides=*/true);
  if (!convolution) return decline("it takes evenly spaced rows, and one b for the whole batch");
  return conv::delegate(convolution->operation().engines, *convolution, device,
                        "no tensor-core convolution takes these strides");
}

}  // namespace cortado::matmul
