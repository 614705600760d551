// What the host tells Hopper's attention kernel, and the sizes that both work from.
#pragma once

#include "cuda/sm90/tma.cuh"
#include "ops/attention/passes.cuh"

namespace cortado::attention::hopper {

constexpr int kRows = 128;
constexpr int kConsumerWarps = kRows / 16;
constexpr int kThreads = kConsumerWarps * kWarpSize + sm90::kWarpgroupThreads;
constexpr int kBarrierBytes = 1024;

// One compiled kernel.
struct Shape {
  Sweep pass;
  int depth;
  bool extras;  // see ScoreTile

  constexpr bool by_key() const { return attention::by_key(pass); }
  // As many as the registers allow.
  constexpr int columns() const { return by_key() && depth == 128 ? 64 : 128; }
  constexpr int kept_tile_bytes() const { return kRows * depth * 2; }
  constexpr int kept_bytes() const { return kept_tiles(pass) * kept_tile_bytes(); }
  constexpr int streamed_bytes() const { return columns() * depth * 2; }
  // A tile of q comes with its queries' log sums, and a tile of dy with their means.
  constexpr int terms_bytes() const { return by_key() ? columns() * 4 : 0; }
  // all_gradients passes ds from warp to warp, in two stages.
  constexpr int exchange_bytes() const {
    return pass == Sweep::all_gradients ? 2 * kRows * columns() * 2 : 0;
  }
};

// all_gradients sums dq in FP32. A step's share is two blocks of 64 x 64, one from each warpgroup,
// and each lies in memory as it does in registers: four values of every thread, then the next four.
constexpr int kBlockValues = 64 * 64;

struct Parameters {
  CUtensorMap kept[2];
  CUtensorMap streamed[2];
  Operands p;
  RowTerms terms;
  float* dq_sums;
  // Blocks share out units of work: a tile of rows, or if `paired` a tile and its mirror image,
  // which under a causal mask makes all units equally long.
  Divisor units_in_head;
  Divisor heads;
  uint32_t units;
  int tiles;
  bool paired;
  uint32_t kept_stages;
  uint32_t streamed_stages;
  uint32_t strip_bytes;  // of a warp's mask at a step, or 0
};

// Why Hopper's kernels cannot take the task, or "".
std::string obstacle(const Task& task, const Device& device);

// For loading `rows` rows of a head, 64 elements of each at a time.
CUtensorMap map_of(const Tensor& tensor, const Arguments& args, int rows);

using KernelFunction = void (*)(Parameters);

template <class T>
KernelFunction find_kernel(Shape shape);

}  // namespace cortado::attention::hopper
