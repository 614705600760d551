// The sm80 engine's kernel: an implicit GEMM on cp.async, ldmatrix and mma.sync.
//
// Tile: one to a block, from 128 x 128 down to 64 x 64. Its rows are pixels, and its depth is taps
//   and channels, 128 bytes a step; the weight gradient swaps the two.
// Warps: four, each with a quarter of the tile. All of them both copy and multiply.
// Shared memory: two or three stages, and two tables of Lines that give the addresses: one for the
// rows,
//   and a ring for the depth, to which each thread adds an entry every few steps. The sums leave
//   through the stages' memory, so that stores are whole chunks.
// Barriers: one __syncthreads() a step, which says that this step's stage has landed and that the
//   last step's is free; one once the tables are made, and two around the staging of the sums.
#pragma once

#ifndef __CUDACC_RTC__
#include <algorithm>
#endif

#include "ops/conv/sm80/tiles.cuh"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv::sm80 {

template <int kTileRows, int kTileColumns, int kRowWarps, int kColumnWarps, int kBlocks,
          int kStageCount, bool kAnyLayout = false>
struct TileShape {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kWarpRows = kRows / kRowWarps;
  static constexpr int kWarpColumns = kColumns / kColumnWarps;
  static constexpr int kThreads = kRowWarps * kColumnWarps * kWarpSize;
  static constexpr int kResident = kBlocks;
  static constexpr int kStages = kStageCount;
  static constexpr bool kRagged = kAnyLayout;
};

template <class T, ConvPass kPass, class Shape>
class Block {
  static constexpr bool kWgrad = kPass == ConvPass::wgrad;
  static constexpr int kRows = Shape::kRows;
  static constexpr int kColumns = Shape::kColumns;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kStages = Shape::kStages;

  // The gathered operand, and the plain one: the filter, or dy in the weight gradient.
  using SourceTile = std::conditional_t<kWgrad, DepthOuterTile<T, kRows>, DepthInnerTile<T, kRows>>;
  using PlainTile = std::conditional_t<kPass == ConvPass::fprop, DepthInnerTile<T, kColumns>,
                                       DepthOuterTile<T, kColumns>>;
  using SourceFiller = Filler<SourceTile, kThreads>;
  using PlainFiller = Filler<PlainTile, kThreads>;

  // A pixel has a Line of its own, and a chunk of channels shares one.
  static constexpr int kRowLines = kWgrad ? kRows / kChunk<T> : kRows;
  static constexpr int kStepLines = kWgrad ? kStepDepth<T> : kStepChunks;
  static constexpr int kRingHalfSteps = kThreads / kStepLines;
  static_assert(kRowLines <= kThreads && kRingHalfSteps >= kStages - 1);

  static constexpr int kStageBytes = SourceTile::kBytes + PlainTile::kBytes;
  // The sums are [row][column], or [column][row] for the weight gradient. Padded as the tiles are.
  static constexpr int kSumsPitch = kWgrad ? kRows + 4 : kColumns + 8;

  static constexpr int kRowFragments = Shape::kWarpRows / 16;
  static constexpr int kColumnFragments = Shape::kWarpColumns / 16;

 public:
  struct Shared {
    union {
      std::byte stages[kStages][kStageBytes];
      float sums[kSumsPitch * (kWgrad ? kColumns : kRows)];
    };
    Line rows[kRowLines];
    Line ring[2 * kThreads];
  };

  CORTADO_DEVICE Block(const Parameters& p, const ConvOperands& operands)
      : p_(p),
        operands_(operands),
        shared_(*reinterpret_cast<Shared*>(warp::dynamic_shared_memory())) {
    // Blocks that read the same pixels are neighbours, and so find them in the L2 cache.
    uint32_t index = blockIdx.x;
    first_column_ = p.column_tiles.split(index) * kColumns;
    phase_index_ = kPass == ConvPass::dgrad ? p.map.phase_count.split(index) : 0;
    group_ = p.groups.split(index);
    first_row_line_ = p.row_tiles.split(index) * kRowLines;
    split_ = index;
    const uint32_t steps = ceil_div(kWgrad ? phase().pixels : phase().chunks, kStepLines);
    const uint32_t share = p.splits.divide(steps);
    const uint32_t longer = steps - share * p.splits.value;  // splits with one more step
    first_step_ = split_ * share + min(split_, longer);
    steps_ = share + (split_ < longer ? 1 : 0);
  }

