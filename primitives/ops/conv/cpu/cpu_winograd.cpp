// Each thread takes a block of tiles. It transforms their inputs once, and then for each panel of
// output channels runs (m + 2)^2 matrix products and transforms their sums back.
#include "ops/conv/cpu/vector_loops.hpp"
#include "ops/conv/cpu/winograd.hpp"

namespace cortado::conv::cpu {
namespace {

using Line = VectorOf<kLineFloats>::Type;  // the channels that are transformed at once

// The method multiplies two polynomials by their values at m + 1 points and at infinity. For m = 4
// the usual points, +-1 and +-2, would round about three times worse than these.
template <int kTile>
struct Transforms {
  static constexpr int kSide = kTile + 2;
  double filter[kSide][3] = {};
  float input[kSide][kSide] = {};
  float output[kTile][kSide] = {};

  constexpr Transforms() {
    constexpr double kNear = kTile == 2 ? 1 : 0.625;
    constexpr double kPoints[] = {0, kNear, -kNear, 1.5, -1.5};
    constexpr int kInfinity = kSide - 1;
    for (int i = 0; i < kSide; ++i) {
      // The polynomial that is 0 at every other point, and its value at this one.
      double terms[kSide] = {1};
      double value = 1;
      for (int other = 0; other < kInfinity; ++other) {
        if (other == i) continue;
        for (int j = kSide - 1; j >= 0; --j)
          terms[j] = (j > 0 ? terms[j - 1] : 0) - kPoints[other] * terms[j];
        if (i != kInfinity) value *= kPoints[i] - kPoints[other];
      }
      for (int j = 0; j < kSide; ++j) input[i][j] = static_cast<float>(terms[j]);
      double power = 1;
      for (int j = 0; i != kInfinity && j < kSide; power *= kPoints[i], ++j) {
        if (j < 3) filter[i][j] = power / value;
        if (j < kTile) output[j][i] = static_cast<float>(power);
      }
    }
    filter[kInfinity][2] = 1;
    output[kTile - 1][kInfinity] = 1;
  }
};

template <int kTile>
constexpr Transforms<kTile> kTransforms;

// to(i) = the sum over j of matrix[i][j] * from(j). The matrix is constant, so its zeros cost
// nothing.
template <int kRows, int kColumns, class From, class To>
[[gnu::always_inline]] inline void transform(const float (&matrix)[kRows][kColumns], From from,
                                             To to) {
  Line values[kColumns];
#pragma GCC unroll 6
  for (int j = 0; j < kColumns; ++j) values[j] = *reinterpret_cast<const Line*>(from(j));
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    Line sum = -Line{};  // adding to -0 changes nothing, and the compiler knows it
#pragma GCC unroll 6
    for (int j = 0; j < kColumns; ++j) {
      if (matrix[i][j] != 0) sum += matrix[i][j] * values[j];
    }
    *reinterpret_cast<Line*>(to(i)) = sum;
  }
}

// The same down the columns of a square and then along its rows, for each of `count` channels.
// Place i of the square is at from[i] and at to + i * pitch.
template <int kRows, int kSide>
[[gnu::always_inline]] inline void transform_square(const float (&matrix)[kRows][kSide],
                                                    const float* const* from, int64_t count,
                                                    float* to, int64_t pitch) {
  for (int64_t channel = 0; channel < count; channel += kLineFloats) {
    alignas(64) float half[kRows][kSide][kLineFloats];
    for (int column = 0; column < kSide; ++column) {
      transform(
          matrix, [&](int j) { return from[j * kSide + column] + channel; },
          [&](int i) { return half[i][column]; });
    }
    for (int row = 0; row < kRows; ++row) {
      transform(
          matrix, [&](int j) { return half[row][j]; },
          [&](int i) { return to + (row * kRows + i) * pitch + channel; });
    }
  }
}

CORTADO_VECTORIZED void transform_input(int64_t tile, const float* const* from, int64_t count,
                                        float* to, int64_t pitch) {
  if (tile == 2) return transform_square(kTransforms<2>.input, from, count, to, pitch);
  transform_square(kTransforms<4>.input, from, count, to, pitch);
}

CORTADO_VECTORIZED void transform_output(int64_t tile, const float* const* from, int64_t count,
                                         float* to, int64_t pitch) {
  if (tile == 2) return transform_square(kTransforms<2>.output, from, count, to, pitch);
  transform_square(kTransforms<4>.output, from, count, to, pitch);
}

constexpr int64_t kMostPlaces = 36;  // in a transformed tile
// A block's inputs and sums should share the L2 cache, but the filter is fetched for each block.
constexpr int64_t kBlockFloats = 128 << 10;
constexpr int64_t kFewestBlockTiles = 4 * kBlockRows;
constexpr int64_t kMostBlockTiles = 16 * kBlockRows;

// Deals the tiles into blocks of about one size.
struct Blocks {
  Blocks(const ImplicitGemm& gemm, const Panels& panels, int64_t tile)
      : tile(tile), places((tile + 2) * (tile + 2)), tiles(winograd_tiles(gemm.shape, tile)) {
    const int64_t fitting = kBlockFloats / (places * (gemm.channels + panels.width));
    // A filter that the cache cannot hold is worth more tiles.
    const int64_t most =
        std::clamp(std::max(fitting, gemm.columns / 6), kFewestBlockTiles, kMostBlockTiles);
    size = round_up(ceil_div(tiles, ceil_div(tiles, most)), int64_t{kBlockRows});
    count = ceil_div(tiles, size);
  }

