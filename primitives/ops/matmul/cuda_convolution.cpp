// Rows times one matrix of weights is a 1x1 convolution. The convolution engines add the bias and
// the addend and activate while the sums are in registers, where cuBLASLt needs a second pass.
#include "cortado/conv.hpp"
#include "ops/conv/delegation.hpp"
#include "ops/matmul/engines.hpp"
#include "plan/operation.hpp"

namespace cortado::matmul {

Offer convolution_matmul(const Matmul& p, const Device& device) {
  const Shape s(p);
  if (!has_epilogue(p)) return decline("there is nothing to fuse");
  if (p.c.type == DataType::f32) return decline("it takes only f16 and bf16");
  if (s.k == 0 || p.b.count() != s.k * s.n || p.a.count() != s.batch * s.m * s.k) {
    return decline("the batch does not share one b");
  }
  const auto as_pixels = [](const Tensor& rows) {
    const int64_t columns = rows.sizes.back();
    return rows.reshape({rows.count() / columns, columns, 1, 1});
  };
  const auto x = as_pixels(p.a), y = as_pixels(p.c);
  const auto w = as_pixels(p.b.transpose(p.b.rank() - 2, p.b.rank() - 1));
  const auto addend = p.addend ? as_pixels(p.addend) : Tensor{};
  if (!x || !w || !y || !addend) return decline("an operand's rows are not evenly spaced");

  const ConvForward convolution{.x = *x,
                                .w = *w,
                                .y = *y,
                                .alpha = p.alpha,
                                .beta = p.beta,
                                .bias = p.bias,
                                .addend = *addend,
                                .activation = p.activation};
  return conv::delegate(ConvForward::operation().engines, Problem(convolution), device,
                        "no tensor-core convolution takes these strides");
}

}  // namespace cortado::matmul
