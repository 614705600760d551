#include "ops/conv/task.hpp"

#include <algorithm>
#include <numeric>

#include "plan/operation.hpp"

namespace cortado {
namespace {

// The share of one input axis that the filter's taps reach, borders aside.
double touched_share(const ConvShape& shape, int axis) {
  const int64_t stride = shape.stride[axis];
  const int64_t phases =
      std::min(shape.filter[axis], stride / std::gcd(stride, shape.dilation[axis]));
  if (phases == stride) return 1;
  return std::min(1.0, static_cast<double>(phases) * shape.output[axis] /
                           std::max<int64_t>(shape.input[axis], 1));
}

double element_bytes(const Tensor& tensor) {
  return tensor ? static_cast<double>(tensor.count()) * size_of(tensor.type) : 0;
}

}  // namespace

ConvTask::ConvTask(const ConvForward& problem)
    : pass(ConvPass::fprop),
      shape(conv_shape(problem)),
      x(problem.x),
      w(problem.w),
      y(problem.y),
      math(problem.math),
      alpha(problem.alpha),
      beta(problem.beta),
      bias(problem.bias),
      addend(problem.addend),
      activation(problem.activation) {}

ConvTask::ConvTask(const ConvBackwardData& problem)
    : pass(ConvPass::dgrad),
      shape(conv_shape(problem)),
      x(problem.dx),
      w(problem.w),
      y(problem.dy),
      math(problem.math),
      alpha(problem.alpha),
      beta(problem.beta),
      bias(problem.bias),
      addend(problem.addend) {}

ConvTask::ConvTask(const ConvBackwardFilter& problem)
    : pass(ConvPass::wgrad),
      shape(conv_shape(problem)),
      x(problem.x),
      w(problem.dw),
      y(problem.dy),
      math(problem.math),
      alpha(problem.alpha),
      beta(problem.beta) {}

std::optional<ConvTask> ConvTask::of(const Problem& problem) {
  if (const auto* forward = problem.as<ConvForward>()) return ConvTask(*forward);
  if (const auto* data = problem.as<ConvBackwardData>()) return ConvTask(*data);
  if (const auto* filter = problem.as<ConvBackwardFilter>()) return ConvTask(*filter);
  return std::nullopt;
}

double ConvTask::bytes() const {
  double x_bytes = element_bytes(x);
  if (pass != ConvPass::dgrad) {
    for (int axis = 0; axis < kConvAxes; ++axis) x_bytes *= touched_share(shape, axis);
  }
  return x_bytes + element_bytes(w) + element_bytes(y) + element_bytes(bias) +
         element_bytes(addend) + (beta != 0 ? element_bytes(result()) : 0) + formulas.bytes();
}

double ConvTask::flop_rate(const Device& device) const {
  // One channel a group leaves no matrix for tensor cores to multiply.
  const bool depthwise = shape.groups > 1 && shape.group_c() == 1 && shape.group_k() == 1;
  return depthwise ? device.fp32_flops : matrix_flop_rate(device, x.type, math);
}

bool ConvTask::has_32_bit_offsets() const {
  const auto fits = [](const Tensor& tensor) {
    return !tensor || std::max(tensor.extent(), tensor.count()) <= INT32_MAX;
  };
  return fits(x) && fits(w) && fits(y) && fits(addend);
}

}  // namespace cortado
