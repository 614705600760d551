// The `patches` engine, for a stem whose windows lie side by side, such as a vision transformer's
// 16x16 at stride 16. Three channels are too few for a tensor core, but in a channels-last image
// one row of a window is a run of 48 values. So each row of windows is seen as an image of its own,
// with such runs as its pixels, and another engine takes that.
#include "ops/conv/delegation.hpp"
#include "ops/conv/engines.hpp"

namespace cortado::conv {
namespace {

// [N, C, H, W] as [N * H / rows, columns * C, rows, W / columns], if it is packed enough.
std::optional<Tensor> in_runs(const Tensor& image, int64_t rows, int64_t columns) {
  if (!image) return image;
  const Dims& s = image.sizes;
  const auto runs = image.permute({0, 2, 3, 1})
                        .reshape({s[0] * s[2] / rows, rows, s[3] / columns, columns * s[1]});
  return runs ? std::optional(runs->permute({0, 3, 1, 2})) : std::nullopt;
}

}  // namespace

Offer patches_engine(const FusedTask& task, const Device& device) {
  const ConvShape& shape = task.shape;
  const auto is_tiled = [&](int axis) {
    return shape.stride[axis] == shape.filter[axis] && shape.dilation[axis] == 1 &&
           shape.pad[axis] + shape.pad_after[axis] == 0 &&
           shape.input[axis] % shape.filter[axis] == 0;
  };
  if (shape.axes != 2 || !is_tiled(1) || !is_tiled(2) || shape.filter[2] == 1 || shape.c >= 8 ||
      shape.groups > 1 || shape.flip || shape.unshared || task.x.count() == 0) {
    return decline("it takes windows of a few channels that lie side by side");
  }
  if (task.formulas.any() || task.has_ready_forms())
    return decline("it takes no fused work but statistics");
  const int64_t rows = shape.filter[1], columns = shape.filter[2];
  const auto x = in_runs(task.x, rows, columns), w = in_runs(task.w, rows, columns),
             y = in_runs(task.y, 1, 1);
  const auto addend = task.pass == ConvPass::dgrad ? in_runs(task.addend, rows, columns)
                                                   : in_runs(task.addend, 1, 1);
  if (!x || !w || !y || !addend || (task.pass == ConvPass::dgrad && task.bias))
    return decline("a window's rows must be runs in memory");

  FusedTask seen = task;
  seen.shape = conv_shape(ConvForward{*x, *w, *y});
  seen.x = *x;
  seen.w = *w;
  seen.y = *y;
  seen.addend = *addend;
  return delegate(task_engines(), seen, device, "no tensor-core convolution takes these runs");
}

}  // namespace cortado::conv
