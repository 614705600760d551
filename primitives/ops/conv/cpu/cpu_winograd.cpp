// Each thread takes a block of tiles. It transforms their inputs once, and then for each panel of
// output channels runs (m + 2)^2 matrix products and transforms their sums back.
#include <utility>

#include "ops/conv/cpu/results.hpp"
#include "ops/conv/cpu/winograd.hpp"

namespace cortado::conv::cpu {
namespace {

// A block's inputs and sums should share the L2 cache, but the filter is fetched for each block.
constexpr int64_t kBlockFloats = 128 << 10;
constexpr int64_t kFewestBlockTiles = 4 * kBlockRows;
constexpr int64_t kMostBlockTiles = 16 * kBlockRows;

// Deals the tiles into blocks of about one size.
struct Blocks {
  Blocks(const ImplicitGemm& gemm, const Panels& panels, int64_t tile) : tiles(gemm.shape, tile) {
    const int64_t fitting = kBlockFloats / (tiles.places * (gemm.channels + panels.width));
    // A filter that the cache cannot hold is worth more tiles.
    const int64_t most =
        std::clamp(std::max(fitting, gemm.columns / 6), kFewestBlockTiles, kMostBlockTiles);
    size = round_up(ceil_div(tiles.count, ceil_div(tiles.count, most)), int64_t{kBlockRows});
    count = ceil_div(tiles.count, size);
  }

  Tiles tiles;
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
        tiles_(blocks.tiles),
        input_pitch_(place_pitch(blocks.size * (gemm.channels + kLineFloats))),
        sums_pitch_(place_pitch(blocks.size * panels.width)),
        inputs_(tiles_.places * input_pitch_, false),
        sums_(tiles_.places * sums_pitch_, false),
        zeros_(gemm.channels),
        row_offsets_(blocks.size),
        channel_offsets_(gemm.channels),
        writer_(gemm, operands, panels.kernels) {
    for (int64_t i = 0; i < gemm.channels; ++i) channel_offsets_[i] = i;
  }

  void run(int64_t item) {
    const int64_t first = item / panels_.count() * blocks_.size;
    const int64_t count = std::min(blocks_.size, tiles_.count - first);
    if (std::exchange(loaded_, first) != first) load(first, count);
    const int64_t panel = item % panels_.count();
    const int64_t column = panel * panels_.width;
    const int64_t columns = std::min(panels_.width, gemm_.columns - column);
    multiply(panel, count, columns);
    for (int64_t i = 0; i < count; ++i) store(first, i, column, columns);
  }

 private:
  void load(int64_t first, int64_t count) {
    // Rows past the last tile read the first one's values again.
    std::ranges::fill(row_offsets_, 0);
    for (int64_t i = 0; i < count; ++i) {
      row_offsets_[i] = i * (gemm_.channels + kLineFloats);
      tiles_.transform_input(gemm_, operands_.source, first + i, zeros_.data(),
                             inputs_.data() + row_offsets_[i], input_pitch_);
    }
  }

  void multiply(int64_t panel, int64_t count, int64_t columns) {
    const int64_t floats = gemm_.channels * panels_.width;
    const float* filter =
        static_cast<const float*>(operands_.filter) + panel * tiles_.places * floats;
    for (int64_t place = 0; place < tiles_.places; ++place) {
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
    alignas(64) std::array<float, kLargestTile * kLargestTile * kMaxPanelVectors * kLineFloats>
        outputs;
    tiles_.transform(
        Transform::output,
        spaced_square(sums_.data() + i * panels_.width, sums_pitch_, tiles_.places, panels_.width),
        columns, outputs.data(), panels_.width);

    const auto [n, top, left] = tiles_.corner(first + i);
    std::array<int64_t, kLargestTile> target_offsets, addend_offsets;
    const int64_t length = std::min(tiles_.side, gemm_.shape.output[2] - left);
    for (int64_t h = top; h < std::min(top + tiles_.side, gemm_.shape.output[1]); ++h) {
      for (int64_t w = 0; w < length; ++w) {
        target_offsets[w] = Corner{n, h, left + w}.offset(gemm_.target);
        addend_offsets[w] = Corner{n, h, left + w}.offset(gemm_.addend);
      }
      writer_.write(outputs.data() + (h - top) * tiles_.side * panels_.width, panels_.width, length,
                    {column, column + columns}, target_offsets.data(), addend_offsets.data());
    }
  }

  const ImplicitGemm& gemm_;
  const ConvOperands& operands_;
  const Panels& panels_;
  const Blocks& blocks_;
  const Tiles& tiles_;
  int64_t input_pitch_;
  int64_t sums_pitch_;
  Floats inputs_;  // [place][tile][channel]
  Floats sums_;    // [place][tile][column]
  Floats zeros_;
  std::vector<int64_t> row_offsets_;
  std::vector<int64_t> channel_offsets_;
  ImageWriter writer_;
  int64_t loaded_ = -1;  // the first tile that `inputs_` holds
};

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
         task.w.type == DataType::f32 && !shape.unshared;
}

void pack_for_winograd(const ImplicitGemm& gemm, const Panels& panels, const float* w, int64_t tile,
                       float* packed) {
  const Phase phase = gemm.phase(0);
  const Tiles tiles(gemm.shape, tile);
  // A piece is 16 channels of one panel.
  const int64_t pieces = gemm.channels / kLineFloats, floats = kLineFloats * panels.width;
  const int64_t pitch = place_pitch(floats);
  const bool streamed = outgrows_caches(panels.count() * tiles.places * pieces * floats);
  parallel_for(panels.count() * pieces, 2, [&](int64_t first, int64_t end) {
    const Floats taps(kWinogradTaps * pitch), places(tiles.places * pitch, false);
    const StreamingStores streaming;
    for (int64_t index = first; index < end; ++index) {
      const int64_t panel = index / pieces, piece = index % pieces;
      const int64_t column = panel * panels.width;
      for (int64_t tap = 0; tap < kWinogradTaps; ++tap) {
        const int64_t offset = column * gemm.filter_column_stride +
                               piece * kLineFloats * gemm.filter_channel_stride +
                               filter_tap_offset(phase, tap);
        copy_matrix(
            {DataType::f32, w, offset, gemm.filter_channel_stride, gemm.filter_column_stride},
            kLineFloats, std::min(panels.width, gemm.columns - column), taps.data() + tap * pitch,
            panels.width);
      }
      tiles.transform(Transform::filter, spaced_square(taps.data(), pitch, kWinogradTaps, 0),
                      floats, places.data(), pitch);
      for (int64_t place = 0; place < tiles.places; ++place) {
        float* to = packed + ((panel * tiles.places + place) * pieces + piece) * floats;
        if (streamed) {
          streaming.copy(places.data() + place * pitch, floats, to);
        } else {
          std::copy_n(places.data() + place * pitch, floats, to);
        }
      }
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
