// For a layer whose top is a part of its bottom.
#pragma once

#include "cortado/index.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {

// `part` gives that view of any tensor with the bottom's sizes. The rest has a gradient of 0.
inline void keep_part(Forward& f, const std::function<Tensor(const Tensor&)>& part) {
  const Tensor x = f.bottom(0);
  f.set_top(0, part(x));
  f.on_backward([=](Backward& b) {
    const Tensor dx = b.compute(x, 0);
    b.add(assign(part(dx), b.top_formula(0)));
    b.set_bottom(0, dx);
  });
}

// The places of x that `indices` name along an axis. With that axis in front, x is a table with a
// row for each place.
inline Tensor places_of(Forward& f, const Tensor& x, int axis, const Tensor& indices) {
  const Tensor front = x.transpose(0, axis);
  const Tensor table = f.reshape(front, {x.sizes[axis], count_of(front, 1, x.rank())});
  const Tensor y = Tensor::packed(x.type, {indices.count(), table.sizes[1]});
  f.add(Gather{.table = table, .indices = indices, .y = y});
  Dims sizes = front.sizes;
  sizes[0] = indices.count();
  return f.reshape(y, sizes).transpose(0, axis);
}

// Makes those of the bottom the top. A place that is named twice gets both gradients.
inline void keep_places(Forward& f, int axis, const Tensor& indices) {
  const Tensor front = f.bottom(0).transpose(0, axis);
  const int64_t width = count_of(front, 1, front.rank());
  f.set_top(0, places_of(f, f.bottom(0), axis, indices));
  f.on_backward([=](Backward& b) {
    const Tensor dy = b.reshape(b.top(0).transpose(0, axis), {indices.count(), width});
    const Tensor dx = Tensor::packed(DataType::f32, {front.sizes[0], width});
    b.add(GatherBackward{.dy = dy, .indices = indices, .dtable = dx});
    b.set_bottom(0, b.reshape(dx, front.sizes).transpose(0, axis));
  });
}

}  // namespace cortado::framework
