#include "framework/net/storage.hpp"

#include <algorithm>

#include "framework/log.hpp"

namespace cortado::framework {

Tensor Storage::add(const Tensor& tensor) { return add(tensor, {}); }

Tensor Storage::add(const Tensor& tensor, std::vector<float> values) {
  require(!allocated_, "a tensor was added to memory that is already allocated");
  places_.push_back({tensor, bytes(), std::move(values)});
  return tensor;
}

Tensor Storage::add_stored(const Tensor& tensor, std::string bytes) {
  add(tensor);
  places_.back().first_bytes = std::move(bytes);
  return tensor;
}

void Storage::grow(int64_t count) {
  require(!allocated_,
          "it has parameters of its own, but those it joins are already in use; build "
          "all nets that share parameters before running any");
  places_.front().tensor.sizes = {count};
}

size_t Storage::bytes() const {
  constexpr size_t kAlignment = 256;
  if (places_.empty()) return 0;
  const size_t last = std::max<size_t>(places_.back().tensor.bytes(), 1);
  return places_.back().offset + (last + kAlignment - 1) / kAlignment * kAlignment;
}

bool Storage::holds(const Tensor& view) const {
  return std::ranges::any_of(
      places_, [&](const Place& place) { return place.tensor.buffer == view.buffer; });
}

void Storage::allocate(Stream& stream) {
  if (allocated_ || places_.empty()) return;
  buffer_ = Buffer(stream.device(), bytes());
  allocated_ = true;
  stream.fill(buffer_.data(), 0, bytes());
  for (Place& place : places_) {
    if (!place.first_values.empty()) write(stream, place.tensor, place.first_values);
    place.first_values = std::vector<float>();
    const std::string stored = std::move(place.first_bytes);
    stream.copy(address(place.tensor), stored.data(), stored.size());
  }
}

void Storage::copy_from(const std::vector<const Storage*>& sources, Stream& stream) {
  constexpr size_t kKeptFree = size_t{1} << 30;
  if (!allocated_) {
    for (const Storage* source : sources) {
      for (const Place& place : source->places_) add(place.tensor);
    }
    const Device& device = stream.device();
    buffer_ = device.free_bytes() > bytes() + kKeptFree ? Buffer(device, bytes())
                                                        : Buffer::pinned(device, bytes());
    allocated_ = true;
  }
  for (const Storage* source : sources) {
    if (!source->allocated_) continue;
    stream.copy(address(source->front()), source->buffer_.data(), source->bytes());
  }
}

void Storage::declare_external(Graph& graph) const {
  for (const Place& place : places_) graph.external(place.tensor);
}

void Storage::bind(Bindings& bindings) const {
  for (const Place& place : places_) bindings.bind(place.tensor, address(place.tensor));
}

void* Storage::address(const Tensor& view) const {
  ++accesses_;
  for (const Place& place : places_) {
    if (allocated_ && place.tensor.buffer == view.buffer) {
      return static_cast<std::byte*>(buffer_.data()) + place.offset +
             view.offset * size_of(view.type);
    }
  }
  fail("{} has no memory yet", to_string(view));
}

void Storage::write(Stream& stream, const Tensor& view, const std::vector<float>& values) {
  require(std::ssize(values) == view.count(), "{} values were given for a {} tensor", values.size(),
          to_string(view.sizes));
  if (view.type == DataType::f32 && view.is_packed()) {
    stream.copy(address(view), values.data(), view.bytes());
    return;
  }
  std::vector<std::byte> converted(view.bytes());
  store_values(view, values.data(), converted.data());
  stream.copy(address(view), converted.data(), converted.size());
}

Array Storage::read(Stream& stream, const Tensor& view) const {
  std::vector<std::byte> raw(view.bytes());
  stream.copy(raw.data(), address(view), raw.size());
  stream.synchronize();
  Array array{view.sizes, std::vector<float>(view.count())};
  load_values(view, raw.data(), array.values.data());
  return array;
}

}  // namespace cortado::framework
