// Layers with a matrix of weights: InnerProduct multiplies by it, and Embed looks rows up in it.
#include "cortado/index.hpp"
#include "cortado/matmul.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

void inner_product(Forward& f) {
  const proto::InnerProductParameter& settings = f.config().inner_product_param();
  const Tensor bottom = f.bottom(0);
  const int axis = axis_of(bottom, settings.axis());
  const int64_t rows = count_of(bottom, 0, axis), inputs = count_of(bottom, axis, bottom.rank());
  const int64_t outputs = settings.num_output();
  require(outputs > 0, "give inner_product_param a num_output above 0");

  const bool transpose = settings.transpose();
  const Parameter weights = f.parameter(transpose ? Dims{inputs, outputs} : Dims{outputs, inputs},
                                        settings.weight_filler());
  const Parameter bias =
      settings.bias_term() ? f.parameter({outputs}, settings.bias_filler()) : Parameter();
  const Tensor w = transpose ? f.operand(weights) : f.operand(weights).transpose(0, 1);

  // Inputs are flattened in CHW order, so a channels-last bottom is copied.
  std::optional<Tensor> flat = bottom.reshape({rows, inputs});
  if (!flat || flat->type != f.type()) {
    flat = f.compute(Tensor::packed(f.type(), bottom.sizes), bottom).reshape({rows, inputs});
  }
  const Tensor x = *flat, y = Tensor::packed(f.type(), {rows, outputs});
  f.add(Matmul{.a = x, .b = w, .c = y, .math = f.math(), .bias = bias.value});
  Dims top_sizes(bottom.sizes.begin(), bottom.sizes.begin() + axis);
  top_sizes.push_back(outputs);
  f.set_top(0, f.reshape(y, top_sizes));

  f.on_backward([=](Backward& b) {
    const Tensor dy = b.reshape(b.top(0), y.sizes);
    // First, so that a short-lived copy of the weights is gone before their gradient is made.
    if (b.wants(0)) {
      const Tensor dx = Tensor::packed(b.type(), x.sizes);
      b.add(Matmul{.a = dy, .b = w.transpose(0, 1), .c = dx, .math = b.math()});
      b.set_bottom(0, b.reshape(dx, bottom.sizes));
    }
    if (bias.value) b.sum_into(bias, dy, 1, 2);
    if (const auto to = b.target(weights)) {
      b.add(Matmul{.a = (transpose ? x : dy).transpose(0, 1),
                   .b = transpose ? dy : x,
                   .c = to->gradient,
                   .math = b.math(),
                   .beta = to->beta});
    }
  });
}

void embed(Forward& f) {
  const proto::EmbedParameter& settings = f.config().embed_param();
  const int64_t rows = settings.input_dim(), width = settings.num_output();
  require(rows > 0 && width > 0, "give embed_param an input_dim and a num_output above 0");
  const Parameter table = f.parameter({rows, width}, settings.weight_filler());
  const Parameter bias =
      settings.bias_term() ? f.parameter({width}, settings.bias_filler()) : Parameter();

  const Tensor indices = f.indices(0, {f.bottom(0).count()}, rows);
  Tensor y = Tensor::packed(f.type(), {indices.count(), width});
  f.add(Gather{.table = table.value, .indices = indices, .y = y});
  if (bias.value) y = f.compute(y, y + bias.value.along(1, 2));
  Dims top_sizes = f.bottom(0).sizes;
  top_sizes.push_back(width);
  f.set_top(0, f.reshape(y, top_sizes));

  f.on_backward([=](Backward& b) {
    const Tensor dy = b.reshape(b.top(0), y.sizes);
    if (bias.value) b.sum_into(bias, dy, 1, 2);
    if (const auto to = b.target(table)) {
      b.add(GatherBackward{.dy = dy, .indices = indices, .dtable = to->gradient, .beta = to->beta});
    }
  });
}

const LayerType kInnerProduct("InnerProduct", inner_product);
const LayerType kEmbed("Embed", embed);

}  // namespace
}  // namespace cortado::framework
