// Tensor descriptions, and the memory that stands behind them when a plan runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cortado/types.hpp"

namespace cortado {

// `none` marks an optional operand that is absent.
size_t size_of(DataType type);
bool is_floating(DataType type);
std::string to_string(DataType type);

using Dims = std::vector<int64_t>;

constexpr int kMaxRank = 8;

// The product of the sizes. Throws if it overflows.
int64_t product(const Dims& sizes);
// Such as "8x3x224x224".
std::string to_string(const Dims& sizes);

// A view of a buffer: a type, sizes and strides, but no address. Sizes are in logical order
// (N, C, H, W) whatever the layout; strides and the offset count elements.
//
// Each factory call names a new buffer. Copies and views keep that name, which is how a graph
// sees that one operation reads what another wrote, and how Bindings finds the address.
struct Tensor {
  DataType type = DataType::none;
  Dims sizes;
  Dims strides;
  int64_t offset = 0;
  // The buffer's address is promised to be a multiple of this many bytes. Lower it for unaligned
  // memory; more than 16 is never needed.
  int buffer_alignment = 16;
  uint64_t buffer = 0;

  // Row-major with no gaps: NCHW.
  static Tensor packed(DataType type, Dims sizes);
  // Axis 1 innermost with no gaps: NHWC, or KRSC for filters. The fast engines want this.
  static Tensor channels_last(DataType type, Dims sizes);
  static Tensor strided(DataType type, Dims sizes, Dims strides);
  // A gapless tensor with the sizes and axis order of `other`, and its type unless one is given.
  static Tensor like(const Tensor& other, DataType type = DataType::none);

  explicit operator bool() const { return type != DataType::none; }
  bool operator==(const Tensor&) const = default;

  int rank() const { return static_cast<int>(sizes.size()); }
  int64_t count() const { return product(sizes); }
  // Elements from the first to one past the last, gaps included.
  int64_t extent() const;
  size_t bytes() const { return static_cast<size_t>(extent()) * size_of(type); }
  // What the first element's address is known to be a multiple of, up to 16 bytes.
  int alignment() const;

  // The strides of size-1 axes play no part in these three.
  bool is_packed() const;
  bool is_channels_last() const;
  bool is_dense() const;  // gapless in some order of the axes

  // Views of the same buffer.
  Tensor slice(int axis, int64_t first, int64_t length) const;
  Tensor permute(const std::vector<int>& axes) const;
  Tensor transpose(int axis_a, int axis_b) const;
  // The same elements in the same logical order, or nothing if no strides can express that.
  std::optional<Tensor> reshape(const Dims& new_sizes) const;
  // Adds size-1 axes, so that this tensor's axes start at `axis` of `new_rank`. A per-channel
  // vector broadcasts over NCHW as `vector.along(1, 4)`.
  Tensor along(int axis, int new_rank) const;
};

// Such as "bf16[8x3x224x224]:nhwc". See docs/reference/primitives.md for the grammar.
std::string to_string(const Tensor& tensor);

// The addresses of buffers. Binding one view of a buffer binds them all.
class Bindings {
 public:
  Bindings() = default;
  Bindings(std::initializer_list<std::pair<Tensor, const void*>> pairs);

  // `data` is the address of the tensor's first element. Throws if it is null or misaligned.
  void bind(const Tensor& tensor, const void* data);
  bool contains(const Tensor& tensor) const;
  // The address of the tensor's first element; null for an absent tensor. Throws if unbound.
  void* operator[](const Tensor& tensor) const;

 private:
  std::vector<std::pair<uint64_t, std::byte*>> buffers_;  // sorted by name
};

// Convert between floats in logical (packed) order and a tensor's own type and layout, in host
// memory. `data` is the address of the tensor's first element; gaps are left alone.
void store_values(const Tensor& tensor, const float* values, void* data);
void load_values(const Tensor& tensor, const void* data, float* values);

}  // namespace cortado
