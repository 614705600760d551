// The additive mask as the tensor-core kernels read it.
//
// A mask has any strides, its rows are seldom aligned, and some passes want it transposed. So a
// kernel first copies it to the workspace in the order of the scores' registers. Each 16 x 16 block
// becomes one 16-byte word for every lane, or two such runs of words in f32, and the blocks of a
// warp's 16 rows follow one another. Values keep their type, and what is broadcast stays so.
#pragma once

#include "ops/attention/passes.cuh"

namespace cortado::attention {

class PackedMask {
 public:
  static constexpr int kMostColumns = 128;  // that a kernel reads at a step

  // Both lengths are padded to a multiple of `tile`, which is one of 16.
  PackedMask(const Task& task, Sweep pass, int tile);

  // These are 0 if there is no mask.
  size_t bytes() const;
  double seconds(const Device& device) const;

  // Queues the copy to `memory`, and returns the operands with the copy as their mask.
  Operands pack(Operands p, void* memory, const Stream& stream) const;

 private:
  DataType type_;
  bool by_key_;
  int samples_ = 0, heads_ = 0, queries_ = 0, keys_ = 0;  // of the copy
};

// The words of 16 rows of a packed mask, from `column` on.
CORTADO_DEVICE const uint4* mask_strip(const View& mask, int sample, int head, int row,
                                       int column) {
  const int64_t offset = mask.at(sample, head, row, column) * (mask.type == DataType::f32 ? 4 : 2);
  return reinterpret_cast<const uint4*>(static_cast<const std::byte*>(mask.data) + offset);
}

// A lane's words of a strip.
struct StripWords {
  const uint4* strip;

  CORTADO_DEVICE const uint4& operator()(int i) const {
    return strip[i * kWarpSize + threadIdx.x % kWarpSize];
  }
};

}  // namespace cortado::attention
