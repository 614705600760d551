#include "framework/net/parameter_store.hpp"

#include "data/random.hpp"
#include "framework/fillers.hpp"

namespace cortado::framework {
namespace {

// Elements. Each parameter starts on a 128-byte line of the 16-bit copy.
constexpr int64_t kAlignment = 64;

std::shared_ptr<Storage> flat_buffer(DataType type = DataType::f32) {
  auto storage = std::make_shared<Storage>();
  storage->add(Tensor::packed(type, {0}));
  return storage;
}

}  // namespace

ParameterStore::ParameterStore(DataType rounded_type, bool stores_rounded)
    : weights(flat_buffer()),
      rounded(rounded_type == DataType::f32 ? weights : flat_buffer(rounded_type)),
      gradients(flat_buffer()),
      history(flat_buffer()),
      history2(flat_buffer()),
      statistics(flat_buffer()),
      gradient_unit(std::make_shared<Storage>()),
      stores_rounded_(stores_rounded && rounded != weights) {
  gradient_unit->add(Tensor::packed(DataType::f32, {1}), {1});
}

ParameterRecord* ParameterStore::find(const std::string& name) {
  return by_name_.contains(name) ? by_name_.at(name) : nullptr;
}

ParameterRecord& ParameterStore::add(ParameterRecord record, const Dims& sizes) {
  const bool statistic = record.kind == ParameterKind::statistic;
  const Tensor flat = (statistic ? statistics : weights)->front();
  record.value = record.kind == ParameterKind::filter ? Tensor::channels_last(DataType::f32, sizes)
                                                      : Tensor::packed(DataType::f32, sizes);
  record.value.buffer = flat.buffer;
  record.value.offset = flat.count();
  const int64_t length = flat.count() + (product(sizes) + kAlignment - 1) / kAlignment * kAlignment;
  if (statistic) {
    statistics->grow(length);
  } else {
    for (const auto& buffer : {weights, rounded, gradients, history, history2})
      buffer->grow(length);
  }
  ParameterRecord& added = records_.emplace_back(std::move(record));
  by_name_[added.name] = &added;
  return added;
}

Tensor ParameterStore::view_in(const Storage& flat, const Tensor& value) {
  Tensor view = value;
  view.type = flat.front().type;
  view.buffer = flat.front().buffer;
  return view;
}

void ParameterStore::initialize(Stream& stream, uint64_t seed) {
  if (weights->allocated()) return;
  for (const auto& buffer : {weights, statistics}) buffer->allocate(stream);
  if (stores_rounded_) rounded->allocate(stream);
  for (ParameterRecord& record : records_)
    write(stream, {record.value, &record}, first_values(record, seed));
}

std::vector<float> ParameterStore::first_values(const ParameterRecord& record, uint64_t seed) {
  if (record.preset) return record.preset->values;
  return fill(record.filler, record.value.sizes, data::mix(seed, record.name));
}

Array ParameterStore::gradient(const Parameter& parameter, const ReadValues& read) const {
  if (!parameter.record->learns())
    return {parameter.value.sizes, std::vector<float>(parameter.value.count())};
  Array array = read(view_in(*gradients, parameter.value));
  if (!gradient_unit->allocated()) return array;
  const float unit = read(gradient_unit->front()).values[0];
  for (float& value : array.values) value *= unit;
  return array;
}

Array ParameterStore::read(Stream& stream, const Parameter& parameter) const {
  const bool statistic = parameter.record->kind == ParameterKind::statistic;
  return (statistic ? statistics : weights)->read(stream, parameter.value);
}

void ParameterStore::write(Stream& stream, const Parameter& parameter,
                           const std::vector<float>& values) {
  if (parameter.record->kind == ParameterKind::statistic) {
    statistics->write(stream, parameter.value, values);
    return;
  }
  weights->write(stream, parameter.value, values);
  if (stores_rounded_) rounded->write(stream, view_in(*rounded, parameter.value), values);
}

}  // namespace cortado::framework
