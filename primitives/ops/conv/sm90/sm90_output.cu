#include <algorithm>

#include "ops/conv/sm90/output.cuh"
#include "plan/fitted.hpp"

namespace cortado::sm90 {
namespace {

bool adds(const Task& task) { return task.addend || task.beta != 0; }
int images(const Task& task) { return task.norm_x ? 1 : static_cast<int>(task.code.images.size()); }

}  // namespace

PixelRows pixel_rows(const Tensor& image, const Arguments& arguments) {
  if (!image) return {};
  return {arguments.data<char>(image),
          static_cast<uint32_t>(pixel_pitch(image) * size_of(image.type))};
}

Extras extras_of(const Task& task) {
  if (task.formulas.has_epilogue()) return Extras::formulas;
  if (task.pass == ConvPass::fprop && task.mean) return Extras::moments;
  const bool masked_or_summed = task.pass == ConvPass::dgrad && (task.mask || task.dshift);
  if (task.x.type == DataType::f32) return Extras::none;
  return adds(task) || masked_or_summed ? Extras::operands : Extras::none;
}

uint32_t epilogue_warp_bytes(const Task& task, Slabs slabs) {
  if (task.x.type == DataType::f32) return slabs.bytes();
  // The result is staged in the slab that held its addend.
  return slabs.bytes() * ((adds(task) ? slabs.depth() : 1) + images(task) * slabs.depth());
}

double epilogue_cycles(const Task& task, Slabs slabs) {
  // A lane has 32 elements of a slab. The slabs are unrolled, so many miss the instruction cache.
  const double formulas = 32 * (task.code.epilogue.instructions + 3.0 * task.code.outputs.size());
  const bool misses = formulas * slabs.count() > 2500;
  const double per_slab = fitted("output.slab_cycles", 590) +
                          (adds(task) ? fitted("output.addend_cycles", 900) : 0) +
                          images(task) * fitted("output.image_cycles", 900) +
                          formulas * (misses ? fitted("output.long_formula_cycles", 1.8)
                                             : fitted("output.formula_cycles", 1.2));
  return (fitted("output.start_cycles", 1460) + slabs.count() * per_slab * slabs.width() / 64) *
         (task.x.type == DataType::f32 ? fitted("output.f32", 2.5) : 1);
}

OutputParams output_params(const Task& task, Slabs slabs, const Arguments& arguments) {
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
      .warp_bytes = epilogue_warp_bytes(task, slabs),
      .formulas = task.code.operands(arguments)};
  const auto rows = [&](const Tensor& image) { return pixel_rows(image, arguments); };
  std::ranges::transform(task.code.images, p.images, rows);
  std::ranges::transform(task.code.outputs, p.outputs, rows);
  return p;
}

std::function<KernelText()> text_with_formulas(const Task& task, const char* header,
                                               const char* kernel, size_t parameter_bytes,
                                               const std::string& sizes) {
  if (!task.formulas.has_epilogue()) return {};
  return [=] {
    return task.code.kernel(
        header,
        conv::instance(std::string("cortado::sm90::") + kernel, task.x.type,
                       sizes + (task.pass == ConvPass::dgrad ? "true" : "false"),
                       "cortado::sm90::Extras::formulas"),
        parameter_bytes);
  };
}

}  // namespace cortado::sm90
