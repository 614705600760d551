// Layers that read class scores: Softmax, Accuracy and ArgMax.
#include "cortado/index.hpp"
#include "cortado/softmax.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

using formula::equal;
using formula::select;

// The result is f32 at every precision: probabilities are usually read, or have their log taken.
void softmax(Forward& f) {
  const Tensor x = f.bottom(0), y = Tensor::like(x, DataType::f32);
  const int axis = axis_of(x, f.config().softmax_param().axis());
  const bool log = f.config().softmax_param().log();
  f.add(SoftmaxForward{.x = x, .y = y, .axis = axis, .log = log});
  f.set_top(0, y);
  f.on_backward([=](Backward& b) {
    const Tensor dx = Tensor::like(x);
    b.add(SoftmaxBackward{.y = y, .dy = b.top(0), .dx = dx, .axis = axis, .log = log});
    b.set_bottom(0, dx);
  });
}

void accuracy(Forward& f) {
  const proto::AccuracyParameter& settings = f.config().accuracy_param();
  const Tensor x = f.bottom(0);
  const int axis = axis_of(x, settings.axis());
  const int64_t classes = x.sizes[axis];
  require(settings.top_k() >= 1 && settings.top_k() <= classes,
          "top_k is {}, but there are {} classes", settings.top_k(), classes);
  Dims positions = x.sizes;
  positions[axis] = 1;
  std::optional<int64_t> ignore;
  if (settings.has_ignore_label()) ignore = settings.ignore_label();
  const Tensor labels = f.indices(1, positions, classes, ignore);

  const Expression counts = ignore ? 1 - equal(labels, settings.ignore_label()) : Expression(1);
  const Expression is_label = equal(formula::index(axis), formula::floor(labels));
  const Tensor score = f.sum(positions, select(is_label, x, 0));
  // The true class is among those not below it. So are ties and NaN, which thus count against it.
  const Tensor not_below = f.sum(positions, 1 - (x < score));
  const Expression hit = counts * equal(score, score) * (not_below <= settings.top_k());
  if (ignore) {
    const Tensor hits = f.sum({}, hit), counted = f.sum({}, counts);
    f.set_top(0, f.compute(hits, hits / formula::max(counted, 1)));
  } else {
    f.set_top(0, f.sum({}, hit, 1.0F / labels.count()));
  }

  if (f.tops() == 1) return;
  Dims by_class(x.rank(), 1);
  by_class[axis] = classes;
  const Tensor hits = f.sum(by_class, is_label * hit), counted = f.sum(by_class, is_label * counts);
  f.set_top(1, f.reshape(f.compute(hits, hits / formula::max(counted, 1)), {classes}));
}

void arg_max(Forward& f) {
  const proto::ArgMaxParameter& settings = f.config().argmax_param();
  const Tensor bottom = f.bottom(0);
  require(bottom.rank() >= 1, "its bottom has no axes");
  const int64_t samples = bottom.sizes[0], k = settings.top_k();
  const bool whole = !settings.has_axis(), values = settings.out_max_val();
  const Tensor x = whole ? f.reshape(bottom, {samples, 1, bottom.count() / samples}) : bottom;
  const int axis = whole ? 2 : axis_of(x, settings.axis());
  require(k >= 1 && k <= x.sizes[axis], "top_k is {}, but there are {} values to choose from", k,
          x.sizes[axis]);

  // Over whole samples the values follow the indices; along an axis they replace them.
  Dims sizes = x.sizes;
  sizes[axis] = k;
  if (whole && values) sizes[1] = 2;
  const Tensor y = Tensor::packed(DataType::f32, sizes);
  TopK top{.x = x, .axis = axis};
  if (whole || !values) top.indices = whole ? y.slice(1, 0, 1) : y;
  if (values) top.values = whole ? y.slice(1, 1, 1) : y;
  f.add(top);
  sizes.resize(std::max(bottom.rank(), y.rank()), 1);
  f.set_top(0, f.reshape(y, sizes));
}

const LayerType kSoftmax("Softmax", softmax);
const LayerType kAccuracy("Accuracy", accuracy, {.bottoms = {2}, .tops = {1, 2}});
const LayerType kArgMax("ArgMax", arg_max);

}  // namespace
}  // namespace cortado::framework
