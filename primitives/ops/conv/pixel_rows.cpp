#include "ops/conv/pixel_rows.hpp"

#include <vector>

namespace cortado::conv {

int64_t pixel_pitch(const Tensor& image) {
  if (image.sizes[1] > 1 && image.strides[1] != 1) return 0;
  int64_t pitch = 0;
  int64_t pixels = 1;
  for (int axis = image.rank() - 1; axis >= 0; --axis) {
    if (axis == 1 || image.sizes[axis] == 1) continue;
    if (pixels == 1) pitch = image.strides[axis];
    if (image.strides[axis] != pitch * pixels) return 0;
    pixels *= image.sizes[axis];
  }
  if (pixels == 1) return image.sizes[1];
  return pitch >= image.sizes[1] && pitch < (1 << 24) ? pitch : 0;
}

std::string obstacle_to_rows(const Tensor& image) {
  if (!image) return "";
  const int64_t pitch = pixel_pitch(image);
  if (pitch == 0) return "images must be channels last";
  if (pitch * size_of(image.type) % 16 != 0 || image.alignment() < 16)
    return "pixels must start at multiples of 16 bytes";
  return "";
}

std::string obstacle_to_output(const FusedTask& task) {
  if (task.formulas.has_prologue()) return "it takes no prologue";
  if (task.formulas.has_epilogue() && (task.mean || task.mask || task.dshift))
    return "it takes formulas or its ready forms, not both";
  std::vector<Tensor> images = {task.target(), task.addend, task.norm_x};
  images.insert(images.end(), task.code.images.begin(), task.code.images.end());
  images.insert(images.end(), task.code.outputs.begin(), task.code.outputs.end());
  for (const Tensor& image : images) {
    if (std::string why = obstacle_to_rows(image); !why.empty()) return why;
  }
  if (task.mask && pixel_pitch(task.mask) == 0) return "the mask must be channels last";
  for (const Tensor* vector :
       {&task.bias, &task.addend_scale, &task.mean, &task.variance, &task.dscale, &task.dshift}) {
    if (*vector && !vector->is_packed()) return "per-channel vectors must be packed";
  }
  if (task.pass == ConvPass::wgrad) return "";
  if (task.addend && task.beta != 0) return "it takes an addend or a beta, not both";
  if (task.pass == ConvPass::fprop && task.mean && (task.addend || task.beta != 0)) {
    return "it takes statistics or an addend, not both";
  }
  return "";
}

}  // namespace cortado::conv
