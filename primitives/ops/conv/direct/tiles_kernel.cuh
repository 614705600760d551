// Depthwise convolution over channels-last images, on CUDA cores. NVRTC compiles it for each shape
// of layer, with the element type T, the Tiling kTiling and kIsFilterPass, so that which tap joins
// which two pixels, and where each lies, are constants.
//
// Tile: a block keeps one slab of channels, and goes through tiles of pixels. A thread takes two
//   channels of a few rows and columns, and so uses each value that it reads many times.
// Shared memory: two stages, each the patch of the source under a tile and the fetched images; the
//   slab's weights; what the prologue holds for each channel.
// Barriers: one for each tile. Past it, that tile's stage is complete and the other is free.
#pragma once

#include "cuda/sm80/warp.cuh"
#include "ops/conv/direct/tiling.cuh"
#include "ops/conv/target_writer.cuh"

namespace cortado::conv::direct {

using Pair = Vector<T, 2>;
using Copied = Vector<T, kTiling.vector>;

CORTADO_DEVICE void start_copy(T* to, const T* from, bool present) {
  warp::copy_async<sizeof(Copied)>(to, from, present);
}

CORTADO_DEVICE void finish_copies() {
  warp::commit_copies();
  warp::wait_for_copies<0>();
}

// The first pixel of a tile, or of its patch.
struct Corner {
  int image, row, column;

  CORTADO_DEVICE int64_t offset(ImageStrides s) const {
    return int64_t{image} * s.image + int64_t{row} * s.row + int64_t{column} * s.column;
  }
};

class TileBlock {
 public:
  CORTADO_DEVICE TileBlock(const TileParams& p, const ConvOperands& operands)
      : p_(p), operands_(operands) {
    constexpr Tiling t = kTiling;
    first_channel = blockIdx.x % t.slabs() * t.slab;
    worker = blockIdx.x / t.slabs();
    first_tap_row = blockIdx.y * t.h.taps;
    lane = threadIdx.x / (t.slab / 2);
    pair = threadIdx.x % (t.slab / 2) * 2;
    place_ = {lane / (t.h.threads * t.w.threads), lane / t.w.threads % t.h.threads,
              lane % t.w.threads};
  }

  CORTADO_DEVICE static T* stages() { return reinterpret_cast<T*>(warp::dynamic_shared_memory()); }
  CORTADO_DEVICE static Prologue::Held* held_table() {
    return reinterpret_cast<Prologue::Held*>(stages() + round_up(2 * kTiling.stage_size(), 8));
  }
  CORTADO_DEVICE static float* weights() {
    return reinterpret_cast<float*>(held_table()) +
           round_up(sizeof(Prologue::Held), 4) / 4 * kTiling.slab;
  }
  CORTADO_DEVICE bool has_channel(int in_slab) const {
    return kTiling.channels % kTiling.slab == 0 || first_channel + in_slab < kTiling.channels;
  }

  // `set_up()` runs while the first tile is in flight. Then `work(corner, stage)` gets each tile,
  // with this thread's first target.
  template <class SetUp, class Work>
  CORTADO_DEVICE void run(const SetUp& set_up, const Work& work) const {
    constexpr Tiling t = kTiling;
    wait_for_previous_kernel();
    fetch(worker, stages());
    if (Prologue::kPresent && threadIdx.x < t.slab / 2 && has_channel(pair)) {
      for (int i = pair; i < pair + 2; ++i)
        held_table()[i] = Prologue::prepare(operands_.formulas, first_channel + i);
    }
    set_up();
    __syncthreads();
#pragma unroll 1
    for (int tile = worker, stage = 0; tile < p_.tiles; tile += p_.workers, stage ^= 1) {
      T* current = stages() + stage * t.stage_size();
      finish_copies();
      if constexpr (Prologue::kPresent) apply_prologue(tile, current);
      __syncthreads();
      if (tile + p_.workers < p_.tiles)
        fetch(tile + p_.workers, stages() + (stage ^ 1) * t.stage_size());
      const Corner corner = corner_of(tile);
      const Corner own = {corner.image + place_.image, corner.row + place_.row * t.h.targets,
                          corner.column + place_.column * t.w.targets};
      if (own.image < p_.batch && own.row < t.h.target_size && own.column < t.w.target_size &&
          has_channel(pair)) {
        work(own, current);
      }
    }
    __syncthreads();  // the stages are free for merging sums
  }

