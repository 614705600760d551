// Operators that make constants, or only move values.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "framework/onnx/import/builder.hpp"

namespace cortado::framework::onnx {
namespace {

Dims needed_list(const Call& c, const std::string& attribute, size_t input) {
  const std::optional<Dims> values = c.list(attribute, input);
  if (!values) fail("it lacks its {}", attribute);
  return *values;
}

Values constant_op(Builder& b, const Call& c) {
  require(c.op.attributes.size() == 1 && c.op.attributes.begin()->second.values,
          "it needs one value");
  return {b.constant(*c.op.attributes.begin()->second.values)};
}

Values constant_of_shape(Builder& b, const Call& c) {
  const Value one = c.scalar("value", SIZE_MAX) ? b.constant(*c.op.attributes.at("value").values)
                                                : b.filled({}, 0);
  return {b.gathered(one, needed_list(c, "shape", 0), [](const Dims&) { return 0; })};
}

Values range_op(Builder& b, const Call& c) {
  require(c.has(0) && c.has(1) && c.has(2), "it needs three inputs");
  const double start = c.scalar("start", 0).value_or(0), delta = c.scalar("delta", 2).value_or(0);
  const double count = std::max(std::ceil((c.scalar("limit", 1).value_or(0) - start) / delta), 0.0);
  require(count <= INT32_MAX, "it would have {} values", count);
  Constant range{.sizes = {static_cast<int64_t>(count)}, .whole = c[0].whole};
  b.reserve(range.sizes);
  for (int i = 0; i < range.sizes[0]; ++i) {
    if (range.whole) range.integers.push_back(std::llround(start + i * delta));
    if (!range.whole) range.floats.push_back(static_cast<float>(start + i * delta));
  }
  return {b.constant(range)};
}

Values shape_op(Builder& b, const Call& c) {
  const int64_t rank = c[0].rank();
  const auto bound = [&](int64_t i) { return std::clamp<int64_t>(i < 0 ? i + rank : i, 0, rank); };
  const int64_t first = bound(c.integer("start", 0)), end = bound(c.integer("end", rank));
  return {b.integers({c[0].sizes.begin() + first, c[0].sizes.begin() + std::max(first, end)})};
}

Values reshape_op(Builder& b, const Call& c) {
  Dims sizes = needed_list(c, "shape", 1);
  std::optional<size_t> inferred;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 0 && c.integer("allowzero", 0) == 0)
      sizes[i] = c[0].sizes[c[0].axis(static_cast<int64_t>(i))];
    require(sizes[i] >= 0 || (sizes[i] == -1 && !inferred), "{} is no shape", list_text(sizes));
    if (sizes[i] == -1) sizes[*(inferred = i)] = 1;
  }
  if (inferred && product(sizes) > 0) sizes[*inferred] = product(c[0].sizes) / product(sizes);
  return {b.reshape(c[0], sizes)};
}

Values flatten_op(Builder& b, const Call& c) {
  const Value& x = c[0];
  const int64_t given = c.integer("axis", 1);
  const int axis = given == x.rank() ? x.rank() : x.axis(given);
  return {b.reshape(x, {product_of(x.sizes, 0, axis), product_of(x.sizes, axis, x.rank())})};
}

Values squeeze_op(Builder& b, const Call& c) {
  const Value& x = c[0];
  const std::optional<Dims> axes = c.list("axes", 1);
  std::set<int> gone;
  for (const int64_t axis : axes.value_or(Dims())) gone.insert(x.axis(axis));
  Dims sizes;
  std::optional<int> batch_axis;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axes ? gone.contains(axis) : x.sizes[axis] == 1) continue;
    if (axis == x.batch.axis) batch_axis = sizes.size();
    sizes.push_back(x.sizes[axis]);
  }
  return {b.reshape(x, sizes, batch_axis)};
}

Values unsqueeze_op(Builder& b, const Call& c) {
  const Dims axes = needed_list(c, "axes", 1);
  Value result{.sizes = Dims(c[0].rank() + axes.size(), 1)};
  std::set<int> added;
  for (const int64_t axis : axes)
    require(added.insert(result.axis(axis)).second, "it names axis {} twice", axis);
  for (int axis = 0, from = 0; axis < result.rank(); ++axis) {
    if (added.contains(axis)) continue;
    if (from == c[0].batch.axis) result.batch.axis = axis;
    result.sizes[axis] = c[0].sizes[from++];
  }
  return {b.reshape(c[0], result.sizes, result.batch.axis)};
}