  int64_t tile;
  int64_t places;
  int64_t tiles;
  int64_t size;
  int64_t count;
};

class TileWorker {
 public:
  TileWorker(const ImplicitGemm& gemm, const ConvOperands& operands, const Panels& panels,
             const Blocks& blocks)
      : gemm_(gemm),
        operands_(operands),
        panels_(panels),
        blocks_(blocks),
        // An odd number of cache lines, so that the places of a tile fall into different sets.
        input_pitch_((blocks.size * (gemm.channels + kLineFloats)) | kLineFloats),
        sums_pitch_((blocks.size * panels.width) | kLineFloats),
        inputs_(blocks.places * input_pitch_, false),
        sums_(blocks.places * sums_pitch_, false),
        zeros_(gemm.channels),
        row_offsets_(blocks.size),
        channel_offsets_(gemm.channels) {
    for (int64_t i = 0; i < gemm.channels; ++i) channel_offsets_[i] = i;
  }

  void run(int64_t item) {
    const int64_t first = item / panels_.count() * blocks_.size;
    const int64_t count = std::min(blocks_.size, blocks_.tiles - first);
    if (std::exchange(loaded_, first) != first) load(first, count);
    const int64_t panel = item % panels_.count();
    const int64_t column = panel * panels_.width;
    const int64_t columns = std::min(panels_.width, gemm_.columns - column);
    multiply(panel, count, columns);
    for (int64_t i = 0; i < count; ++i) store(first, i, column, columns);
  }

 private:
  struct Corner {
    int64_t n, h, w;
  };

  Corner corner_of(int64_t index) const {
    const int64_t down = ceil_div(gemm_.shape.output[1], blocks_.tile);
    const int64_t across = ceil_div(gemm_.shape.output[2], blocks_.tile);
    return {index / across / down, index / across % down * blocks_.tile,
            index % across * blocks_.tile};
  }

  static int64_t offset_in(const ConvStrides& strides, int64_t n, int64_t h, int64_t w) {
    return n * strides.outer + h * strides.spatial[1] + w * strides.spatial[2];
  }

  void load(int64_t first, int64_t count) {
    const ConvShape& shape = gemm_.shape;
    const auto* source = static_cast<const float*>(operands_.source);
    // Rows past the last tile read the first one's values again.
    std::ranges::fill(row_offsets_, 0);
    for (int64_t i = 0; i < count; ++i) {
      const Corner corner = corner_of(first + i);
      const int64_t top = corner.h - shape.pad[1], left = corner.w - shape.pad[2];
      std::array<const float*, kMostPlaces> pixels;
      const float** next = pixels.data();
      for (int64_t h = top; h < top + blocks_.tile + 2; ++h) {
        for (int64_t w = left; w < left + blocks_.tile + 2; ++w) {
          const bool inside = h >= 0 && h < shape.input[1] && w >= 0 && w < shape.input[2];
          *next++ = inside ? source + offset_in(gemm_.source, corner.n, h, w) : zeros_.data();
        }
      }
      row_offsets_[i] = i * (gemm_.channels + kLineFloats);
      transform_input(blocks_.tile, pixels.data(), gemm_.channels, inputs_.data() + row_offsets_[i],
                      input_pitch_);
    }
  }

  void multiply(int64_t panel, int64_t count, int64_t columns) {
    const int64_t floats = gemm_.channels * panels_.width;
    const float* filter =
        static_cast<const float*>(operands_.filter) + panel * blocks_.places * floats;
    for (int64_t place = 0; place < blocks_.places; ++place) {
      panels_.multiply({.a = inputs_.data() + place * input_pitch_,
                        .row_offsets = row_offsets_.data(),
                        .rows = count,
                        .depth_offsets = channel_offsets_.data(),
                        .depth = {0, gemm_.channels},
                        .b = filter + place * floats,
                        .b_pitch = panels_.width,
                        .c = sums_.data() + place * sums_pitch_,
                        .c_pitch = panels_.width,
                        .next_b = filter + (place + 1) * floats},
                       columns, floats, panels_.filter_piece());
    }
  }

