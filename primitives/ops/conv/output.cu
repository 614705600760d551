#include <algorithm>

#include "ops/conv/output.cuh"

namespace cortado::conv {

PixelRows pixel_rows(const Tensor& image, const Arguments& arguments) {
  if (!image) return {};
  return {arguments.data<char>(image),
          static_cast<uint32_t>(pixel_pitch(image) * size_of(image.type))};
}

OutputParams output_params(const FusedTask& task, const Arguments& arguments) {
  OutputParams p = {
      .result = pixel_rows(task.result(), arguments),
      .addend = pixel_rows(task.beta != 0 ? task.result() : task.addend, arguments),
      .images = {pixel_rows(task.norm_x, arguments)},
      .mask = pixel_rows(task.mask, arguments),
      .bias = arguments.data<float>(task.bias),
      .addend_scales = arguments.data<float>(task.addend_scale),
      .alpha = task.alpha,
      .addend_scale = task.beta != 0 ? task.beta : 1,
      .activation = task.activation,
      .partial_sums = task.takes_sums() ? static_cast<double2*>(arguments.workspace) : nullptr,
      .channels = static_cast<int>(task.result().sizes[1]),
      .formulas = task.code.operands(arguments)};
  const auto rows = [&](const Tensor& image) { return pixel_rows(image, arguments); };
  std::ranges::transform(task.code.images, p.images, rows);
  std::ranges::transform(task.code.outputs, p.outputs, rows);
  return p;
}

}  // namespace cortado::conv
