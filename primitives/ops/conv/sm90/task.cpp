#include "ops/conv/sm90/task.hpp"

#include <algorithm>

namespace cortado::sm90 {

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

std::string obstacle(const Task& task, const Device& device, Also also) {
  const ConvShape& shape = task.shape;
  if (device.architecture != 90) return "it needs a Hopper GPU";
  if (task.x.type == DataType::f32) {
    if (also != Also::tf32 || task.mask || task.takes_sums() || task.second.w || task.addend_scale)
      return "it takes bf16 and f16";
    if (task.math != Math::tf32) return "f32 needs math=tf32";
  }
  if (task.formulas.has_prologue()) return "it takes no prologue";
  if (task.formulas.has_epilogue() && (task.mean || task.mask || task.dshift))
    return "it takes formulas or its ready forms, not both";
  if (shape.unshared) return "it takes shared filters";
  if (task.x.count() == 0 || task.y.count() == 0) return "a tensor is empty";
  const bool narrow =
      also == Also::narrow_x && shape.c < 8 && shape.groups == 1 && task.pass != ConvPass::dgrad;
  if ((shape.group_c() % 8 != 0 && !narrow) || shape.group_k() % 8 != 0 ||
      (task.second.source && task.second.source.sizes[1] % 8 != 0)) {
    return "a group's channels must be a multiple of 8";
  }
  // Pixels and filter elements are counted in 32 bits, with room for a ragged last tile.
  constexpr int64_t kMostCounted = int64_t{1} << 30;
  if (shape.n * std::max(shape.input_pixels(), shape.output_pixels()) > kMostCounted ||
      task.w.count() > kMostCounted) {
    return "it takes up to 2^30 pixels and filter elements";
  }
  std::vector<const Tensor*> images = {&task.x, &task.y, &task.addend, &task.norm_x,
                                       &task.second.source};
  for (const Tensor& image : task.code.images) images.push_back(&image);
  for (const Tensor& image : task.code.outputs) images.push_back(&image);
  for (const Tensor* image : images) {
    if (!*image) continue;
    const int64_t pitch = pixel_pitch(*image);
    if (pitch == 0) return "images must be channels last";
    if (narrow && image == &task.x ? pitch != shape.c : pitch % 8 != 0 || image->alignment() < 16) {
      return "pixels must start at multiples of 16 bytes";
    }
  }
  for (const Tensor* filter : {&task.w, &task.second.w}) {
    if (!*filter) continue;
    if (!filter->is_channels_last()) return "the filter must be channels last";
    if (!narrow && filter->alignment() < 16) return "the filter must be aligned to 16 bytes";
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

}  // namespace cortado::sm90
