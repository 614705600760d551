// MatMul: the batched matrix product of two blobs.
#include "cortado/matmul.hpp"

#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

Tensor transposed(const Tensor& x, bool really = true) {
  return really ? x.transpose(x.rank() - 2, x.rank() - 1) : x;
}

// A bottom in the layer's type, with leading axes of size 1 up to this rank.
Tensor factor(Forward& f, int i, int rank) {
  const Tensor x = f.bottom(i);
  require(x.rank() >= 2, "\"{}\" is {}; it needs 2 axes or more", f.config().bottom(i),
          to_string(x.sizes));
  return (x.type == f.type() ? x : f.compute(x, x, f.type())).along(rank - x.rank(), rank);
}

// scale * left * right, summed over the batch axes along which bottom i was broadcast.
void set_gradient(Backward& b, int i, const Tensor& bottom, const Tensor& left, const Tensor& right,
                  Dims sizes, float scale) {
  if (!b.wants(i)) return;
  const int rank = left.rank();
  const Dims own = bottom.along(rank - bottom.rank(), rank).sizes;
  std::copy(own.end() - 2, own.end(), sizes.end() - 2);
  const Tensor product = Tensor::packed(sizes == own ? b.type() : DataType::f32, sizes);
  b.add(Matmul{.a = left, .b = right, .c = product, .math = b.math(), .alpha = scale});
  b.set_bottom(i, b.reshape(sizes == own ? product : b.sum(own, product), bottom.sizes));
}

void matmul(Forward& f) {
  const proto::MatMulParameter& settings = f.config().matmul_param();
  const Tensor first = f.bottom(0), second = f.bottom(1);
  const int rank = std::max(first.rank(), second.rank());
  const bool flip_left = settings.transpose_a(), flip_right = settings.transpose_b();
  const Tensor left = transposed(factor(f, 0, rank), flip_left);
  const Tensor right = transposed(factor(f, 1, rank), flip_right);
  Dims sizes = left.sizes;
  for (int axis = 0; axis < rank - 2; ++axis)
    sizes[axis] = std::max(sizes[axis], right.sizes[axis]);
  sizes.back() = right.sizes.back();
  const Parameter bias =
      settings.bias_term() ? f.parameter({sizes.back()}, settings.bias_filler()) : Parameter();
  const float scale = settings.scale();
  const Tensor y = Tensor::packed(f.type(), sizes);
  f.add(
      Matmul{.a = left, .b = right, .c = y, .math = f.math(), .alpha = scale, .bias = bias.value});
  f.set_top(0, y);

  f.on_backward([=](Backward& b) {
    const Tensor dy = b.top(0);
    if (bias.value) b.sum_into(bias, dy, rank - 1, rank);
    set_gradient(b, 0, first, flip_left ? right : dy, transposed(flip_left ? dy : right), sizes,
                 scale);
    set_gradient(b, 1, second, transposed(flip_right ? dy : left), flip_right ? left : dy, sizes,
                 scale);
  });
}

const LayerType kMatMul("MatMul", matmul, {.bottoms = {2}});

}  // namespace
}  // namespace cortado::framework
