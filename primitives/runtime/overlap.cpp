#include "runtime/overlap.hpp"

#include <algorithm>

namespace cortado {
namespace {

// True for two slices of one tensor that lie apart along one axis, although their bytes interleave.
bool are_separate_slices(const Tensor& low, const Tensor& high) {
  if (low.type != high.type || low.strides != high.strides) return false;
  const int64_t distance = high.offset - low.offset;
  for (int axis = 0; axis < low.rank(); ++axis) {
    const int64_t stride = low.strides[axis];
    if (stride == 0 || distance % stride != 0 || distance / stride < low.sizes[axis]) continue;
    // Both lie in this box. If the box does not fold onto itself, they are apart.
    Tensor box = low;
    for (int i = 0; i < low.rank(); ++i) box.sizes[i] = std::max(low.sizes[i], high.sizes[i]);
    box.sizes[axis] = distance / stride + high.sizes[axis];
    if (!overlaps_itself(box)) return true;
  }
  return false;
}

}  // namespace

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.buffer != b.buffer) return false;
  const size_t a_start = a.offset * size_of(a.type);
  const size_t b_start = b.offset * size_of(b.type);
  if (a_start + a.bytes() <= b_start || b_start + b.bytes() <= a_start) return false;
  return !(a_start < b_start ? are_separate_slices(a, b) : are_separate_slices(b, a));
}

bool overlaps_itself(const Tensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.sizes[axis] > 1) axes.emplace_back(tensor.strides[axis], tensor.sizes[axis]);
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return tensor.count() > 0;
    reach += (size - 1) * stride;
  }
  return false;
}

}  // namespace cortado