  CORTADO_DEVICE void run() {
    if (!kWgrad && first_row_line_ >= phase().pixels) return;  // phases differ in size
    list_rows();
    extend_ring(0);
    if (steps_ > kRingHalfSteps) extend_ring(1);
    __syncthreads();
    wait_for_previous_kernel();
    accumulate();
    __syncthreads();  // all have read the stages, which now take the sums
    stage_sums();
    __syncthreads();
    if constexpr (kWgrad) {
      store_filter_tile();
    } else if (!Shape::kRagged || p_.target_in_chunks) {
      store_target_chunks();
    } else {
      store_target_elements();
    }
  }

 private:
  CORTADO_DEVICE const PhaseLines& phase() const { return p_.map.phases[phase_index_]; }
  CORTADO_DEVICE float* staged_sums() const { return shared_.sums; }
  CORTADO_DEVICE static int warp_row() {
    return threadIdx.x / kWarpSize % (kRows / Shape::kWarpRows) * Shape::kWarpRows;
  }
  CORTADO_DEVICE static int warp_column() {
    return threadIdx.x / kWarpSize / (kRows / Shape::kWarpRows) * Shape::kWarpColumns;
  }
  // How many of a chunk of columns exist.
  CORTADO_DEVICE uint32_t columns_from(uint32_t column) const {
    return column < p_.columns ? min(p_.columns - column, uint32_t{kChunk<T>}) : 0;
  }

  // Pixels past the end repeat the last, and their sums are dropped.
  CORTADO_DEVICE void list_rows() {
    if (threadIdx.x >= kRowLines) return;
    const uint32_t index = first_row_line_ + threadIdx.x;
    Line line =
        kWgrad ? p_.map.tap(phase(), index) : p_.map.pixel(phase(), min(index, phase().pixels - 1));
    line.source += group_ * p_.source_group_stride;
    shared_.rows[threadIdx.x] = line;
  }

  // Here `extra` is 0 for a Line past the end.
  CORTADO_DEVICE void extend_ring(uint32_t half) {
    const uint32_t index = first_step_ * kStepLines + half * kThreads + threadIdx.x;
    Line line = kWgrad ? p_.map.pixel(phase(), index) : p_.map.tap(phase(), index);
    if (kWgrad) line.extra = index < phase().pixels ? 1 : 0;
    shared_.ring[half % 2 * kThreads + threadIdx.x] = line;
  }

  CORTADO_DEVICE const Line* step_lines(uint32_t step) const {
    return shared_.ring + step % (2 * kRingHalfSteps) * kStepLines;
  }

  CORTADO_DEVICE void copy_source(uint32_t step, std::byte* stage) const {
    const Line* depth = step_lines(step);
    const Line tap = (kWgrad ? shared_.rows : depth)[SourceFiller::chunk()];
    SourceFiller::template fill<Shape::kRagged>(
        stage, static_cast<const T*>(operands_.source), p_.map.channel_step.source,
        p_.source_access, [&](int copy) -> Chunk {
          const Line pixel = kWgrad ? depth[SourceFiller::row(copy)] : pixels_[copy];
          const bool present = p_.map.inside(pixel.place + tap.place) & (!kWgrad || pixel.extra);
          return {pixel.source + tap.source, present ? tap.extra : 0};
        });
  }

