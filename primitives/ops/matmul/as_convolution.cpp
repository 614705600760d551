#include "ops/matmul/as_convolution.hpp"

namespace cortado {

std::optional<Problem> as_convolution(const Problem& problem, bool any_strides) {
  const auto* p = problem.as<Matmul>();
  if (p == nullptr || p->c.count() == 0 || p->a.count() == 0) return std::nullopt;
  const int last = p->c.rank() - 1;
  const auto transposed = [&](const Tensor& matrix) { return matrix.transpose(last - 1, last); };
  if (p->b.count() != p->b.sizes[last - 1] * p->b.sizes[last] ||
      p->a.count() / p->a.sizes[last] != p->c.count() / p->c.sizes[last]) {
    return std::nullopt;
  }
  const auto as_pixels = [&](const Tensor& rows) -> std::optional<Tensor> {
    if (!rows) return rows;
    const int64_t columns = rows.sizes.back();
    const auto pixels = rows.reshape({rows.count() / columns, columns, 1, 1});
    return pixels && (any_strides || columns == 1 || pixels->strides[1] == 1) ? pixels
                                                                              : std::nullopt;
  };
  const auto a = as_pixels(p->a), b = as_pixels(p->b), c = as_pixels(p->c);
  const auto addend = as_pixels(p->addend);
  if (!c || !addend) return std::nullopt;
  if (a && p->c.type == p->a.type) {
    if (const auto w = as_pixels(transposed(p->b))) {
      return ConvForward{.x = *a,
                         .w = *w,
                         .y = *c,
                         .math = p->math,
                         .alpha = p->alpha,
                         .beta = p->beta,
                         .bias = p->bias,
                         .addend = *addend,
                         .activation = p->activation};
    }
    if (b && p->activation == Activation::none) {
      return ConvBackwardData{.dy = *a,
                              .w = *b,
                              .dx = *c,
                              .math = p->math,
                              .alpha = p->alpha,
                              .beta = p->beta,
                              .bias = p->bias,
                              .addend = *addend};
    }
  }
  const auto dy = as_pixels(transposed(p->a));
  if (!dy || !b || p->a.count() != p->a.sizes[last - 1] * p->a.sizes[last] || p->bias ||
      p->addend || p->activation != Activation::none) {
    return std::nullopt;
  }
  return ConvBackwardFilter{
      .x = *b, .dy = *dy, .dw = *c, .math = p->math, .alpha = p->alpha, .beta = p->beta};
}

}  // namespace cortado
