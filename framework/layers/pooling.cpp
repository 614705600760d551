// Pooling, and spatial pyramid pooling.
#include "cortado/pool.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

// Caffe has the same three methods under two enums.
PoolMode mode_of(int method) {
  require(method != proto::PoolingParameter::STOCHASTIC,
          "STOCHASTIC pooling is not supported; use MAX or AVE");
  return method == proto::PoolingParameter::MAX ? PoolMode::max : PoolMode::average;
}

PoolForward record_pool(Forward& f, const PoolGeometry& geometry, bool round_up,
                        bool wants_indices) {
  const Tensor x = f.channels_last(f.bottom(0), f.bottom(0).type);
  PoolForward pool{
      .x = x,
      .y = Tensor::channels_last(x.type, pool_output_sizes(x.sizes, geometry, round_up)),
      .geometry = geometry};
  if (geometry.mode == PoolMode::max && (wants_indices || f.needs_gradient(0))) {
    pool.indices = Tensor::like(pool.y, pool_index_type(geometry));
  }
  f.add(pool);
  return pool;
}

void record_gradient(Backward& b, const PoolForward& pool, const Tensor& dy) {
  if (!b.wants(0)) return;
  const Tensor dx = Tensor::channels_last(pool.x.type, pool.x.sizes);
  b.add(PoolBackward{.dy = dy, .indices = pool.indices, .dx = dx, .geometry = pool.geometry});
  b.set_bottom(0, dx);
}

PoolGeometry geometry_of(const proto::PoolingParameter& s, const Dims& image) {
  const auto per_axis = [&](const char* name, bool has_all, int64_t all, bool has_h, int64_t h,
                            bool has_w, int64_t w) {
    if (!has_h && !has_w) return Dims(image.size(), all);
    require(has_h && has_w && !has_all && image.size() == 2,
            "give {0} either once for all axes, or as {0}_h and {0}_w", name);
    return Dims{h, w};
  };
  PoolGeometry geometry{
      .mode = mode_of(s.pool()),
      .window = per_axis("kernel", s.has_kernel_size(), s.kernel_size(), s.has_kernel_h(),
                         s.kernel_h(), s.has_kernel_w(), s.kernel_w()),
      .stride = per_axis("stride", s.has_stride(), s.stride(), s.has_stride_h(), s.stride_h(),
                         s.has_stride_w(), s.stride_w()),
      .pad = per_axis("pad", s.has_pad(), s.pad(), s.has_pad_h(), s.pad_h(), s.has_pad_w(),
                      s.pad_w())};
  const auto listed = [&](const char* name, const auto& values, bool given_otherwise, Dims& into) {
    if (values.empty()) return;
    require(!given_otherwise && values.size() == std::ssize(image),
            "give {} a value for each of the {} spatial axes, and leave out the field that it "
            "replaces",
            name, image.size());
    into.assign(values.begin(), values.end());
  };
  listed("window", s.window(), s.has_kernel_size() || s.has_kernel_h(), geometry.window);
  listed("step", s.step(), s.has_stride() || s.has_stride_h(), geometry.stride);
  listed("pad_before", s.pad_before(), s.has_pad() || s.has_pad_h(), geometry.pad);
  listed("pad_after", s.pad_after(), false, geometry.pad_after);
  if (geometry.mode == PoolMode::average && !s.count_padding())
    geometry.mode = PoolMode::average_inside;
  if (s.global_pooling()) {
    require(geometry.window == Dims(image.size(), 0) && product(geometry.stride) == 1 &&
                geometry.pad == Dims(image.size(), 0) && geometry.pad_after.empty(),
            "global_pooling takes no kernel, stride or pad; remove them");
    geometry.window = image;
  }
  require(product(geometry.window) > 0,
          "give pooling_param a kernel_size above 0, or global_pooling");
  for (size_t i = 0; i < image.size(); ++i) {
    require(geometry.pad[i] < geometry.window[i], "pad {} must be less than the kernel's {}",
            geometry.pad[i], geometry.window[i]);
  }
  return geometry;
}