  CORTADO_DEVICE void copy_plain(uint32_t step, std::byte* stage) const {
    const Line* depth = step_lines(step);
    const auto fill = [&](const void* data, uint32_t stride, auto locate) {
      PlainFiller::template fill<Shape::kRagged>(
          stage + SourceTile::kBytes, static_cast<const T*>(data), stride, p_.plain_access, locate);
    };
    const uint32_t filter = group_ * p_.filter_group_stride;
    if constexpr (kPass == ConvPass::fprop) {
      const Line tap = depth[PlainFiller::chunk()];
      fill(operands_.filter, p_.map.channel_step.other, [&](int copy) -> Chunk {
        const uint32_t column = first_column_ + PlainFiller::row(copy);
        return {filter + column * p_.filter_column_stride + tap.other,
                column < p_.columns ? tap.extra : 0};
      });
    } else {
      const uint32_t column = first_column_ + PlainFiller::chunk() * kChunk<T>;
      const uint32_t count = columns_from(column);
      if constexpr (kWgrad) {
        const uint32_t start = (group_ * p_.columns + column) * p_.target_column_stride;
        fill(operands_.target, p_.target_column_stride, [&](int copy) -> Chunk {
          const Line& pixel = depth[PlainFiller::row(copy)];
          return {start + pixel.other, pixel.extra != 0 ? count : 0};
        });
      } else {
        const uint32_t start = filter + column * p_.filter_column_stride;
        fill(operands_.filter, p_.filter_column_stride, [&](int copy) -> Chunk {
          const uint32_t row = PlainFiller::row(copy);
          const Line& tap = depth[row / kChunk<T>];
          const uint32_t channel = row % kChunk<T>;
          return {start + tap.other + channel * p_.map.channel_step.other,
                  channel < tap.extra ? count : 0};
        });
      }
    }
  }

  // A quarter of a step's depth, as one warp holds it.
  struct Slice {
    uint32_t source[kRowFragments][4];
    uint32_t plain[kColumnFragments][4];
  };

