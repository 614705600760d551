// What a host needs besides ONNX's operators.
#include "framework/onnx/import/builder.hpp"

namespace cortado::framework::onnx {
namespace {

// Passes its input on, if that has the sizes that the host expects.
Values hosted_result(Builder& /*b*/, const Call& c) {
  const Dims sizes = c.list("sizes").value_or(Dims());
  require(c[0].sizes == sizes, "the layers would give {} in place of {}", list_text(c[0].sizes),
          list_text(sizes));
  return {c[0]};
}

// Its input in FP32 if `wide`, and else in the type of the net's products.
Values hosted_store(Builder& b, const Call& c) {
  const std::optional<Value> image = b.image_behind(c.real(0));
  const Value top = b.layer("Formula", {image.value_or(c[0])}, "formula: 'x'");
  b.layers[top.layer].config.set_forward_type(c.integer("wide", 1) != 0 ? proto::FLOAT
                                                                        : proto::FLOAT16);
  return {image ? b.channels_last(top) : top};
}

// The inputs are BatchNormalization's, and all but the first may be left out. In training the mean
// and the unbiased variance move towards the batch's by the share `momentum`, in place.
Values hosted_batch_norm(Builder& b, const Call& c) {
  const Dims channels = {c.real(0).sizes[c[0].axis(1)]};
  const auto given = [&](size_t input, float otherwise) {
    return c.has(input) ? c.known(input) : b.filled(channels, otherwise);
  };
  const std::string settings = fmt::format(
      "scale_bias: true eps: {} moving_average_fraction: {} use_global_stats: {}",
      c.number("epsilon", 0), 1 - c.number("momentum", 0), c.integer("training", 0) == 0);
  return {b.layer("BatchNorm", {c[0]}, settings,
                  {given(3, 0), given(4, 1), b.filled({1}, 1), given(1, 1), given(2, 0)})};
}

const OperatorType kHostedOperators[] = {
    {"cortado.Result", "sizes", hosted_result},
    {"cortado.Store", "wide", hosted_store},
    {"cortado.BatchNorm", "epsilon,momentum,training", hosted_batch_norm}};

}  // namespace
}  // namespace cortado::framework::onnx
