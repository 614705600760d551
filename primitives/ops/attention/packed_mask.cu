#include "ops/attention/packed_mask.cuh"
#include "ops/attention/scores.cuh"

namespace cortado::attention {
namespace {

constexpr int kPackWarps = 8;
constexpr int kPackKeys = 64;

struct PackGrid {
  int keys;  // of the copy
  Divisor key_tiles, bands, heads;
  uint32_t jobs;
  bool causal;  // keys beyond a query are never looked at
};

// A warp takes 16 queries by 64 keys, which is usually whole cache lines.
template <class Bits, bool kByKey>
__global__ void __launch_bounds__(kPackWarps* kWarpSize)
    pack_mask(View from, int last_query, int last_key, View to, PackGrid grid) {
  uint32_t sample = blockIdx.x * kPackWarps + threadIdx.x / kWarpSize;
  wait_for_previous_kernel();
  if (sample >= grid.jobs) return;
  const int first_key = grid.key_tiles.split(sample) * kPackKeys;
  const int first_query = grid.bands.split(sample) * 16;
  const int head = grid.heads.split(sample);
  if (grid.causal && first_key > first_query) return;

  const Bits* const source = static_cast<const Bits*>(from.data) + from.at(sample, head, 0);
  alignas(16) Bits values[kPackKeys / 2];
#pragma unroll
  for (int i = 0; i < kPackKeys / 2; ++i) {
    const int row = lane_row() + 8 * half_of(i), column = lane_column() + column_of(i % 8);
    const int query = first_query + (kByKey ? column : row);
    const int key = first_key + i / 8 * 16 + (kByKey ? row : column);
    values[i] =
        source[min(query, last_query) * from.strides[2] + min(key, last_key) * from.strides[3]];
  }
  constexpr int kWords = sizeof(Bits) / 2;
#pragma unroll
  for (int block = 0; block < kPackKeys / 16; ++block) {
    const int key = first_key + 16 * block;
    if (key >= grid.keys) break;
    const int64_t at =
        kByKey ? to.at(sample, head, key, first_query) : to.at(sample, head, first_query, key);
    auto* const words = reinterpret_cast<uint4*>(static_cast<Bits*>(to.data) + at);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      uint4 word;
      memcpy(&word, values + 8 * block + 4 * i, sizeof(word));
      words[i * kWarpSize + threadIdx.x % kWarpSize] = word;
    }
  }
}

}  // namespace

PackedMask::PackedMask(const Task& task, Sweep pass, int tile)
    : type_(task.settings.mask.type), by_key_(by_key(pass)) {
  const Tensor& mask = task.settings.mask;
  if (!mask) return;
  const auto size = [&](int axis, int repeated, int multiple) {
    return mask.sizes[axis] == 1 || mask.strides[axis] == 0 ? repeated
                                                            : round_up(mask.sizes[axis], multiple);
  };
  samples_ = size(0, 1, 1);
  heads_ = size(1, 1, 1);
  queries_ = size(2, by_key_ ? kMostColumns : 16, tile);
  keys_ = size(3, by_key_ ? 16 : kMostColumns, tile);
}

size_t PackedMask::bytes() const {
  return samples_ == 0 ? 0 : size_t{1} * samples_ * heads_ * queries_ * keys_ * size_of(type_);
}

double PackedMask::seconds(const Device& device) const {
  return samples_ == 0 ? 0 : kLaunchSeconds + 2.0 * bytes() / device.bytes_per_second;
}

Operands PackedMask::pack(Operands p, void* memory, const Stream& stream) const {
  if (samples_ == 0) return p;
  const View from = p.mask;
  View to = from;
  to.data = memory;
  to.strides[3] = 16;
  to.strides[2] = by_key_ ? queries_ : keys_;
  to.strides[1] = int64_t{queries_} * keys_;
  to.strides[0] = to.strides[1] * heads_;

  const int key_tiles = ceil_div(keys_, kPackKeys), bands = queries_ / 16;
  const PackGrid grid{keys_,
                      Divisor(key_tiles),
                      Divisor(bands),
                      Divisor(heads_),
                      static_cast<uint32_t>(samples_) * heads_ * bands * key_tiles,
                      p.causal == Causal::top_left && from.strides[2] != 0 && from.strides[3] != 0};
  const auto kernel = type_ == DataType::f32
                          ? (by_key_ ? pack_mask<uint32_t, true> : pack_mask<uint32_t, false>)
                          : (by_key_ ? pack_mask<uint16_t, true> : pack_mask<uint16_t, false>);
  launch(kernel,
         {.grid = ceil_div(grid.jobs, kPackWarps), .block = kPackWarps * kWarpSize, .early = true},
         stream, from, p.queries - 1, p.keys - 1, to, grid);

  p.mask = to;
  for (int axis = 0; axis < 4; ++axis) {
    const int source_axis = by_key_ && axis >= 2 ? 5 - axis : axis;
    if (from.strides[source_axis] == 0) p.mask.strides[axis] = 0;
  }
  return p;
}

}  // namespace cortado::attention