// Each maximum's place in its image, h * W + w, from its place in its window.
Tensor image_positions(Forward& f, const PoolForward& pool) {
  const PoolGeometry& g = pool.geometry;
  require(g.mode == PoolMode::max && pool.x.rank() == 4, "only 2-D MAX pooling has a second top");
  const auto start = [&](int axis) {
    return formula::index(2 + axis) * static_cast<double>(g.stride[axis]) -
           static_cast<double>(g.pad[axis]);
  };
  const auto columns = static_cast<double>(g.window[1]),
             width = static_cast<double>(pool.x.sizes[3]);
  const Expression row = formula::floor((pool.indices + 0.5) / columns);
  return f.compute(pool.y, (start(0) + row) * width + start(1) + pool.indices - row * columns,
                   DataType::f32);
}

void pooling(Forward& f) {
  const proto::PoolingParameter& settings = f.config().pooling_param();
  const Dims& sizes = f.bottom(0).sizes;
  require(sizes.size() >= 3 && sizes.size() <= 5,
          "its bottom is {}; it needs a batch axis, channels and 1 to 3 spatial axes",
          to_string(sizes));
  const bool ceil = settings.round_mode() == proto::PoolingParameter::CEIL;
  require(!settings.has_round_mode() || !settings.has_ceil_mode() || ceil == settings.ceil_mode(),
          "round_mode and ceil_mode disagree; keep one");
  const PoolForward pool = record_pool(f, geometry_of(settings, {sizes.begin() + 2, sizes.end()}),
                                       ceil && settings.ceil_mode(), f.tops() == 2);
  for (size_t axis = 2; axis < sizes.size(); ++axis) {
    const PoolGeometry& g = pool.geometry;
    if ((pool.y.sizes[axis] - 1) * g.stride[axis - 2] >= sizes[axis] + g.pad[axis - 2]) {
      f.warn(
          "its last window lies outside the input and gives 0; set round_mode: FLOOR to drop it");
    }
  }
  f.set_top(0, pool.y);
  if (f.tops() == 2) f.set_top(1, image_positions(f, pool));
  f.on_backward([=](Backward& b) { record_gradient(b, pool, b.top(0)); });
}

void pyramid_pooling(Forward& f) {
  constexpr uint32_t kMaxLevels = 16;
  const proto::SPPParameter& settings = f.config().spp_param();
  const Tensor x = f.bottom(0);
  require(x.rank() == 4, "its bottom is {}; it needs 4 axes", to_string(x.sizes));
  require(settings.pyramid_height() >= 1 && settings.pyramid_height() <= kMaxLevels,
          "give spp_param a pyramid_height from 1 to {}", kMaxLevels);

  std::vector<PoolForward> levels;
  int64_t width = 0;
  for (int64_t bins = 1; levels.size() < settings.pyramid_height(); bins *= 2) {
    PoolGeometry geometry{.mode = mode_of(settings.pool())};
    for (const int64_t size : {x.sizes[2], x.sizes[3]}) {
      const int64_t window = (size + bins - 1) / bins, pad = (window * bins - size + 1) / 2;
      require(pad < window, "a side of {} is too short for {} bins; lower pyramid_height", size,
              bins);
      geometry.window.push_back(window);
      geometry.pad.push_back(pad);
    }
    geometry.stride = geometry.window;
    levels.push_back(record_pool(f, geometry, true, false));
    width += count_of(levels.back().y, 1, 4);
  }

  // Calls `visit` with each level, and its part of a tensor that holds them all side by side.
  const auto each_level = [levels](const Tensor& joined, const auto& visit) {
    int64_t first = 0;
    for (const PoolForward& level : levels) {
      const int64_t count = count_of(level.y, 1, 4);
      visit(level, *joined.slice(1, first, count).reshape(level.y.sizes));
      first += count;
    }
  };
  const Tensor y = Tensor::packed(x.type, {x.sizes[0], width});
  each_level(y,
             [&](const PoolForward& level, const Tensor& part) { f.add(assign(part, level.y)); });
  f.set_top(0, levels.size() == 1 ? levels[0].y : y);
  f.on_backward([=](Backward& b) {
    each_level(b.reshape(b.top(0), y.sizes),
               [&](const PoolForward& level, const Tensor& dy) { record_gradient(b, level, dy); });
  });
}

const LayerType kPooling("Pooling", pooling, {.tops = {1, 2}});
const LayerType kSPP("SPP", pyramid_pooling);

}  // namespace
}  // namespace cortado::framework