  // Calls term(row, column, tap, source) for each product that this thread's targets take.
  template <class Term>
  CORTADO_DEVICE void for_each_product(const T* stage, const Term& term) const {
    constexpr TileAxis h = kTiling.h, w = kTiling.w;
    constexpr int kSlab = kTiling.slab;
    const T* window = stage + pair +
                      ((place_.image * h.patch() + place_.row * h.step()) * w.patch() +
                       place_.column * w.step()) *
                          kSlab;
#pragma unroll
    for (int y = 0; y < h.sources(); ++y) {
#pragma unroll
      for (int x = 0; x < w.sources(); ++x) {
        const Pair source = Pair::load(window + (y * w.patch() + x) * kSlab, 0);
        const float2 values = {source[0], source[1]};
#pragma unroll
        for (int i = 0; i < h.targets; ++i) {
#pragma unroll
          for (int j = 0; j < w.targets; ++j) {
            if (h.tap(i, y) >= 0 && w.tap(j, x) >= 0)
              term(i, j, h.tap(i, y) * w.taps + w.tap(j, x), values);
          }
        }
      }
    }
  }

  // A fetched image's values at one of this thread's targets.
  CORTADO_DEVICE Pair fetched(const T* stage, int image, int i, int j) const {
    constexpr Tiling t = kTiling;
    const int first = (place_.image * t.h.tile() + place_.row * t.h.targets) * t.w.tile() +
                      place_.column * t.w.targets;
    return Pair::load(stage + (first * t.slab + pair) +
                          (t.patch_size() + image * t.tile_size() + (i * t.w.tile() + j) * t.slab),
                      0);
  }

  int first_channel;
  int worker;
  int first_tap_row;
  int lane;  // threads of one lane take the same pixels
  int pair;  // this thread's first channel in the slab

 private:
  CORTADO_DEVICE static Corner corner_of(unsigned tile) {
    constexpr Tiling t = kTiling;
    constexpr unsigned kAcross = t.w.tiles(), kDown = t.h.tiles();
    return {static_cast<int>(tile / (kAcross * kDown)) * t.images,
            static_cast<int>(tile / kAcross % kDown) * t.h.tile(),
            static_cast<int>(tile % kAcross) * t.w.tile()};
  }
  CORTADO_DEVICE Corner patch_of(unsigned tile) const {
    constexpr TileAxis h = kTiling.h, w = kTiling.w;
    const Corner at = corner_of(tile);
    return {at.image, at.row / h.targets * h.step() + h.first_source() + first_tap_row * h.dilation,
            at.column / w.targets * w.step() + w.first_source()};
  }

