// Layers that rearrange values. Most return views, and the graph removes most remaining copies.
#include "framework/layer.hpp"
#include "framework/layers/part.hpp"

namespace cortado::framework {
namespace {

void reshape_to(Forward& f, const Dims& sizes) {
  const Dims original = f.bottom(0).sizes;
  f.set_top(0, f.reshape(f.bottom(0), sizes));
  f.on_backward([=](Backward& b) { b.set_bottom(0, b.reshape(b.top(0), original)); });
}

void reshape(Forward& f) {
  const proto::ReshapeParameter& settings = f.config().reshape_param();
  const Tensor& x = f.bottom(0);
  const int64_t first = settings.axis() + (settings.axis() < 0 ? x.rank() + 1 : 0);
  const int64_t end = settings.num_axes() == -1 ? x.rank() : first + settings.num_axes();
  require(first >= 0 && first <= end && end <= x.rank(), "axis {} and num_axes {} do not fit {}",
          settings.axis(), settings.num_axes(), to_string(x.sizes));

  Dims sizes(x.sizes.begin(), x.sizes.begin() + first);
  std::optional<size_t> inferred;
  for (const int64_t size : settings.shape().dim()) {
    require(
        size > 0 || (size == 0 && std::ssize(sizes) < x.rank()) || (size == -1 && !inferred),
        "dim {} cannot be used here: 0 copies a size that the bottom has, and only one may be -1",
        size);
    if (size == -1) inferred = sizes.size();
    sizes.push_back(size == 0 ? x.sizes[sizes.size()] : std::abs(size));
  }
  sizes.insert(sizes.end(), x.sizes.begin() + end, x.sizes.end());
  const int64_t given = product(sizes);
  require(inferred ? x.count() % given == 0 : x.count() == given,
          "the {} values of {} do not fill {}{}", x.count(), to_string(x.sizes),
          inferred ? "a multiple of " : "", to_string(sizes));
  if (inferred) sizes[*inferred] = x.count() / given;
  reshape_to(f, sizes);
}

void flatten(Forward& f) {
  const Tensor& x = f.bottom(0);
  const int first = axis_of(x, f.config().flatten_param().axis());
  const int end = axis_of(x, f.config().flatten_param().end_axis()) + 1;
  require(first < end, "end_axis comes before axis");
  Dims sizes = x.sizes;
  sizes[first] = count_of(x, first, end);
  sizes.erase(sizes.begin() + first + 1, sizes.begin() + end);
  reshape_to(f, sizes);
}

void permute(Forward& f) {
  const Tensor& x = f.bottom(0);
  std::vector<int> order, back(x.rank(), -1);
  const auto take = [&](int axis) {
    back[axis] = static_cast<int>(order.size());
    order.push_back(axis);
  };
  for (const uint32_t given : f.config().permute_param().order()) {
    require(back[axis_of(x, given)] < 0, "order names axis {} twice", given);
    take(axis_of(x, given));
  }
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (back[axis] < 0) take(axis);
  }
  f.set_top(0, x.permute(order));
  f.on_backward([=](Backward& b) { b.set_bottom(0, b.top(0).permute(back)); });
}

// Views of consecutive parts of these lengths along an axis.
std::vector<Tensor> parts_of(const Tensor& whole, int axis, const Dims& lengths) {
  std::vector<Tensor> parts;
  int64_t first = 0;
  for (const int64_t length : lengths) {
    parts.push_back(whole.slice(axis, first, length));
    first += length;
  }
  return parts;
}

void concat(Forward& f) {
  const proto::ConcatParameter& settings = f.config().concat_param();
  require(!settings.has_axis() || !settings.has_concat_dim(), "give axis or concat_dim, not both");
  const Tensor first = f.bottom(0);
  const int axis =
      axis_of(first, settings.has_concat_dim() ? int64_t{settings.concat_dim()} : settings.axis());
  Dims sizes = first.sizes, lengths;
  DataType type = first.type;
  sizes[axis] = 0;
  for (int i = 0; i < f.bottoms(); ++i) {
    Dims others = f.bottom(i).sizes;
    if (others.size() == sizes.size()) lengths.push_back(std::exchange(others[axis], sizes[axis]));
    require(others == sizes, "\"{}\" is {} but \"{}\" is {}; they may differ only at axis {}",
            f.config().bottom(0), to_string(first.sizes), f.config().bottom(i),
            to_string(f.bottom(i).sizes), axis);
    sizes[axis] += lengths.back();
    if (f.bottom(i).type != type) type = DataType::f32;
  }

  const Tensor y = new_activation(type, sizes);
  const std::vector<Tensor> parts = parts_of(y, axis, lengths);
  for (int i = 0; i < f.bottoms(); ++i) f.add(assign(parts[i], f.bottom(i)));
  f.set_top(0, y);
  f.on_backward([=](Backward& b) {
    const std::vector<Tensor> gradients = parts_of(b.top(0), axis, lengths);
    for (int i = 0; i < b.bottoms(); ++i) b.set_bottom(i, gradients[i]);
  });
}

void slice(Forward& f) {
  const proto::SliceParameter& settings = f.config().slice_param();
  require(!settings.has_axis() || !settings.has_slice_dim(), "give axis or slice_dim, not both");
  const Tensor x = f.bottom(0);
  const int axis =
      axis_of(x, settings.has_slice_dim() ? int64_t{settings.slice_dim()} : settings.axis());
  const int64_t size = x.sizes[axis];
  const int tops = f.tops();
  Dims lengths(tops, size / tops);
  if (settings.slice_point().empty()) {
    require(size % tops == 0,
            "axis {} of {} does not divide evenly among {} tops; give slice_point", axis,
            to_string(x.sizes), tops);
  } else {
    require(settings.slice_point_size() == tops - 1, "{} tops need {} slice_point, not {}", tops,
            tops - 1, settings.slice_point_size());
    for (int i = 0; i < tops; ++i) {
      lengths[i] = (i + 1 < tops ? settings.slice_point(i) : size) -
                   (i > 0 ? settings.slice_point(i - 1) : 0);
      require(lengths[i] > 0, "the slice points must rise, and lie between 0 and {}", size);
    }
  }

  const std::vector<Tensor> parts = parts_of(x, axis, lengths);
  for (int i = 0; i < tops; ++i) f.set_top(i, parts[i]);
  f.on_backward([=](Backward& b) {
    const Tensor dx = Tensor::like(x);
    const std::vector<Tensor> gradients = parts_of(dx, axis, lengths);
    for (int i = 0; i < tops; ++i) b.add(assign(gradients[i], b.top_formula(i)));
    b.set_bottom(0, dx);
  });
}

void split(Forward& f) {
  const int tops = f.tops();
  for (int i = 0; i < tops; ++i) f.set_top(i, f.bottom(0));
  f.on_backward([=](Backward& b) {
    for (int i = 0; i < tops; ++i) b.set_bottom(0, b.top_formula(i));
  });
}

void crop(Forward& f) {
  const proto::CropParameter& settings = f.config().crop_param();
  const Tensor x = f.bottom(0);
  const Dims target = f.bottom(1).sizes;
  const int first = axis_of(x, settings.axis()), offsets = settings.offset_size();
  require(std::ssize(target) == x.rank(), "its bottoms are {} and {}; they need equally many axes",
          to_string(x.sizes), to_string(target));
  require(offsets <= 1 || offsets == x.rank() - first, "it has {} offsets for {} cropped axes",
          offsets, x.rank() - first);
  keep_part(f, [=](Tensor whole) {
    for (int axis = first; axis < x.rank(); ++axis) {
      const int64_t offset = offsets == 0 ? 0 : settings.offset(offsets == 1 ? 0 : axis - first);
      require(offset + target[axis] <= x.sizes[axis],
              "{} at offset {} does not fit in {} at axis {}", to_string(target), offset,
              to_string(x.sizes), axis);
      whole = whole.slice(axis, offset, target[axis]);
    }
    return whole;
  });
}

void tile(Forward& f) {
  const Tensor x = f.bottom(0);
  const int axis = axis_of(x, f.config().tile_param().axis());
  const int64_t tiles = f.config().tile_param().tiles();
  require(tiles > 0, "give tile_param a number of tiles above 0");
  // With the copies on an axis of their own, tiling is a broadcast.
  Dims sizes = x.sizes, once = x.sizes;
  sizes[axis] *= tiles;
  once.insert(once.begin() + axis, 1);
  Dims repeated = once;
  repeated[axis] = tiles;
  const Tensor y = new_activation(x.type, sizes);
  f.add(assign(*y.reshape(repeated), f.reshape(x, once)));
  f.set_top(0, y);
  f.on_backward([=](Backward& b) {
    b.set_bottom(0, b.reshape(b.sum(once, b.reshape(b.top(0), repeated)), x.sizes));
  });
}

// Reads the channels as a matrix with this many rows, and transposes it.
Tensor transpose_channels(LayerCalls& calls, const Tensor& x, int64_t rows) {
  const auto matrix = [](const Tensor& tensor, int64_t first) {
    Dims sizes = tensor.sizes;
    sizes[1] /= first;
    sizes.insert(sizes.begin() + 1, first);
    return *tensor.reshape(sizes);  // splitting an axis always gives a view
  };
  Tensor y = Tensor::like(x);
  calls.add(assign(matrix(y, x.sizes[1] / rows), matrix(x, rows).transpose(1, 2)));
  return y;
}

void shuffle_channel(Forward& f) {
  const Tensor x = f.bottom(0);
  const int64_t groups = f.config().shuffle_channel_param().group();
  require(x.rank() >= 2 && groups > 0 && x.sizes[1] % groups == 0,
          "the channels of {} do not divide into {} groups", to_string(x.sizes), groups);
  f.set_top(0, transpose_channels(f, x, groups));
  f.on_backward(
      [=](Backward& b) { b.set_bottom(0, transpose_channels(b, b.top(0), x.sizes[1] / groups)); });
}

// Sample i of the top is the sample of the first bottom that value i of the second names.
void batch_reindex(Forward& f) {
  const Tensor x = f.bottom(0);
  require(x.rank() >= 1 && f.bottom(1).rank() == 1,
          "its bottoms are {} and {}; the second needs one axis", to_string(x.sizes),
          to_string(f.bottom(1).sizes));
  keep_places(f, 0, f.indices(1, f.bottom(1).sizes, x.sizes[0]));
}

constexpr Count kAny = {1, Count::kMany};
const LayerType kReshape("Reshape", reshape);
const LayerType kFlatten("Flatten", flatten);
const LayerType kPermute("Permute", permute);
const LayerType kConcat("Concat", concat, {.bottoms = kAny});
const LayerType kSlice("Slice", slice, {.tops = kAny});
const LayerType kSplit("Split", split, {.tops = kAny});
const LayerType kCrop("Crop", crop, {.bottoms = {2}});
const LayerType kTile("Tile", tile);
const LayerType kShuffleChannel("ShuffleChannel", shuffle_channel);
const LayerType kBatchReindex("BatchReindex", batch_reindex, {.bottoms = {2}});
const LayerType kSilence("Silence", [](Forward& /*f*/) {}, {.bottoms = kAny, .tops = {0}});

}  // namespace
}  // namespace cortado::framework
