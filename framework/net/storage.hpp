// Device memory that outlives a run of a graph: parameters, inputs, results.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cortado/device.hpp"
#include "cortado/graph.hpp"
#include "data/array.hpp"

namespace cortado::framework {

using data::Array;

// Returns the values of a view, as Storage::read() does.
using ReadValues = std::function<Array(const Tensor& view)>;

// One allocation that holds several tensors. It is laid out first and allocated later, so that a
// net can be sized before it takes any memory. It starts as zeros.
class Storage {
 public:
  // Places the tensor's buffer at the next multiple of 256 bytes, and returns the tensor.
  Tensor add(const Tensor& tensor);
  // The same, with these first values.
  Tensor add(const Tensor& tensor, std::vector<float> values);
  // The same, with first values that have the tensor's type and layout already.
  Tensor add_stored(const Tensor& tensor, std::string bytes);
  // Lengthens the only tensor, which is a vector, to this many elements.
  void grow(int64_t count);
  const Tensor& front() const { return places_.front().tensor; }

  size_t bytes() const;
  bool holds(const Tensor& view) const;
  bool allocated() const { return allocated_; }
  void allocate(Stream& stream);
  // Queues a fill with zeros.
  void clear(Stream& stream) {
    ++accesses_;
    stream.fill(buffer_.data(), 0, buffer_.size());
  }
  // Queues a copy of all that the sources hold, which must be the same ones at each call. It takes
  // device memory if plenty is free, and pinned memory if not.
  void copy_from(const std::vector<const Storage*>& sources, Stream& stream);

  // Grows whenever the host may have changed the contents, or had the device do so outside a graph.
  int64_t accesses() const { return accesses_; }

  void declare_external(Graph& graph) const;
  void bind(Bindings& bindings) const;
  // These take any gapless view of a tensor that was added. Values are in logical order.
  void* address(const Tensor& view) const;
  void write(Stream& stream, const Tensor& view, const std::vector<float>& values);
  // Waits for the stream.
  Array read(Stream& stream, const Tensor& view) const;

 private:
  struct Place {
    Tensor tensor;
    size_t offset = 0;
    std::vector<float> first_values;
    std::string first_bytes;
  };

  std::vector<Place> places_;
  Buffer buffer_;
  bool allocated_ = false;
  mutable int64_t accesses_ = 0;
};

}  // namespace cortado::framework
