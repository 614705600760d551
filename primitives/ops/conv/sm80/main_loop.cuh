// The main loop of the sm80 engine's kernels, on cp.async, ldmatrix and mma.sync.
//
// Warps: each has a part of the tile, 64 x 64 at most. All of them both copy and multiply.
// Shared memory: a ring of two to four stages, and nothing else. The copies run as far ahead as the
//   ring allows, from one tile on into the next. The sums leave through the stage that a tile's
//   last step has freed.
// Barriers: one a step, before its last slice is multiplied. It says that this step's stage is free
//   and that the next has landed, so the next fragments are read while the tensor cores work. One
//   more starts each tile.
#pragma once

#include "ops/conv/sm80/tiles.cuh"

namespace cortado::conv::sm80 {

// A stage holds a tile of the first operand, for the rows, and then one of the second.
template <class T, ConvPass kPass, Shape kShape>
class MainLoop {
  using FirstReader =
      FragmentReader<T, kShape.rows, kShape.step_bytes, kPass == ConvPass::wgrad, true>;
  using SecondReader =
      FragmentReader<T, kShape.columns, kShape.step_bytes, kPass != ConvPass::fprop, false>;
  static constexpr int kSlices = kShape.step_bytes / 32;
  static constexpr int kColumnFragments = kShape.warp_columns() / 16;

 public:
  static constexpr int kRowFragments = kShape.warp_rows() / 16;
  using FirstTile = typename FirstReader::Layout;
  using SecondTile = typename SecondReader::Layout;
  using Sums = float[kRowFragments][2 * kColumnFragments][4];

  CORTADO_DEVICE static int warp_row() {
    return warp_number() % kShape.row_warps * kShape.warp_rows();
  }
  CORTADO_DEVICE static int warp_column() {
    return warp_number() / kShape.row_warps * kShape.warp_columns();
  }

  // With `squares`, the second operand's tile serves as the first's too.
  CORTADO_DEVICE explicit MainLoop(int stages, bool squares = false)
      : stages_(pinned(stages)), first_offset_(squares ? FirstTile::kBytes : 0) {}

  // A Loader has copy_first(tile), copy_second(tile) and advance() for the step that it is at. Past
  // the last it copies zeros. It is shown each tile of the second operand once its own copies have
  // landed().
  template <class Loader>
  CORTADO_DEVICE void start(Loader& loader) {
#pragma unroll 1
    for (int stage = 0; stage < stages_ - 1; ++stage) {
      loader.copy_first(free_);
      loader.copy_second(free_ + FirstTile::kBytes);
      warp::commit_copies();
      loader.advance();
      free_ += kShape.stage_bytes();
    }
  }

  // One tile, of one step or more. also(fragments) sees each slice of the first operand.
  template <class Loader, class Also>
  CORTADO_DEVICE void multiply(Sums& sums, uint32_t steps, Loader& loader, Also also) {
    Slice slices[2];
    wait_for_stage(loader);
    __syncthreads();
    read(slices[0], 0);
#pragma unroll 1
    for (; steps > 0; --steps) step(sums, slices, steps == 1, loader, also);
  }

  // A warp's own part of a stage, which is free from the end of one tile to the start of the next.
  CORTADO_DEVICE uint32_t staging() const { return free_ + warp_number() * kShape.staging_bytes(); }

 private:
  struct Slice {
    uint32_t first[kRowFragments][4];
    uint32_t second[kColumnFragments][4];
  };

  // A tile's last step does not wait for the next tile's first.
  template <class Loader, class Also>
  CORTADO_DEVICE void step(Sums& sums, Slice (&slices)[2], bool is_last, Loader& loader,
                           Also also) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      if (i + 1 < kSlices) {
        read(slices[(i + 1) % 2], i + 1);
      } else {
        free_ = reading_;
        reading_ = reading_ == last_stage_ ? first_stage_ : reading_ + kShape.stage_bytes();
        if (!is_last) wait_for_stage(loader);
        __syncthreads();
        if (!is_last) read(slices[0], 0);
      }
      // The copies go between the slices, where they hide the fragments' latency.
      if (i == 0) loader.copy_first(free_);
      if (i == (kSlices > 2 ? 1 : 0)) {
        loader.copy_second(free_ + FirstTile::kBytes);
        warp::commit_copies();
      }
      multiply_slice(sums, slices[i % 2]);
      also(slices[i % 2].first);
    }
    loader.advance();
  }

  template <class Loader>
  CORTADO_DEVICE void wait_for_stage(Loader& loader) const {
    if (stages_ == 2) warp::wait_for_copies<0>();
    if (stages_ == 3) warp::wait_for_copies<1>();
    warp::wait_for_copies<2>();
    loader.landed(reading_ + FirstTile::kBytes);
  }

  CORTADO_DEVICE void read(Slice& to, int slice) const {
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i)
      first_.read(to.first[i], reading_ + first_offset_, i, slice);
#pragma unroll
    for (int j = 0; j < kColumnFragments; ++j)
      second_.read(to.second[j], reading_ + FirstTile::kBytes, j, slice);
  }

  template <int kFragments>
  CORTADO_DEVICE static void round(uint32_t (&fragments)[kFragments][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      fragments[i / 4][i % 4] = warp::round_operand<T>(fragments[i / 4][i % 4]);
  }

  CORTADO_DEVICE static void multiply_slice(Sums& sums, Slice& slice) {
    round(slice.first);
    round(slice.second);
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kColumnFragments; ++j) {
        const uint32_t* b = &slice.second[j / 2][j % 2 * 2];
        warp::multiply<T>(sums[i][j], slice.first[i], b[0], b[1]);
      }
    }
  }

  const int stages_;
  const uint32_t first_offset_;
  const FirstReader first_{warp_row()};
  const SecondReader second_{warp_column()};
  const uint32_t first_stage_ = pinned(warp::shared_address(warp::dynamic_shared_memory()));
  const uint32_t last_stage_ = first_stage_ + (stages_ - 1) * kShape.stage_bytes();
  uint32_t reading_ = first_stage_;
  uint32_t free_ = first_stage_;
};

}  // namespace cortado::conv::sm80