  CORTADO_DEVICE static void read_slice(Slice& to, const std::byte* stage, int slice) {
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) {
      SourceTile::template read<true>(to.source[i], stage, warp_row() + 16 * i, slice);
    }
#pragma unroll
    for (int j = 0; j < kColumnFragments; ++j) {
      PlainTile::template read<false>(to.plain[j], stage + SourceTile::kBytes,
                                      warp_column() + 16 * j, slice);
    }
  }

  template <int kFragments>
  CORTADO_DEVICE static void round_fragments(uint32_t (&fragments)[kFragments][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      fragments[i / 4][i % 4] = warp::round_for_tf32(fragments[i / 4][i % 4]);
    }
  }

  CORTADO_DEVICE void multiply_slice(Slice& slice) {
    if constexpr (sizeof(T) == 4) {
      round_fragments(slice.source);
      round_fragments(slice.plain);
    }
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kColumnFragments; ++j) {
        const uint32_t* b = &slice.plain[j / 2][j % 2 * 2];
        warp::multiply<T>(sums_[i][j], slice.source[i], b[0], b[1]);
      }
    }
  }

  CORTADO_DEVICE void accumulate() {
    if constexpr (!kWgrad) {
#pragma unroll
      for (int i = 0; i < SourceFiller::kCopies; ++i)
        pixels_[i] = shared_.rows[SourceFiller::row(i)];
    }
#pragma unroll 1
    for (uint32_t step = 0; step < kStages - 1; ++step) {
      if (step < steps_) {
        copy_source(step, shared_.stages[step]);
        copy_plain(step, shared_.stages[step]);
      }
      warp::commit_copies();
    }
    int reading = 0;
    int writing = kStages - 1;
#pragma unroll 1
    for (uint32_t step = 0; step < steps_; ++step) {
      warp::wait_for_copies<kStages - 2>();
      // This step's stage is whole. All have finished with the last step's stage, and with the half
      // of the ring before the one that `ahead` is in.
      __syncthreads();
      const uint32_t ahead = step + kStages - 1;
      constexpr int kSlices = kStepChunks / 2;
      Slice slices[2];
      read_slice(slices[0], shared_.stages[reading], 0);
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        if (i + 1 < kSlices) read_slice(slices[(i + 1) % 2], shared_.stages[reading], i + 1);
        // The copies go between the slices, where they hide the fragments' latency.
        if (i == 0 && ahead < steps_) copy_source(ahead, shared_.stages[writing]);
        if (i == 1 && ahead < steps_) copy_plain(ahead, shared_.stages[writing]);
        multiply_slice(slices[i % 2]);
      }
      warp::commit_copies();
      if (ahead % kRingHalfSteps == 0) extend_ring(ahead / kRingHalfSteps + 1);
      writing = reading;
      reading = reading == kStages - 1 ? 0 : reading + 1;
    }
  }

  CORTADO_DEVICE void stage_sums() const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 2 * kRowFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kColumnFragments; ++j) {
        const int row = warp_row() + 8 * i + lane / 4;
        const int column = warp_column() + 8 * j + lane % 4 * 2;
        const float* pair = &sums_[i / 2][j][i % 2 * 2];
        if constexpr (kWgrad) {
          staged_sums()[column * kSumsPitch + row] = pair[0];
          staged_sums()[(column + 1) * kSumsPitch + row] = pair[1];
        } else {
          *reinterpret_cast<float2*>(staged_sums() + row * kSumsPitch + column) = {pair[0],
                                                                                   pair[1]};
        }
      }
    }
  }

  CORTADO_DEVICE void store_target_chunks() const {
    constexpr int kRowChunks = kColumns / kChunk<T>;
    constexpr int kRowStep = kThreads / kRowChunks;
    constexpr int kBatch = 4;  // rows whose old values and addends are in flight together
    static_assert(kRows % (kBatch * kRowStep) == 0);
    const int column = threadIdx.x % kRowChunks * kChunk<T>;
    if (first_column_ + column >= p_.columns) return;
    const uint32_t channel = group_ * p_.columns + first_column_ + column;
    const uint32_t rows = min(phase().pixels - first_row_line_, uint32_t{kRows});
    const TargetWriter<T, kChunk<T>> writer(operands_, channel);
#pragma unroll 1
    for (uint32_t first = threadIdx.x / kRowChunks; first < rows; first += kBatch * kRowStep) {
      typename TargetWriter<T, kChunk<T>>::Inputs inputs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Line& pixel = shared_.rows[first + i * kRowStep];
        inputs[i] = writer.fetch(pixel.other + channel, pixel.extra + channel);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t row = first + i * kRowStep;
        float values[kChunk<T>];
#pragma unroll
        for (int j = 0; j < kChunk<T>; j += 4) {
          const auto four = Vector<float, 4>::load(staged_sums(), row * kSumsPitch + column + j);
#pragma unroll
          for (int k = 0; k < 4; ++k) values[j + k] = four[k];
        }
        if (row < rows) writer.store(shared_.rows[row].other + channel, values, inputs[i]);
      }
    }
  }

  CORTADO_DEVICE void store_target_elements() const {
    const uint32_t rows = min(phase().pixels - first_row_line_, uint32_t{kRows});
    const uint32_t columns = min(p_.columns - first_column_, uint32_t{kColumns});
    // Threads follow the channels if those are innermost and many, and otherwise the pixels.
    const bool along_columns = p_.target_column_stride == 1 && columns >= 8;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < rows * columns; i += kThreads) {
      const uint32_t row = along_columns ? i / columns : i % rows;
      const uint32_t column = along_columns ? i % columns : i / rows;
      const uint32_t channel = group_ * p_.columns + first_column_ + column;
      const Line& pixel = shared_.rows[row];
      TargetWriter<T, 1>(operands_, channel)
          .store(pixel.other + channel * p_.target_column_stride,
                 pixel.extra + channel * p_.addend_column_stride,
                 staged_sums() + row * kSumsPitch + column);
    }
  }

  CORTADO_DEVICE void store_filter_tile() const {
    const int row = threadIdx.x % kRows;
    const Line tap = shared_.rows[row / kChunk<T>];
    const uint32_t channel = row % kChunk<T>;
    if (channel >= tap.extra) return;
    const uint32_t start = split_ * p_.split_stride + group_ * p_.filter_group_stride +
                           first_column_ * p_.filter_column_stride + tap.other +
                           channel * p_.map.channel_step.other;
    const uint32_t columns = min(p_.columns - first_column_, uint32_t{kColumns});
    const auto store_all = [&](auto store) {
#pragma unroll 8
      for (uint32_t column = threadIdx.x / kRows; column < columns; column += kThreads / kRows)
        store(start + column * p_.filter_column_stride, staged_sums()[column * kSumsPitch + row]);
    };
    if (operands_.filter_type == DataType::f32 && operands_.beta == 0) {  // as partial sums are
      auto* filter = static_cast<float*>(operands_.filter);
      store_all([&](uint32_t offset, float sum) { filter[offset] = operands_.alpha * sum; });
    } else {
      store_all([&](uint32_t offset, float sum) { store_filter(operands_, offset, sum); });
    }
  }

  const Parameters& p_;
  const ConvOperands& operands_;
  Shared& shared_;
  uint32_t first_column_;
  uint32_t phase_index_;
  uint32_t group_;
  uint32_t first_row_line_;
  uint32_t split_;
  uint32_t first_step_;
  uint32_t steps_;
  Line pixels_[SourceFiller::kCopies];  // of the rows that this thread copies; not in wgrad
  float sums_[kRowFragments][2 * kColumnFragments][4] = {};
};

