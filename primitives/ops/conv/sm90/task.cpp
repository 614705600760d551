#include "ops/conv/sm90/task.hpp"

#include <algorithm>

namespace cortado::sm90 {

std::string obstacle(const Task& task, const Device& device, Also also) {
  const ConvShape& shape = task.shape;
  if (device.architecture != 90) return "it needs a Hopper GPU";
  if (task.x.type == DataType::f32) {
    if (also != Also::tf32) return "it takes bf16 and f16";
    if (task.math != Math::tf32) return "f32 needs math=tf32";
  }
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
  if (narrow && pixel_pitch(task.x) != shape.c) return "an image of few channels must have no gaps";
  for (const std::string& why :
       {conv::obstacle_to_output(task), narrow ? "" : conv::obstacle_to_rows(task.source()),
        conv::obstacle_to_rows(task.second.source)}) {
    if (!why.empty()) return why;
  }
  for (const Tensor* filter : {&task.w, &task.second.w}) {
    if (!*filter) continue;
    if (!filter->is_channels_last()) return "the filter must be channels last";
    if (!narrow && filter->alignment() < 16) return "the filter must be aligned to 16 bytes";
  }
  return "";
}

}  // namespace cortado::sm90