  // Visits each vector that this thread copies, all of the same channels, with its place in the
  // box, its offset from the corner, and whether the image has that pixel. The first two each come
  // as the thread's part and a constant.
  template <int kHeight, int kWidth, class Visit>
  CORTADO_DEVICE void sweep(Corner corner, int height, int width, ImageStrides strides,
                            const Visit& visit) const {
    constexpr Tiling t = kTiling;
    constexpr Sweep kSweep(kHeight, kWidth, t.copied_pixels());
    const int pixel = threadIdx.x / (t.slab / t.vector);
    const int y = pixel / kSweep.columns, x = pixel % kSweep.columns;
    if (y >= kSweep.rows) return;
    const int place = (y * kWidth + x) * t.slab + copied_channel();
    const int offset = y * strides.row + x * strides.column + first_channel + copied_channel();
#pragma unroll
    for (int n = 0; n < t.images; ++n) {
      const bool exists = has_channel(copied_channel()) && (n == 0 || corner.image + n < p_.batch);
#pragma unroll
      for (int dx = 0; dx < kWidth; dx += kSweep.columns) {
#pragma unroll
        for (int dy = 0; dy < kHeight; dy += kSweep.rows) {
          if (dx + kSweep.columns > kWidth && x + dx >= kWidth) continue;
          if (dy + kSweep.rows > kHeight && y + dy >= kHeight) continue;
          visit(
              place, ((n * kHeight + dy) * kWidth + dx) * t.slab, offset,
              int64_t{n} * strides.image + dy * strides.row + dx * strides.column,
              exists & within(corner.row + y + dy, height) & within(corner.column + x + dx, width));
        }
      }
    }
  }
  CORTADO_DEVICE static int copied_channel() {
    return threadIdx.x % (kTiling.slab / kTiling.vector) * kTiling.vector;
  }

  template <int kHeight, int kWidth>
  CORTADO_DEVICE void copy_box(T* to, const void* image, Corner corner, int height, int width,
                               ImageStrides strides) const {
    const T* from = static_cast<const T*>(image) + corner.offset(strides);
    sweep<kHeight, kWidth>(corner, height, width, strides,
                           [&](int place, int further, int offset, int64_t beyond, bool inside) {
                             start_copy(to + place + further, from + offset + beyond, inside);
                           });
  }

  // What lies outside an image becomes zero.
  CORTADO_DEVICE void fetch(int tile, T* stage) const {
    constexpr Tiling t = kTiling;
    copy_box<t.h.patch(), t.w.patch()>(stage, operands_.source, patch_of(tile), t.h.source_size,
                                       t.w.source_size, t.source);
#pragma unroll
    for (int i = 0; i != t.fetched; ++i) {
      const void* blended =
          kIsFilterPass || operands_.beta != 0 ? operands_.target : operands_.addend;
      const int own = i - (kIsFilterPass || t.adds ? 1 : 0);
      copy_box<t.h.tile(), t.w.tile()>(stage + t.patch_size() + i * t.tile_size(),
                                       own < 0 ? blended : operands_.formulas.images[max(own, 0)],
                                       corner_of(tile), t.h.target_size, t.w.target_size,
                                       t.fetched_strides[i]);
    }
  }

  // A thread rewrites the vectors that it copied itself, so this needs no barrier of its own.
  CORTADO_DEVICE void apply_prologue(int tile, T* stage) const {
    constexpr Tiling t = kTiling;
    Prologue::Held held[t.vector];
#pragma unroll
    for (int e = 0; e < t.vector; ++e) held[e] = held_table()[copied_channel() + e];
    sweep<t.h.patch(), t.w.patch()>(
        patch_of(tile), t.h.source_size, t.w.source_size, t.source,
        [&](int place, int further, int /*offset*/, int64_t /*beyond*/, bool inside) {
          if (!inside) return;
          const Copied raw = Copied::load(stage + place + further, 0);
          float values[kTiling.vector];
#pragma unroll
          for (int e = 0; e < kTiling.vector; ++e) {
            const float x = raw[e];
            Prologue::evaluate(held[e], &x, values + e);
          }
          Copied::pack(values).store(stage + place + further, 0);
        });
  }

  const TileParams& p_;
  const ConvOperands& operands_;
  Corner place_;  // of this thread's lane in the tile, counting threads
};

// A thread's two sums for each of its channels: the statistics, or the epilogue's. The statistics
// are taken about the thread's first value, so a large mean costs no precision.
struct ChannelSums {
  float first[2] = {};
  float second[2] = {};
  float shift[2] = {};
  int count = 0;

