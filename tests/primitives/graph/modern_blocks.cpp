#include "cortado/formula.hpp"
#include "cortado/group_norm.hpp"
#include "cortado/matmul.hpp"
#include "cortado/pointwise.hpp"
#include "primitives/graph/toy_net.hpp"

namespace cortado::test {
namespace {

Tensor rows_of(const Tensor& image) {
  return *image.permute({0, 2, 3, 1}).reshape({image.count() / image.sizes[1], image.sizes[1]});
}

Tensor vector_of(int64_t count) { return Tensor::packed(DataType::f32, {count}); }

}  // namespace

Tensor ToyNet::apply(const Tensor& x, const std::string& formula) {
  const Expression value = formula::parse(formula, {{"x", x}});
  Tensor y = graph_.evaluate(value);
  on_backward(y, [=, this](const Tensor& dy) {
    send(x, graph_.evaluate(*formula::derivative(value, x, dy, y)));
  });
  return y;
}

Tensor ToyNet::layer_scale(const Tensor& x) {
  const Tensor scale = new_input(vector_of(x.sizes[1]), 0.5, 1.5).along(1, 4);
  Tensor y = graph_.evaluate(x * scale);
  on_backward(y, [=, this](const Tensor& dy) {
    graph_.add(Reduce{new_output(vector_of(x.sizes[1])).along(1, 4), dy * x});
    send(x, graph_.evaluate(dy * scale));
  });
  return y;
}

Tensor ToyNet::squeeze_excite(const Tensor& x) {
  const PoolGeometry all{.mode = PoolMode::average, .window = {x.sizes[2], x.sizes[3]}};
  const Tensor mean = Tensor::channels_last(x.type, {x.sizes[0], x.sizes[1], 1, 1});
  graph_.add(PoolForward{.x = x, .y = mean, .geometry = all});
  on_backward(mean, [=, this](const Tensor& dy) {
    const Tensor dx = Tensor::like(x);
    graph_.add(PoolBackward{.dy = dy, .dx = dx, .geometry = all});
    send(x, dx);
  });
  const Tensor narrow = apply(conv(mean, sampler_.pick({6, 8}), 1, 1, true), "x * sigmoid(x)");
  const Tensor gate = apply(conv(narrow, x.sizes[1], 1, 1, true), "sigmoid(x)");
  Tensor y = graph_.evaluate(x * gate);
  on_backward(y, [=, this](const Tensor& dy) {
    const Tensor dgate = Tensor::like(gate);
    graph_.add(Reduce{dgate, dy * x});
    send(gate, dgate);
    send(x, graph_.evaluate(dy * gate));
  });
  return y;
}

Tensor ToyNet::layer_norm(const Tensor& x) {
  const int64_t channels = x.sizes[1];
  const auto by_row = [&] { return Tensor::packed(DataType::f32, {x.count() / channels, 1}); };
  Tensor y = Tensor::channels_last(x.type, x.sizes);
  const GroupNormForward norm{.x = rows_of(x),
                              .y = rows_of(y),
                              .scale = new_input(vector_of(channels), 0.5, 1.5),
                              .shift = new_input(vector_of(channels), -0.5, 0.5),
                              .mean = by_row(),
                              .inverse_deviation = by_row()};
  graph_.add(norm);
  on_backward(y, [=, this](const Tensor& dy) {
    const Tensor dx = Tensor::like(y);
    graph_.add(GroupNormBackward{norm.x, rows_of(dy), rows_of(dx), norm.mean,
                                 norm.inverse_deviation, norm.scale,
                                 new_output(vector_of(channels)), new_output(vector_of(channels))});
    send(x, dx);
  });
  return y;
}

Tensor ToyNet::linear(const Tensor& x, int64_t outputs) {
  const double bound = std::sqrt(3.0 / static_cast<double>(x.sizes[1]));
  const Tensor w = new_input(Tensor::packed(x.type, {outputs, x.sizes[1]}), -bound, bound);
  Tensor y = Tensor::channels_last(x.type, {x.sizes[0], outputs, x.sizes[2], x.sizes[3]});
  graph_.add(Matmul{.a = rows_of(x),
                    .b = w.transpose(0, 1),
                    .c = rows_of(y),
                    .math = math_,
                    .bias = new_input(vector_of(outputs), -0.5, 0.5)});
  on_backward(y, [=, this](const Tensor& dy) {
    const Tensor dx = Tensor::channels_last(x.type, x.sizes);
    graph_.add(Matmul{rows_of(dy), w, rows_of(dx), math_});
    graph_.add(Reduce{new_output(vector_of(outputs)).along(1, 2), rows_of(dy)});
    graph_.add(Matmul{rows_of(dy).transpose(0, 1), rows_of(x),
                      new_output(Tensor::like(w, DataType::f32)), math_});
    send(x, dx);
  });
  return y;
}

Tensor ToyNet::modern_block(const Tensor& x, int64_t kind, bool smooth) {
  const std::string activation =
      smooth || sampler_.one_in(3)
          ? sampler_.pick({"x * sigmoid(x)", "x * (0.5 + 0.5 * erf(x * 0.70710678))",
                           "x * tanh(log1p(exp(x)))"})
          : sampler_.pick({"max(x, 0)", "min(max(x, 0), 6)", "x * min(max(x / 6 + 0.5, 0), 1)"});
  const auto activated = [&](const Tensor& input) { return apply(input, activation); };
  const int64_t channels = x.sizes[1], wide = channels * sampler_.between(2, 3);
  if (kind <= 1) {  // MobileNet's and EfficientNet's
    const int64_t stride = sampler_.between(1, 2);
    Tensor y = activated(norm(conv(x, wide, 1)));
    y = activated(norm(conv(y, wide, sampler_.pick({3, 5}), stride, false, wide)));
    y = norm(conv(kind == 0 ? squeeze_excite(y) : y, channels, 1));
    return stride == 1 ? add(y, x) : y;
  }
  if (kind == 2) {  // ConvNeXt's
    const Tensor y = layer_norm(conv(x, channels, 7, 1, true, channels));
    return add(layer_scale(conv(activated(conv(y, wide, 1, 1, true)), channels, 1, 1, true)), x);
  }
  if (kind == 3) {  // a transformer's, after a sum that no product can take in
    const Tensor sum = add(layer_norm(x), x);
    return add(linear(activated(linear(layer_norm(sum), wide)), channels), sum);
  }
  if (kind == 4) return activated(norm(conv(activated(conv(x, wide, 3, 1, true)), channels, 3)));
  // DenseNet's, with each concatenation made of all the parts, or of the last one and a new part.
  const bool nested = sampler_.one_in(2);
  const auto normalized = [&](const Tensor& all) {
    return smooth ? activated(norm(all)) : activate(norm(all));
  };
  std::vector<Tensor> parts = {x};
  Tensor all = x;
  for (int layer = 0; layer < 4; ++layer) {
    parts.push_back(conv(normalized(all), 8, layer % 2 == 0 ? 3 : 1));
    all = nested ? concat(all, parts.back()) : concat(parts);
  }
  return conv(normalized(all), channels, 1);
}

}  // namespace cortado::test
