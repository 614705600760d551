// Pad, Take and Reduce: layers that lengthen, thin out or collapse any axes.
#include <utility>

#include "cortado/index.hpp"
#include "framework/layer.hpp"
#include "framework/layers/part.hpp"

namespace cortado::framework {
namespace {

void pad_layer(Forward& f) {
  const proto::PadParameter& settings = f.config().pad_param();
  const Tensor x = f.bottom(0);
  require(settings.before_size() == x.rank() && settings.after_size() == x.rank(),
          "its bottom is {}; give pad_param a `before` and an `after` for each of the {} axes",
          to_string(x.sizes), x.rank());
  Dims sizes = x.sizes;
  for (int axis = 0; axis < x.rank(); ++axis)
    sizes[axis] += int64_t{settings.before(axis)} + settings.after(axis);
  const auto inside = [=](Tensor whole) {
    for (int axis = 0; axis < x.rank(); ++axis)
      whole = whole.slice(axis, settings.before(axis), x.sizes[axis]);
    return whole;
  };
  const Tensor y = f.compute(new_activation(x.type, sizes), settings.value());
  f.add(assign(inside(y), x));
  f.set_top(0, y);
  f.on_backward([=](Backward& b) { b.set_bottom(0, inside(b.top(0))); });
}

void take_listed(Forward& f, int axis) {
  constexpr int64_t kExactInFloat = 1 << 24;
  const auto& listed = f.config().take_param().index();
  for (const uint32_t index : listed) {
    require(index < std::min(f.bottom(0).sizes[axis], kExactInFloat),
            "index {} is past the end of axis {} of {}", index, axis, to_string(f.bottom(0).sizes));
  }
  keep_places(f, axis, f.constant({{listed.size()}, {listed.begin(), listed.end()}}));
}

void take_layer(Forward& f) {
  const proto::TakeParameter& s = f.config().take_param();
  const Tensor x = f.bottom(0);
  const int axis = axis_of(x, s.axis());
  if (!s.index().empty()) {
    require(!s.has_first() && !s.has_count() && !s.has_step(),
            "give index, or first, count and step, not both");
    return take_listed(f, axis);
  }
  require(s.count() > 0 && s.step() > 0 &&
              s.first() + uint64_t{s.count() - 1} * s.step() < static_cast<uint64_t>(x.sizes[axis]),
          "{} places, {} apart from {} on, do not lie within axis {} of {}", s.count(), s.step(),
          s.first(), axis, to_string(x.sizes));
  keep_part(f, [=](const Tensor& whole) {
    Tensor view = whole.slice(axis, s.first(), s.count());
    if (s.count() > 1) view.strides[axis] *= s.step();
    return view;
  });
}

void reduce_layer(Forward& f) {
  using Settings = proto::ReduceParameter;
  const Settings& settings = f.config().reduce_param();
  const Tensor x = f.bottom(0);
  require(!settings.axis().empty(), "give reduce_param the axes to reduce, as in axis: [2, 3]");
  Dims sizes = x.sizes;
  Tensor largest = x;
  for (const int given : settings.axis()) {
    const int axis = axis_of(x, given);
    sizes[axis] = 1;
    if (settings.operation() != Settings::MAX) continue;
    const Tensor values = new_activation(DataType::f32, sizes);
    f.add(TopK{.x = std::exchange(largest, values), .values = values, .axis = axis});
  }
  if (settings.operation() == Settings::MAX) {
    f.set_top(0, largest);
    // Equal values share the gradient.
    f.on_backward([=](Backward& b) {
      const Expression wins = formula::equal(x, largest);
      b.set_bottom(0, formula::select(wins, b.top(0) / b.sum(sizes, wins), 0));
    });
    return;
  }
  const float share =
      settings.operation() == Settings::MEAN ? static_cast<float>(product(sizes)) / x.count() : 1;
  f.set_top(0, f.sum(sizes, x, share));
  f.on_backward([=](Backward& b) { b.set_bottom(0, b.compute(x, share * b.top(0))); });
}

const LayerType kPad("Pad", pad_layer);
const LayerType kTake("Take", take_layer);
const LayerType kReduce("Reduce", reduce_layer);

}  // namespace
}  // namespace cortado::framework