Values transpose_op(Builder& b, const Call& c) {
  Dims reversed(c[0].rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const Dims order = c.list("perm").value_or(reversed);
  return {b.permute(c[0], {order.begin(), order.end()})};
}

Value joined_constants(Builder& b, const Values& parts, int axis, const Dims& sizes) {
  b.reserve(sizes);
  Constant all{.sizes = sizes, .whole = parts[0].whole, .source = parts[0].constant->source};
  for (int64_t row = 0, rows = product_of(sizes, 0, axis); row < rows && product(sizes) > 0;
       ++row) {
    for (const Value& part : parts) {
      const int64_t length = part.constant->count() / rows;
      const auto append = [&](auto& to, const auto& from) {
        to.insert(to.end(), from.begin() + row * length, from.begin() + (row + 1) * length);
      };
      if (all.whole) append(all.integers, part.constant->integers);
      if (!all.whole) append(all.floats, part.constant->floats);
    }
  }
  return b.constant(all);
}

Values concat_op(Builder& b, const Call& c) {
  const int axis = c[0].axis(c.integer("axis", 1));
  Dims sizes = c[0].sizes;
  sizes[axis] = 0;
  Values parts;
  for (size_t i = 0; i < c.inputs.size(); ++i) {
    Dims others = c[i].sizes;
    if (others.size() == sizes.size()) others[axis] = sizes[axis];
    require(others == sizes && c[i].whole == c[0].whole, "its inputs {} and {} do not fit",
            list_text(c[0].sizes), list_text(c[i].sizes));
    sizes[axis] += c[i].sizes[axis];
    if (c[i].sizes[axis] > 0) parts.push_back(c[i]);
  }
  if (parts.size() <= 1) return {parts.empty() ? c[0] : parts[0]};
  const auto blob = std::ranges::find(parts, nullptr, &Value::constant);
  if (blob == parts.end()) return {joined_constants(b, parts, axis, sizes)};

  // A constant that each sample gets, as a class token, stretches to whatever the batch is.
  for (Value& part : parts) {
    if (!part.constant || blob->batch.axis < 0 || blob->batch.axis == axis) continue;
    const Value once = b.once_along(part, blob->batch.axis);
    if (once.sizes[blob->batch.axis] == 1)
      part = b.formula("x0", {once, b.take(*blob, axis, 0, 1)});
  }
  Value top = b.layer("Concat", parts, fmt::format("axis: {}", axis));
  top.whole = c[0].whole;
  return {top};
}

Values split_op(Builder& b, const Call& c) {
  const int axis = c[0].axis(c.integer("axis", 0));
  const int64_t size = c[0].sizes[axis], parts = std::ssize(c.op.outputs);
  Dims even(parts, (size + parts - 1) / parts);
  even.back() = size - (parts - 1) * even[0];
  const Dims lengths = c.list("split", 1).value_or(even);
  require(std::ssize(lengths) == parts && std::reduce(lengths.begin(), lengths.end()) == size,
          "{} are not {} parts of {}", list_text(lengths), parts, size);
  Values tops;
  int64_t first = 0;
  for (const int64_t length : lengths)
    tops.push_back(b.take(c[0], axis, std::exchange(first, first + length), length));
  return tops;
}

Values slice_op(Builder& b, const Call& c) {
  const Dims starts = needed_list(c, "starts", 1), ends = needed_list(c, "ends", 2);
  Dims leading(starts.size());
  std::iota(leading.begin(), leading.end(), 0);
  const Dims axes = c.list("axes", 3).value_or(leading);
  const Dims steps = c.list("steps", 4).value_or(Dims(starts.size(), 1));
  require(ends.size() == starts.size() && axes.size() == starts.size() &&
              steps.size() == starts.size() && std::ranges::count(steps, 0) == 0,
          "it needs an end, an axis and a step other than 0 for each start");
  Value x = c[0];
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = x.axis(axes[i]);
    const int64_t size = x.sizes[axis], step = steps[i], last = step > 0 ? size : size - 1;
    const auto bound = [&](int64_t index, int64_t least) {
      return std::min(std::max(index < 0 ? index + size : index, least), last);
    };
    const int64_t first = bound(starts[i], 0), span = bound(ends[i], step > 0 ? 0 : -1) - first;
    const int64_t count = (span + step - (step > 0 ? 1 : -1)) / step;
    x = b.take(x, axis, first, std::max<int64_t>(count, 0), step);
  }
  return {x};
}

