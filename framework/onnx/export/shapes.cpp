// Layers that only move values.
#include <algorithm>

#include "framework/layers/views.hpp"
#include "framework/onnx/export/writer.hpp"

namespace cortado::framework::onnx {
namespace {

Names export_reshape(GraphWriter& g, const ExportedLayer& l) { return {l.shaped(g, l.x())}; }

Names export_same(GraphWriter& /*g*/, const ExportedLayer& l) { return Names(l.out.size(), l.x()); }

Names export_permute(GraphWriter& g, const ExportedLayer& l) {
  Dims order(l.config.permute_param().order().begin(), l.config.permute_param().order().end());
  for (int axis = 0; axis < l.in[0].rank(); ++axis) {
    if (std::ranges::count(order, axis) == 0) order.push_back(axis);
  }
  return {g.transpose(l.x(), order)};
}

Names export_concat(GraphWriter& g, const ExportedLayer& l) {
  const proto::ConcatParameter& s = l.config.concat_param();
  return {g.node("Concat", l.bottoms,
                 {{"axis", s.has_concat_dim() ? int64_t{s.concat_dim()} : s.axis()}})};
}

Names export_slice(GraphWriter& g, const ExportedLayer& l) {
  const proto::SliceParameter& s = l.config.slice_param();
  const int axis = l.in[0].axis(s.has_slice_dim() ? int64_t{s.slice_dim()} : s.axis());
  l.fixed_size(axis);
  Names tops;
  int64_t first = 0;
  for (const BlobSizes& top : l.out) {
    tops.push_back(g.slice(l.x(), axis, first, first + top.sizes[axis]));
    first += top.sizes[axis];
  }
  return tops;
}

Names export_crop(GraphWriter& g, const ExportedLayer& l) {
  const proto::CropParameter& s = l.config.crop_param();
  const int first = l.in[0].axis(s.axis());
  std::string y = l.x();
  for (int axis = first; axis < l.in[0].rank(); ++axis) {
    const int64_t size = l.out[0].sizes[axis];
    if (size == l.in[0].sizes[axis] && l.out[0].other[axis] == l.in[0].other[axis]) continue;
    if (size != l.out[0].other[axis]) throw NeedsFixedBatch();
    const int64_t offset =
        s.offset().empty() ? 0 : s.offset(s.offset_size() == 1 ? 0 : axis - first);
    y = g.slice(y, axis, offset, offset + size);
  }
  return {y};
}

Names export_take(GraphWriter& g, const ExportedLayer& l) {
  const proto::TakeParameter& s = l.config.take_param();
  if (s.index().empty()) {
    const int64_t end = s.first() + int64_t{s.count() - 1} * s.step() + 1;
    return {g.slice(l.x(), s.axis(), s.first(), end, s.step())};
  }
  return {g.node("Gather", {l.x(), g.integers({s.index().begin(), s.index().end()})},
                 {{"axis", int64_t{s.axis()}}})};
}

Names export_pad(GraphWriter& g, const ExportedLayer& l) {
  const proto::PadParameter& s = l.config.pad_param();
  Dims pads(s.before().begin(), s.before().end());
  pads.insert(pads.end(), s.after().begin(), s.after().end());
  return {g.node("Pad", {l.x(), g.integers(pads), g.number(s.value())})};
}

Names export_tile(GraphWriter& g, const ExportedLayer& l) {
  Dims repeats(l.in[0].rank(), 1);
  repeats[l.in[0].axis(l.config.tile_param().axis())] = l.config.tile_param().tiles();
  return {g.node("Tile", {l.x(), g.integers(repeats)})};
}

Names export_shuffle(GraphWriter& g, const ExportedLayer& l) {
  const int64_t groups = l.config.shuffle_channel_param().group();
  const std::string matrix = g.reshape(l.x(), {0, groups, l.fixed_size(1) / groups, -1});
  return {l.shaped(g, g.transpose(matrix, {0, 2, 1, 3}))};
}

Names export_reindex(GraphWriter& g, const ExportedLayer& l) {
  return {g.node("Gather", {l.x(), g.to_integers(l.bottoms[1])})};
}

std::string viewed(GraphWriter& g, std::string x, const Dims& sizes, const ImageView& view) {
  for (const int axis : {2, 3}) {
    const Dims places = view.places(axis, sizes[axis]);
    if (!places.empty()) x = g.node("Gather", {x, g.integers(places)}, {{"axis", int64_t{axis}}});
  }
  return x;
}

Names export_views(GraphWriter& g, const ExportedLayer& l) {
  Names views;
  for (const ImageView& view : image_views(l.config.views_param()))
    views.push_back(viewed(g, l.x(), l.in[0].sizes, view));
  return {g.node("Concat", views, {{"axis", int64_t{0}}})};
}

Names export_merged_views(GraphWriter& g, const ExportedLayer& l) {
  const std::vector<ImageView> views = image_views(l.config.views_param());
  const Dims& sizes = l.out[0].sizes;
  const std::string rows = g.reshape(l.x(), {std::ssize(views), -1});
  const bool maps = sizes.size() == 4 && sizes[2] * sizes[3] > 1;
  std::string mean;
  for (int64_t i = 0; i < std::ssize(views); ++i) {
    Dims free = sizes;
    free[0] = -1;
    const std::string scores = g.reshape(g.slice(rows, 0, i, i + 1), free);
    const std::string term = g.node(
        "Mul", {maps ? viewed(g, scores, sizes, views[i]) : scores, g.number(views[i].weight)});
    mean = i == 0 ? term : g.node("Add", {mean, term});
  }
  return {mean};
}

Names export_parameter(GraphWriter& g, const ExportedLayer& l) {
  const bool frozen = l.config.param_size() > 0 && l.config.param(0).lr_mult() == 0;
  return {frozen ? g.constant(l.parameters[0]) : g.weights("value", l.parameters[0])};
}

}  // namespace

const std::map<std::string, Export>& shape_exports() {
  static const std::map<std::string, Export> kExports = {{"Reshape", export_reshape},
                                                         {"Flatten", export_reshape},
                                                         {"Permute", export_permute},
                                                         {"Concat", export_concat},
                                                         {"Slice", export_slice},
                                                         {"Split", export_same},
                                                         {"Dropout", export_same},
                                                         {"DropPath", export_same},
                                                         {"Views", export_views},
                                                         {"MergeViews", export_merged_views},
                                                         {"Crop", export_crop},
                                                         {"Take", export_take},
                                                         {"Pad", export_pad},
                                                         {"Tile", export_tile},
                                                         {"ShuffleChannel", export_shuffle},
                                                         {"BatchReindex", export_reindex},
                                                         {"Parameter", export_parameter}};
  return kExports;
}

}  // namespace cortado::framework::onnx
