// Layers with no bottom, other than those that read images.
#include <numbers>

#include "data/feed/feed.hpp"
#include "framework/net/distribution.hpp"
#include "framework/net/recording/data_layer.hpp"

namespace cortado::framework {
namespace {

// The entry for top i of a field that is given once for all tops, or once for each.
template <class List>
auto for_top(const Forward& f, const char* name, const List& list, int i) {
  require(list.size() == 1 || list.size() == f.tops(),
          "it has {} {} for {} tops; give one, or one for each", list.size(), name, f.tops());
  return list[list.size() == 1 ? 0 : i];
}

void input(Forward& f) {
  for (int i = 0; i < f.tops(); ++i) {
    f.set_top(i, f.input(i, sizes_of(for_top(f, "shape", f.config().input_param().shape(), i))));
  }
}

// Plain distributions are drawn on the device, anew at each pass.
Tensor filled(Forward& f, int top, const proto::FillerParameter& filler, const Dims& sizes) {
  using Kind = Distribution::Kind;
  const Distribution distribution = distribution_of(filler, sizes);
  if (!distribution.complete) return f.constant({sizes, fill(filler, sizes, top)});
  Expression draw = distribution.kind == Kind::constant ? Expression(0) : f.random(2 * top);
  if (distribution.kind == Kind::normal) {
    draw = formula::sqrt(-2 * formula::log(1 - draw)) *
           formula::cos(2 * std::numbers::pi * f.random(2 * top + 1));
  }
  return f.compute(new_activation(DataType::f32, sizes),
                   distribution.offset + distribution.factor * draw);
}

void dummy_data(Forward& f) {
  const proto::DummyDataParameter& s = f.config().dummy_data_param();
  const bool old = s.num_size() + s.channels_size() + s.height_size() + s.width_size() > 0;
  require(!old || s.shape().empty(), "give shape, or num, channels, height and width, not both");
  for (int i = 0; i < f.tops(); ++i) {
    const Dims sizes =
        old ? Dims{for_top(f, "num", s.num(), i), for_top(f, "channels", s.channels(), i),
                   for_top(f, "height", s.height(), i), for_top(f, "width", s.width(), i)}
            : sizes_of(for_top(f, "shape", s.shape(), i));
    const proto::FillerParameter filler = s.data_filler().empty()
                                              ? constant_filler(0)
                                              : for_top(f, "data_filler", s.data_filler(), i);
    f.set_top(i, filled(f, i, filler, sizes));
  }
}

void hdf5_data(Forward& f) {
  const proto::HDF5DataParameter& settings = f.config().hdf5_data_param();
  require(settings.has_source() && settings.batch_size() > 0,
          "give hdf5_data_param a source, and a batch_size above 0");
  require(!f.config().has_transform_param(), "HDF5Data takes no transform_param; remove it");
  DataLayer layer(f);
  const std::vector<Tensor> fields = layer.feed([&] {
    return data::hdf5_feed(settings.source(), {f.config().top().begin(), f.config().top().end()},
                           settings.batch_size(), layer.shuffles(settings, /*by_class=*/false));
  });
  for (int i = 0; i < f.tops(); ++i) f.set_top(i, fields[i]);
}

// As in Caffe, the caller's arrays are used as they are, whatever transform_param says.
void memory_data(Forward& f) {
  const proto::MemoryDataParameter& s = f.config().memory_data_param();
  const Dims sizes = {s.batch_size(), s.channels(), s.height(), s.width()};
  require(product(sizes) > 0,
          "give memory_data_param a batch_size, channels, height and width above 0");
  DataLayer layer(f);
  const std::vector<Tensor> fields = layer.feed([&] {
    return zeros_feed({sizes, {sizes[0]}},
                      layer.options().missing == MissingData::stand_in
                          ? ""
                          : "it has no data; a program gives it some with Net::set_memory_data()");
  });
  f.set_top(0, fields[0]);
  f.set_top(1, fields[1]);
}

void parameter(Forward& f) {
  const Parameter values =
      f.parameter(sizes_of(f.config().parameter_param().shape()), constant_filler(0));
  f.set_top(0, values.value);
  f.on_backward([=](Backward& b) { b.sum_into(values, b.top(0), 0, values.value.rank()); });
}

constexpr LayerTraits kSource = {.bottoms = {0}, .tops = {1, Count::kMany}};
const LayerType kInput("Input", input, kSource);
const LayerType kDummyData("DummyData", dummy_data, kSource);
const LayerType kHDF5Data("HDF5Data", hdf5_data, kSource);
const LayerType kMemoryData("MemoryData", memory_data, {.bottoms = {0}, .tops = {2}});
const LayerType kParameter("Parameter", parameter, {.bottoms = {0}});

}  // namespace
}  // namespace cortado::framework