  void store(int64_t first, int64_t i, int64_t column, int64_t columns) {
    std::array<const float*, kMostPlaces> sums;
    for (int64_t place = 0; place < blocks_.places; ++place)
      sums[place] = sums_.data() + place * sums_pitch_ + i * panels_.width;
    alignas(64) std::array<float, 16 * kMaxPanelVectors * kLineFloats> outputs;
    transform_output(blocks_.tile, sums.data(), columns, outputs.data(), panels_.width);

    const auto [n, top, left] = corner_of(first + i);
    std::array<int64_t, 4> target_offsets, addend_offsets;
    const int64_t length = std::min(blocks_.tile, gemm_.shape.output[2] - left);
    for (int64_t h = top; h < std::min(top + blocks_.tile, gemm_.shape.output[1]); ++h) {
      for (int64_t w = 0; w < length; ++w) {
        target_offsets[w] = offset_in(gemm_.target, n, h, left + w) + column;
        addend_offsets[w] = offset_in(gemm_.addend, n, h, left + w) + column;
      }
      panels_.kernels.blend({.sums = outputs.data() + (h - top) * blocks_.tile * panels_.width,
                             .pitch = panels_.width,
                             .rows = length,
                             .columns = columns,
                             .out = static_cast<float*>(operands_.target),
                             .out_offsets = target_offsets.data(),
                             .addend = static_cast<const float*>(operands_.addend),
                             .addend_offsets = addend_offsets.data(),
                             .bias = operands_.bias == nullptr ? nullptr : operands_.bias + column,
                             .alpha = operands_.alpha,
                             .beta = operands_.beta,
                             .activation = operands_.activation});
    }
  }

  const ImplicitGemm& gemm_;
  const ConvOperands& operands_;
  const Panels& panels_;
  const Blocks& blocks_;
  int64_t input_pitch_;
  int64_t sums_pitch_;
  Floats inputs_;  // [place][tile][channel]
  Floats sums_;    // [place][tile][column]
  Floats zeros_;
  std::vector<int64_t> row_offsets_;
  std::vector<int64_t> channel_offsets_;
  int64_t loaded_ = -1;  // the first tile that `inputs_` holds
};

// One channel of one panel. `taps` is [3][3][width], and `to` has the places `pitch` apart.
template <int kTile>
void transform_filter(const float* taps, int64_t width, float* to, int64_t pitch) {
  const auto& matrix = kTransforms<kTile>.filter;
  for (const auto& down : matrix) {
    double half[3][kMaxPanelVectors * kLineFloats];
    for (int s = 0; s < 3; ++s) {
      for (int64_t i = 0; i < width; ++i) {
        half[s][i] = down[0] * taps[s * width + i] + down[1] * taps[(3 + s) * width + i] +
                     down[2] * taps[(6 + s) * width + i];
      }
    }
    for (const auto& across : matrix) {
      for (int64_t i = 0; i < width; ++i)
        to[i] = static_cast<float>(across[0] * half[0][i] + across[1] * half[1][i] +
                                   across[2] * half[2][i]);
      to += pitch;
    }
  }
}

}  // namespace

bool suits_winograd(const ConvTask& task, const Panels& panels) {
  const ConvShape& shape = task.shape;
  for (const int axis : {1, 2}) {
    if (shape.filter[axis] != 3 || shape.stride[axis] != 1 || shape.dilation[axis] != 1)
      return false;
  }
  const auto channels_last = [](const Tensor& image) {
    return !image || (image.type == DataType::f32 && image.strides[1] == 1 &&
                      image.sizes[1] % kLineFloats == 0);
  };
  return shape.axes == 2 && shape.groups == 1 && panels.width % kLineFloats == 0 &&
         channels_last(task.x) && channels_last(task.y) && channels_last(task.addend) &&
         (!task.bias || task.bias.is_packed());
}

void pack_for_winograd(const ImplicitGemm& gemm, const Panels& panels, const float* w, int64_t tile,
                       float* packed) {
  const Phase phase = gemm.phase(0);
  const int64_t pitch = gemm.channels * panels.width;
  parallel_for(panels.count() * gemm.channels, 64, [&](int64_t first, int64_t end) {
    for (int64_t index = first; index < end; ++index) {
      const int64_t panel = index / gemm.channels, channel = index % gemm.channels;
      const int64_t column = panel * panels.width;
      std::array<float, 9 * kMaxPanelVectors * kLineFloats> taps = {};
      for (int64_t tap = 0; tap < 9; ++tap) {
        const int64_t offset = column * gemm.filter_column_stride +
                               channel * gemm.filter_channel_stride + filter_tap_offset(phase, tap);
        copy_matrix({DataType::f32, w, offset, 0, gemm.filter_column_stride}, 1,
                    std::min(panels.width, gemm.columns - column), &taps[tap * panels.width], 0);
      }
      float* to = packed + panel * (tile + 2) * (tile + 2) * pitch + channel * panels.width;
      (tile == 2 ? transform_filter<2> : transform_filter<4>)(taps.data(), panels.width, to, pitch);
    }
  });
}

void run_winograd(const ImplicitGemm& gemm, const ConvOperands& operands, const Kernels& kernels,
                  int64_t tile) {
  const Panels panels(gemm, kernels);
  const Blocks blocks(gemm, panels, tile);
  share_items(blocks.count * panels.count(),
              [&] { return TileWorker(gemm, operands, panels, blocks); });
}

}  // namespace cortado::conv::cpu
