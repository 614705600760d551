#include "cortado/tensor.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "cortado/require.hpp"
#include "plan/text.hpp"

namespace cortado {
namespace {

// Leaves room to count bytes and to add two offsets in 64 bits.
constexpr int64_t kMaxElements = int64_t{1} << 58;

std::vector<int> logical_order(int rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<int> channels_last_order(int rank) {
  std::vector<int> order = logical_order(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// The axes from outermost to innermost.
std::vector<int> memory_order(const Tensor& tensor) {
  std::vector<int> order = logical_order(tensor.rank());
  // Where size-1 axes make both true, the strides still show which was meant.
  const bool channels_inside = tensor.rank() > 2 && tensor.strides[1] == 1;
  if (channels_inside) order = channels_last_order(tensor.rank());
  if (tensor.is_packed() && !channels_inside) return order;
  std::ranges::stable_sort(order, std::greater(), [&](int axis) { return tensor.strides[axis]; });
  return order;
}

Tensor gapless(DataType type, Dims sizes, const std::vector<int>& order) {
  product(sizes);
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= std::max<int64_t>(sizes[*axis], 1);
  }
  return Tensor::strided(type, std::move(sizes), std::move(strides));
}

bool is_gapless(const Tensor& tensor, const std::vector<int>& order) {
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (tensor.sizes[*axis] > 1 && tensor.strides[*axis] != stride) return tensor.count() == 0;
    stride *= tensor.sizes[*axis];
  }
  return true;
}

void require_axis(const Tensor& tensor, int axis) {
  require(axis >= 0 && axis < tensor.rank(), "{} has no axis {}", to_string(tensor), axis);
}

}  // namespace

size_t size_of(DataType type) {
  constexpr size_t kSizes[] = {0, 4, 2, 2, 1, 4};
  return kSizes[static_cast<int>(type)];
}

bool is_floating(DataType type) {
  return type == DataType::f32 || type == DataType::f16 || type == DataType::bf16;
}

int64_t product(const Dims& sizes) {
  int64_t nonzero = 1;
  for (const int64_t size : sizes) {
    if (size < 0) fail("the sizes {} include a negative one", to_string(sizes));
    if (__builtin_mul_overflow(nonzero, std::max<int64_t>(size, 1), &nonzero) ||
        nonzero > kMaxElements) {
      fail("the sizes {} make more than 2^58 elements", to_string(sizes));
    }
  }
  return std::ranges::find(sizes, 0) == sizes.end() ? nonzero : 0;
}

Tensor Tensor::packed(DataType type, Dims sizes) {
  const auto order = logical_order(static_cast<int>(sizes.size()));
  return gapless(type, std::move(sizes), order);
}

Tensor Tensor::channels_last(DataType type, Dims sizes) {
  const auto order = channels_last_order(static_cast<int>(sizes.size()));
  return gapless(type, std::move(sizes), order);
}

Tensor Tensor::strided(DataType type, Dims sizes, Dims strides) {
  static std::atomic<uint64_t> buffers = 0;
  require(sizes.size() == strides.size(), "a tensor has {} sizes but {} strides", sizes.size(),
          strides.size());
  return {
      .type = type, .sizes = std::move(sizes), .strides = std::move(strides), .buffer = ++buffers};
}

Tensor Tensor::like(const Tensor& other, DataType type) {
  return gapless(type == DataType::none ? other.type : type, other.sizes, memory_order(other));
}

int64_t Tensor::extent() const {
  if (count() == 0) return 0;
  int64_t extent = 1;
  for (int axis = 0; axis < rank(); ++axis) {
    int64_t span = 0;
    if (__builtin_mul_overflow(sizes[axis] - 1, strides[axis], &span) ||
        __builtin_add_overflow(extent, span, &extent) || extent > kMaxElements) {
      fail("the strides {} reach past 2^58 elements", join(strides, ','));
    }
  }
  return extent;
}

int Tensor::alignment() const {
  const int64_t bits = offset * static_cast<int64_t>(size_of(type)) | buffer_alignment | 16;
  return static_cast<int>(bits & -bits);
}

bool Tensor::is_packed() const { return is_gapless(*this, logical_order(rank())); }
bool Tensor::is_channels_last() const { return is_gapless(*this, channels_last_order(rank())); }
bool Tensor::is_dense() const { return is_gapless(*this, memory_order(*this)); }

Tensor Tensor::slice(int axis, int64_t first, int64_t length) const {
  require_axis(*this, axis);
  require(first >= 0 && length >= 0 && length <= sizes[axis] - first,
          "cannot take {} elements from place {} of axis {}, which has {}", length, first, axis,
          sizes[axis]);
  Tensor view = *this;
  view.sizes[axis] = length;
  view.offset += first * strides[axis];
  return view;
}

Tensor Tensor::permute(const std::vector<int>& axes) const {
  require(std::ranges::is_permutation(axes, logical_order(rank())),
          "a permutation must name each of the {} axes once", rank());
  Tensor view = *this;
  for (int axis = 0; axis < rank(); ++axis) {
    view.sizes[axis] = sizes[axes[axis]];
    view.strides[axis] = strides[axes[axis]];
  }
  return view;
}

Tensor Tensor::transpose(int axis_a, int axis_b) const {
  require_axis(*this, axis_a);
  require_axis(*this, axis_b);
  std::vector<int> axes = logical_order(rank());
  std::swap(axes[axis_a], axes[axis_b]);
  return permute(axes);
}

std::optional<Tensor> Tensor::reshape(const Dims& new_sizes) const {
  require(product(new_sizes) == count(), "cannot reshape {} to {}: the counts differ",
          to_string(sizes), to_string(new_sizes));
  if (new_sizes == sizes) return *this;
  Tensor view = *this;
  view.sizes = new_sizes;
  view.strides.assign(new_sizes.size(), 1);
  if (count() == 0) return view;
  // From the innermost axis out, `run` elements lie `stride` apart and are not yet given to a new
  // axis. A new axis may take from several old ones only if they continue one another.
  int64_t run = 1;
  int64_t stride = 1;
  int old_axis = rank();
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    while (run % new_sizes[axis] != 0) {
      if (sizes[--old_axis] == 1) continue;
      if (run == 1) stride = strides[old_axis];
      if (strides[old_axis] != run * stride) return std::nullopt;
      run *= sizes[old_axis];
    }
    view.strides[axis] = stride;
    stride *= new_sizes[axis];
    run /= new_sizes[axis];
  }
  return view;
}

Tensor Tensor::along(int axis, int new_rank) const {
  require(axis >= 0 && axis + rank() <= new_rank, "{} axes do not fit at axis {} of {}", rank(),
          axis, new_rank);
  Tensor view = *this;
  for (Dims* dims : {&view.sizes, &view.strides}) {
    dims->insert(dims->begin(), axis, 1);
    dims->resize(new_rank, 1);
  }
  return view;
}

}  // namespace cortado
