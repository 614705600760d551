// What general CUDA engines share: elements of Lines, grids that cover any count, and teams of
// threads that work on one line together.
#pragma once

#include <algorithm>

#include "cuda/kernel.cuh"
#include "ops/common/lines.hpp"

namespace cortado {

constexpr int kBlockThreads = 256;

// One line of a tensor whose type is known only at run time.
struct Line {
  DataType type;
  void* data;
  int64_t start;
  int64_t step;

  CORTADO_DEVICE Line(const Lines& lines, int64_t line)
      : type(lines.type), data(lines.data), start(lines.start(line)), step(lines.step) {}

  CORTADO_DEVICE float operator[](int64_t i) const {
    return load_as_float(type, data, start + i * step);
  }
  CORTADO_DEVICE void set(int64_t i, float value) const {
    store_from_float(type, data, start + i * step, value);
  }
  template <class T>
  CORTADO_DEVICE T& as(int64_t i) const {
    return static_cast<T*>(data)[start + i * step];
  }
};

// A launch for for_each_index().
inline Launch covering(int64_t count) {
  const int64_t blocks = std::clamp<int64_t>(ceil_div(count, kBlockThreads), 1, 1 << 30);
  return {.grid = static_cast<unsigned>(blocks), .block = kBlockThreads};
}

template <class F>
CORTADO_DEVICE void for_each_index(int64_t count, const F& visit) {
  const int64_t threads = int64_t{gridDim.x} * kBlockThreads;
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < count; i += threads) {
    visit(i);
  }
}

inline Launch covering(const Lines& lines) { return covering(lines.count * lines.length); }

// Calls visit(line, element), with neighbouring threads on neighbouring memory if lines have any.
template <class F>
CORTADO_DEVICE void for_each_element(const Lines& lines, const F& visit) {
  const bool along = lines.step == 1;
  for_each_index(lines.count * lines.length, [&](int64_t slow) {
    const int64_t fast = split_index(slow, along ? lines.length : lines.count);
    visit(along ? slow : fast, along ? fast : slow);
  });
}

// The threads that share a line: a power of two up to a warp, or the whole block.
struct Team {
  int size;
  int member;
  int64_t line;
  bool active;  // a team past the last line only joins in reduce()

  static int size_for(const Lines& lines) {
    constexpr int64_t kManyLines = 8192;  // enough to fill a GPU with little help
    if (lines.step != 1 && lines.count >= kManyLines) return 1;
    if (lines.length >= (lines.count >= kManyLines ? 2048 : 128)) return kBlockThreads;
    int threads = 1;
    while (threads < kWarpSize && threads < lines.length) threads *= 2;
    return threads;
  }
  static Launch launch_for(int64_t lines, int threads) {
    const int64_t blocks = ceil_div(lines, kBlockThreads / threads);
    return {.grid = static_cast<unsigned>(blocks), .block = kBlockThreads, .early = true};
  }

  CORTADO_DEVICE Team(int64_t lines, int threads) : size(threads), member(threadIdx.x % threads) {
    line = int64_t{blockIdx.x} * (kBlockThreads / threads) + threadIdx.x / threads;
    active = line < lines;
    if (!active) line = 0;
  }

  // Calls visit(i) for this member's share of [0, count).
  template <class F>
  CORTADO_DEVICE void share(int64_t count, const F& visit) const {
#pragma unroll 2
    for (int64_t i = active ? member : count; i < count; i += size) visit(i);
  }

  // Gives every member the same result. Every thread of the block must call it.
  template <class T, class F>
  CORTADO_DEVICE T reduce(T value, const F& combine) const {
    for (int distance = 1; distance < size && distance < kWarpSize; distance *= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    if (size <= kWarpSize) return value;
    __shared__ T warps[kBlockThreads / kWarpSize];
    __syncthreads();  // the last call's readers are done
    if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = warps[0];
    for (int i = 1; i < kBlockThreads / kWarpSize; ++i) value = combine(value, warps[i]);
    return value;
  }
  CORTADO_DEVICE float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
};

}  // namespace cortado