Values gather_op(Builder& b, const Call& c) {
  const Value& x = c[0];
  const int axis = x.axis(c.integer("axis", 0));
  Dims sizes = x.sizes;
  sizes.insert(sizes.erase(sizes.begin() + axis), c[1].sizes.begin(), c[1].sizes.end());
  if (!c[1].constant) {
    require(x.constant && !x.whole && x.rank() == 2 && axis == 0,
            "its indices must be a constant, unless it looks up rows of a stored matrix");
    return {b.layer(
        "Embed", {c[1]},
        fmt::format("input_dim: {} num_output: {} bias_term: false", x.sizes[0], x.sizes[1]), {x})};
  }
  Dims indices = needed_list(c, "indices", 1);
  for (int64_t& index : indices) index += index < 0 ? x.sizes[axis] : 0;
  std::optional<int> batch_axis;
  if (x.batch.axis >= 0 && x.batch.axis != axis)
    batch_axis = x.batch.axis + (x.batch.axis > axis ? c[1].rank() - 1 : 0);
  return {b.reshape(b.take(x, axis, indices), sizes, batch_axis)};
}

// Masks are built with it.
Values scatter_nd(Builder& b, const Call& c) {
  Constant result = *c.known(0).constant;
  const Constant& updates = *c.known(2).constant;
  const Dims indices = needed_list(c, "indices", 1);
  const int64_t depth = c[1].sizes[c[1].axis(-1)];
  require(c.text("reduction", "none") == "none", "it has a reduction");
  require(depth >= 1 && depth <= c[0].rank(), "its indices do not fit its data");
  const int64_t length = product_of(result.sizes, static_cast<int>(depth), c[0].rank());
  const int64_t rows = std::ssize(indices) / depth;
  require(updates.count() == rows * length && updates.whole == result.whole,
          "its updates do not fit its indices");
  b.reserve(result.sizes);
  for (int64_t row = 0; row < rows; ++row) {
    int64_t start = 0;
    for (int64_t axis = 0; axis < depth; ++axis) {
      const int64_t index = indices[row * depth + axis], size = result.sizes[axis];
      require(index >= -size && index < size, "index {} is outside a size of {}", index, size);
      start = start * size + (index < 0 ? index + size : index);
    }
    const auto copy = [&](const auto& from, auto& to) {
      std::copy_n(from.begin() + row * length, length, to.begin() + start * length);
    };
    if (result.whole) copy(updates.integers, result.integers);
    if (!result.whole) copy(updates.floats, result.floats);
  }
  return {b.constant(result)};
}

Values tile_op(Builder& b, const Call& c) {
  const Dims repeats = needed_list(c, "repeats", 1);
  Value x = c[0];
  require(std::ssize(repeats) == x.rank(), "it needs a number of repeats for each axis");
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    if (x.constant) {
      Dims indices;
      b.reserve({repeats[axis], x.sizes[axis]});
      for (int64_t i = 0; i < repeats[axis] * x.sizes[axis]; ++i)
        indices.push_back(i % x.sizes[axis]);
      x = b.take(x, axis, indices);
    } else {
      x = b.layer("Tile", {x}, fmt::format("axis: {} tiles: {}", axis, repeats[axis]));
      x.whole = c[0].whole;
    }
  }
  return {x};
}

// The places that an axis padded with its own values reads.
Dims padded_indices(const std::string& mode, int64_t size, int64_t before, int64_t after) {
  require(size > 0 && (mode == "edge" || mode == "reflect" || mode == "wrap"),
          "it cannot pad a size of {} in the mode \"{}\"", size, mode);
  const int64_t period = mode == "wrap" ? size : std::max<int64_t>(2 * size - 2, 1);
  Dims indices;
  for (int64_t i = -before; i < size + after; ++i) {
    const int64_t phase = (i % period + period) % period;
    indices.push_back(mode == "edge" ? std::clamp<int64_t>(i, 0, size - 1)
                      : phase < size ? phase
                                     : period - phase);
  }
  return indices;
}

Value surrounded(Builder& b, const Value& x, const Dims& before, const Dims& after, double value) {
  if (before == Dims(x.rank()) && after == before) return x;
  if (!x.constant) {
    Value top = b.layer("Pad", {x},
                        fmt::format("before: {} after: {} value: {}", list_text(before),
                                    list_text(after), static_cast<float>(value)));
    top.whole = x.whole;
    return top;
  }
  Dims sizes = x.sizes;
  for (int axis = 0; axis < x.rank(); ++axis) sizes[axis] += before[axis] + after[axis];
  const auto from = [&](Dims place) -> int64_t {
    for (int axis = 0; axis < x.rank(); ++axis) {
      place[axis] -= before[axis];
      if (place[axis] < 0 || place[axis] >= x.sizes[axis]) return -1;
    }
    return position_in(x.sizes, place);
  };
  return b.gathered(x, sizes, from, value);
}

