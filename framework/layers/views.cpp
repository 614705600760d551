// Views and MergeViews: a test that scores each image several ways.
#include "framework/layers/views.hpp"

#include "framework/layer.hpp"
#include "framework/layers/part.hpp"

namespace cortado::framework {
namespace {

Tensor seen_as(Forward& f, Tensor x, const ImageView& view) {
  for (const int axis : {2, 3}) {
    const Dims places = view.places(axis, x.sizes[axis]);
    if (places.empty()) continue;
    x = places_of(f, x, axis, f.constant({{std::ssize(places)}, {places.begin(), places.end()}}));
  }
  return x;
}

void refuse_gradient(Backward& b) {
  require(!b.wants(0), "it has no gradient in TEST; take the layer out, or use the phase TRAIN");
}

void views_layer(Forward& f) {
  const Tensor x = f.bottom(0);
  const proto::ViewsParameter& settings = f.config().views_param();
  require(x.rank() == 4, "its bottom is {}; it takes N x C x H x W", to_string(x.sizes));
  require(settings.shift() < std::min(x.sizes[2], x.sizes[3]), "shift is {}, but the images are {}",
          settings.shift(), to_string(x.sizes));
  if (f.training()) return f.pass_through();
  const std::vector<ImageView> views = image_views(settings);
  Dims sizes = x.sizes;
  sizes[0] *= std::ssize(views);
  const Tensor y = new_activation(x.type, sizes);
  for (int64_t i = 0; i < std::ssize(views); ++i)
    f.add(assign(y.slice(0, i * x.sizes[0], x.sizes[0]), seen_as(f, x, views[i])));
  f.set_top(0, y);
  f.on_backward(refuse_gradient);
}

void merge_views(Forward& f) {
  if (f.training()) return f.pass_through();
  const Tensor x = f.bottom(0);
  const std::vector<ImageView> views = image_views(f.config().views_param());
  require(
      x.rank() >= 1 && x.sizes[0] % std::ssize(views) == 0,
      "its bottom is {}, which is not {} views of a batch; give it the settings of the Views layer",
      to_string(x.sizes), views.size());
  const bool maps = x.rank() == 4 && count_of(x, 2, 4) > 1;
  require(!maps || f.config().views_param().shift() == 0,
          "scores for each pixel cannot be shifted back; remove shift");
  const int64_t samples = x.sizes[0] / std::ssize(views);
  Expression mean;
  for (int64_t i = 0; i < std::ssize(views); ++i) {
    const Tensor scores = x.slice(0, i * samples, samples);
    mean = mean + views[i].weight * (maps ? seen_as(f, scores, views[i]) : scores);
  }
  f.set_top(0, f.compute(x.slice(0, 0, samples), mean, DataType::f32));
  f.on_backward(refuse_gradient);
}

const LayerType kViews("Views", views_layer);
const LayerType kMergeViews("MergeViews", merge_views);

}  // namespace

Dims ImageView::places(int axis, int64_t size) const {
  const bool reverses = mirror && axis == 3;
  Dims all;
  for (int64_t i = 0; i < size && (reverses || shift != 0); ++i) {
    const int64_t place = std::abs((reverses ? size - 1 - i : i) + shift);
    all.push_back(std::min(place, 2 * (size - 1) - place));
  }
  return all;
}

std::vector<ImageView> image_views(const proto::ViewsParameter& settings) {
  const int64_t shift = settings.shift();
  std::vector<ImageView> views = {{}};
  if (shift > 0) views = {{0, false, 0.5}, {-shift, false, 0.25}, {shift, false, 0.25}};
  for (size_t i = 0, count = views.size(); i < count && settings.mirror(); ++i) {
    views[i].weight /= 2;
    views.push_back({views[i].shift, true, views[i].weight});
  }
  return views;
}

}  // namespace cortado::framework
