#include <algorithm>

#include "cortado/require.hpp"
#include "cortado/tensor.hpp"

namespace cortado {
namespace {

template <class Buffers>
auto place_of(Buffers& buffers, const Tensor& tensor) {
  return std::ranges::lower_bound(buffers, tensor.buffer, {}, &Buffers::value_type::first);
}

int64_t offset_bytes(const Tensor& tensor) {
  return tensor.offset * static_cast<int64_t>(size_of(tensor.type));
}

}  // namespace

Bindings::Bindings(std::initializer_list<std::pair<Tensor, const void*>> pairs) {
  for (const auto& [tensor, data] : pairs) bind(tensor, data);
}

void Bindings::bind(const Tensor& tensor, const void* data) {
  if (!tensor) return;
  if (data == nullptr && tensor.count() > 0)
    fail("{} is bound to a null pointer", to_string(tensor));
  auto* start = static_cast<std::byte*>(const_cast<void*>(data));
  if (start != nullptr) start -= offset_bytes(tensor);
  const auto address = reinterpret_cast<uintptr_t>(start);
  if (address % size_of(tensor.type) != 0) {
    fail("{} is bound to {}, which is not a multiple of its element size", to_string(tensor), data);
  }
  if (address % std::clamp(tensor.buffer_alignment, 1, 16) != 0) {
    fail("{} is bound to {}, which is not aligned to {} bytes; lower its buffer_alignment to {}",
         to_string(tensor), data, tensor.buffer_alignment, address & -address);
  }
  const auto place = place_of(buffers_, tensor);
  if (place != buffers_.end() && place->first == tensor.buffer) {
    place->second = start;
  } else {
    buffers_.insert(place, {tensor.buffer, start});
  }
}

bool Bindings::contains(const Tensor& tensor) const {
  const auto place = place_of(buffers_, tensor);
  return place != buffers_.end() && place->first == tensor.buffer;
}

void* Bindings::operator[](const Tensor& tensor) const {
  if (!tensor) return nullptr;
  if (!contains(tensor)) fail("{} has no address; bind it first", to_string(tensor));
  std::byte* start = place_of(buffers_, tensor)->second;
  return start == nullptr ? nullptr : start + offset_bytes(tensor);
}

}  // namespace cortado