  // Adds the lanes' sums in order, and leaves them in the block's row (channel_sums.hpp).
  CORTADO_DEVICE void finish(const TileBlock& block, double2* rows) const {
    constexpr Tiling t = kTiling;
    auto* all = reinterpret_cast<double2*>(block.stages());
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const double sum = first[e], moved = static_cast<double>(count) * shift[e];
      all[block.lane * t.slab + block.pair + e] = {sum + moved,
                                                   second[e] + shift[e] * (2 * sum + moved)};
    }
    __syncthreads();
    for (int c = threadIdx.x; c < t.slab && block.has_channel(c); c += t.threads()) {
      double2 total = {};
      for (int lane = 0; lane < t.lanes(); ++lane)
        total = {total.x + all[lane * t.slab + c].x, total.y + all[lane * t.slab + c].y};
      rows[block.worker * t.channels + block.first_channel + c] = total;
    }
  }
};

// The forward pass and the data gradient.
CORTADO_DEVICE void convolve_tiles(const TileParams& p, const ConvOperands& operands) {
  constexpr Tiling t = kTiling;
  constexpr int kTaps = t.h.taps * t.w.taps;
  const TileBlock block(p, operands);
  const int channel = block.first_channel + block.pair;
  float2 bias = {};
  Epilogue::Held held[2];
  ChannelSums totals;
  const auto set_up = [&] {
    if (!block.has_channel(block.pair)) return;
#pragma unroll 4
    for (int tap = block.lane; tap < kTaps; tap += kTiling.lanes()) {
      const T* from =
          static_cast<const T*>(operands.filter) + channel * p.filter_channel +
          (p.first_tap + tap / kTiling.w.taps * p.tap_row + tap % kTiling.w.taps * p.tap_column);
      *reinterpret_cast<float2*>(block.weights() + tap * kTiling.slab + block.pair) = {
          operands.alpha * from[0], operands.alpha * from[p.filter_channel]};
    }
    if (operands.bias != nullptr) {
      bias = {operands.bias[channel * operands.bias_stride],
              operands.bias[(channel + 1) * operands.bias_stride]};
    }
    prepare_channels<Epilogue>(held, operands.formulas, channel);
  };

  block.run(set_up, [&](Corner own, const T* stage) {
    constexpr Tiling t = kTiling;
    float2 sums[t.h.targets][t.w.targets];
#pragma unroll
    for (int i = 0; i < t.h.targets * t.w.targets; ++i)
      sums[i / t.w.targets][i % t.w.targets] = bias;
    const auto* weights = reinterpret_cast<const float2*>(block.weights() + block.pair);
    block.for_each_product(stage, [&](int i, int j, int tap, float2 source) {
      const float2 weight = weights[tap * (kTiling.slab / 2)];
      sums[i][j] = {fmaf(source.x, weight.x, sums[i][j].x), fmaf(source.y, weight.y, sums[i][j].y)};
    });

    T* to[1 + Epilogue::kOutputs];
#pragma unroll
    for (int k = 0; k <= Epilogue::kOutputs; ++k) {
      to[k] = static_cast<T*>(output_of(operands, k)) + channel +
              own.offset(k == 0 ? t.target : t.outputs[max(k - 1, 0)]);
    }
#pragma unroll
    for (int target = 0; target < t.h.targets * t.w.targets; ++target) {
      const int i = target / t.w.targets, j = target % t.w.targets;
      if (t.h.target_size % t.h.targets != 0 && own.row + i >= t.h.target_size) continue;
      if (t.w.target_size % t.w.targets != 0 && own.column + j >= t.w.target_size) continue;
      float values[2] = {sums[i][j].x, sums[i][j].y};
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        if (t.adds)
          values[e] += (operands.beta != 0 ? operands.beta : 1) * block.fetched(stage, 0, i, j)[e];
        values[e] = activate(t.activation, values[e]);
      }
      Pair result = Pair::pack(values);
      EpilogueRun<2> run;
#pragma unroll
      for (int k = 0; k <= Epilogue::kImages; ++k) {
        const Pair input = k == 0 ? result : block.fetched(stage, k - (t.adds ? 0 : 1), i, j);
        run.x[k][0] = input[0];
        run.x[k][1] = input[1];
      }
      run.evaluate(held);
      if (!Epilogue::kKeepsResult) result = Pair::pack(run.y[0]);
#pragma unroll
      for (int k = 0; k <= Epilogue::kOutputs; ++k) {
        const ImageStrides strides = k == 0 ? t.target : t.outputs[max(k - 1, 0)];
        (k == 0 ? result : Pair::pack(run.y[k]))
            .store(to[k] + (i * strides.row + j * strides.column), 0);
      }
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        if constexpr (t.sums) {
          if (target == 0 && totals.count == 0) totals.shift[e] = result[e];
          const float centred = result[e] - totals.shift[e];
          totals.first[e] += centred;
          totals.second[e] = fmaf(centred, centred, totals.second[e]);
        }
#pragma unroll
        for (int k = 0; k != Epilogue::kSums; ++k)
          (k == 0 ? totals.first : totals.second)[e] += run.y[run.kFirstSum + k][e];
      }
      if (t.sums) ++totals.count;
    }
  });
  if constexpr (t.sums || Epilogue::kSums > 0)
    totals.finish(block, static_cast<double2*>(operands.workspace));
}