template <class T, ConvPass kPass, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResident)
    sm80_implicit_gemm(const __grid_constant__ Parameters p,
                       const __grid_constant__ ConvOperands operands) {
#if __CUDA_ARCH__ >= 800
  Block<T, kPass, Shape>(p, operands).run();
#endif
}

#ifndef __CUDACC_RTC__
template <class T, ConvPass kPass, class... Shapes>
std::span<const Variant> instantiate() {
  static const Variant table[] = {
      {Shapes::kRows, Shapes::kColumns, Shapes::kThreads, Shapes::kResident, Shapes::kRagged,
       sizeof(typename Block<T, kPass, Shapes>::Shared), sm80_implicit_gemm<T, kPass, Shapes>,
       Shapes::kRows / Shapes::kWarpRows, Shapes::kStages}...};
  return table;
}

// Every tile that is compiled, for each type and pass.
template <class T, ConvPass kPass>
std::span<const Variant> pass_variants(size_t shared_bytes) {
  const std::span<const Variant> deep =
      instantiate<T, kPass, TileShape<128, 128, 2, 2, 2, 3>, TileShape<128, 64, 2, 2, 2, 3>,
                  TileShape<64, 64, 2, 2, 4, 3>, TileShape<128, 32, 4, 1, 3, 3>,
                  TileShape<64, 64, 2, 2, 3, 3, true>>();
  if (std::ranges::all_of(deep, [&](const Variant& v) { return v.shared_bytes <= shared_bytes; }))
    return deep;
  // RTX cards and the L4 have 100 KiB a multiprocessor. With two stages the largest tile fits that,
  // and the small ones fit it twice. 128 x 64 would still fit only once, so it keeps three.
  return instantiate<T, kPass, TileShape<128, 128, 2, 2, 1, 2>, TileShape<128, 64, 2, 2, 2, 3>,
                     TileShape<64, 64, 2, 2, 2, 2>, TileShape<128, 32, 4, 1, 2, 2>,
                     TileShape<64, 64, 2, 2, 2, 2, true>>();
}

template <class T>
std::span<const Variant> variants(ConvPass pass, size_t shared_bytes) {
  if (pass == ConvPass::fprop) return pass_variants<T, ConvPass::fprop>(shared_bytes);
  if (pass == ConvPass::dgrad) return pass_variants<T, ConvPass::dgrad>(shared_bytes);
  return pass_variants<T, ConvPass::wgrad>(shared_bytes);
}
#endif

}  // namespace cortado::conv::sm80