// A pad below 0 cuts: after a value is put round x, but before x is padded with its own.
Values pad_op(Builder& b, const Call& c) {
  Value x = c[0];
  Dims all(x.rank()), before(x.rank()), after(x.rank()), first(x.rank()), last(x.rank());
  std::iota(all.begin(), all.end(), 0);
  const Dims pads = needed_list(c, "pads", 1), axes = c.list("axes", 3).value_or(all);
  require(pads.size() == 2 * axes.size(), "it needs two pads for each axis");
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = x.axis(axes[i]);
    before[axis] = std::max<int64_t>(pads[i], 0);
    after[axis] = std::max<int64_t>(pads[axes.size() + i], 0);
    first[axis] = before[axis] - pads[i];
    last[axis] = after[axis] - pads[axes.size() + i];
  }
  const std::string mode = c.text("mode", "constant");
  if (mode == "constant") x = surrounded(b, x, before, after, c.scalar("value", 2).value_or(0));
  for (int axis = 0; axis < x.rank(); ++axis) {
    x = b.take(x, axis, first[axis], x.sizes[axis] - first[axis] - last[axis]);
    if (mode == "constant" || before[axis] + after[axis] == 0) continue;
    b.reserve({before[axis] + x.sizes[axis] + after[axis]});
    x = b.take(x, axis, padded_indices(mode, x.sizes[axis], before[axis], after[axis]));
  }
  return {x};
}

// Between channels and square blocks of pixels. With DCR, a block's place comes before the channel.
Values move_blocks(Builder& b, const Call& c, bool to_space) {
  const Dims& x = c[0].sizes;
  const int64_t side = c.integer("blocksize", 0);
  require(x.size() == 4 && side > 0, "it needs 4 axes and a blocksize");
  const bool place_first = c.text("mode", "DCR") == "DCR";
  if (!to_space) {
    const Value cut = b.reshape(c[0], {x[0], x[1], x[2] / side, side, x[3] / side, side});
    return {b.reshape(
        b.permute(cut, place_first ? std::vector{0, 3, 5, 1, 2, 4} : std::vector{0, 1, 3, 5, 2, 4}),
        {x[0], x[1] * side * side, x[2] / side, x[3] / side})};
  }
  const int64_t channels = x[1] / (side * side);
  const Value blocks =
      place_first
          ? b.permute(b.reshape(c[0], {x[0], side, side, channels, x[2], x[3]}), {0, 3, 4, 1, 5, 2})
          : b.permute(b.reshape(c[0], {x[0], channels, side, side, x[2], x[3]}),
                      {0, 1, 4, 2, 5, 3});
  return {b.reshape(blocks, {x[0], channels, x[2] * side, x[3] * side})};
}

const OperatorType kShapeOperators[] = {
    {"Constant", "value,value_float,value_floats,value_int,value_ints", constant_op},
    {"ConstantOfShape", "value", constant_of_shape},
    {"Range", "", range_op},
    {"Shape", "start,end", shape_op},
    {"Size", "",
     [](Builder& b, const Call& c) {
       return Values{b.reshape(b.integers({product(c[0].sizes)}), {})};
     }},
    {"Identity", "", [](Builder& /*b*/, const Call& c) { return Values{c[0]}; }},
    {"Reshape", "allowzero", reshape_op},
    {"Flatten", "axis", flatten_op},
    {"Squeeze", "axes", squeeze_op},
    {"Unsqueeze", "axes", unsqueeze_op},
    {"Transpose", "perm", transpose_op},
    {"Concat", "axis", concat_op},
    {"Split", "axis,split,num_outputs", split_op},
    {"Slice", "starts,ends,axes", slice_op},
    {"Gather", "axis", gather_op},
    {"ScatterND", "reduction", scatter_nd},
    {"Expand", "",
     [](Builder& b, const Call& c) { return Values{b.expand(c[0], needed_list(c, "shape", 1))}; }},
    {"Tile", "", tile_op},
    {"Pad", "mode,pads,value", pad_op},
    {"DepthToSpace", "blocksize,mode",
     [](Builder& b, const Call& c) { return move_blocks(b, c, /*to_space=*/true); }},
    {"SpaceToDepth", "blocksize,mode",
     [](Builder& b, const Call& c) { return move_blocks(b, c, /*to_space=*/false); }}};

}  // namespace
}  // namespace cortado::framework::onnx