// The weight gradient. A block sums its tiles for some rows of the filter, and then its lanes' sums
// in order, a row at a time.
CORTADO_DEVICE void correlate_tiles(const TileParams& p, const ConvOperands& operands) {
  constexpr Tiling t = kTiling;
  const TileBlock block(p, operands);
  float2 sums[t.h.taps * t.w.taps] = {};
  ChannelSums totals;
  block.run([] {},
            [&](Corner /*own*/, const T* stage) {
              block.for_each_product(stage, [&](int i, int j, int tap, float2 x) {
                const Pair dy = block.fetched(stage, 0, i, j);
                sums[tap] = {fmaf(x.x, dy[0], sums[tap].x), fmaf(x.y, dy[1], sums[tap].y)};
                if (!kTiling.sums || tap != 0) return;
                totals.first[0] += dy[0];
                totals.first[1] += dy[1];
              });
            });

  auto* all = reinterpret_cast<float*>(block.stages());
  constexpr int kRowSize = t.w.taps * t.slab;
#pragma unroll
  for (int r = 0; r < t.h.taps; ++r) {
    if (block.first_tap_row + r >= p.filter_height) break;
#pragma unroll
    for (int s = 0; s < t.w.taps; ++s) {
      *reinterpret_cast<float2*>(all + block.lane * kRowSize + s * t.slab + block.pair) =
          sums[r * t.w.taps + s];
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < kRowSize; i += t.threads()) {
      if (!block.has_channel(i % t.slab)) continue;
      float sum = 0;
      for (int lane = 0; lane < t.lanes(); ++lane) sum += all[lane * kRowSize + i];
      store_filter(operands,
                   block.worker * p.split_stride +
                       (block.first_channel + i % t.slab) * p.filter_channel + p.first_tap +
                       (block.first_tap_row + r) * p.tap_row + i / t.slab * p.tap_column,
                   sum);
    }
    __syncthreads();
  }
  if (t.sums && blockIdx.y == 0)
    totals.finish(block,
                  static_cast<double2*>(operands.workspace) + p.sums_offset / sizeof(double2));
}

__global__ void __launch_bounds__(kTiling.threads(), kTiling.resident)
    depthwise_tiles(const __grid_constant__ TileParams p,
                    const __grid_constant__ ConvOperands operands) {
  if constexpr (kIsFilterPass) {
    correlate_tiles(p, operands);
  } else {
    convolve_tiles(p, operands);
  }
}

}  // namespace cortado::conv::direct
