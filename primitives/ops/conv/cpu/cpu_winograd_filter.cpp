// The weight gradient by Winograd's method. The tiles go by in rounds. In each, the threads
// transform x and dy, and then add one matrix product to the sums of each place and panel. Last,
// the sums are transformed into the filter. No bit depends on the number of threads.
#include "ops/conv/cpu/results.hpp"
#include "ops/conv/cpu/winograd.hpp"

namespace cortado::conv::cpu {
namespace {

// The three arrays of the workspace, each with the places outermost.
struct Rounds {
  Rounds(const ImplicitGemm& gemm, const Panels& panels, int64_t tile)
      : tiles(gemm.shape, tile),
        // Every round reads and writes all sums, so a larger filter is worth longer rounds.
        size(ceil_div(tiles.count,
                      ceil_div(tiles.count, std::clamp<int64_t>(gemm.channels, 64, 256)))),
        input_row(gemm.channels + kLineFloats),
        input_pitch(place_pitch(size * input_row)),
        gradient_pitch(place_pitch(panels.count() * size * panels.width)),
        sums_pitch(place_pitch(panels.count() * gemm.channels * panels.width)) {}

  Tiles tiles;
  int64_t size;  // in tiles
  int64_t input_row;
  int64_t input_pitch;     // [tile][channel]
  int64_t gradient_pitch;  // [panel][tile][column]
  int64_t sums_pitch;      // [panel][channel][column]
};

class FilterRounds : Rounds {
 public:
  FilterRounds(const ImplicitGemm& gemm, const ConvOperands& operands, const Panels& panels,
               int64_t tile)
      : Rounds(gemm, panels, tile),
        gemm_(gemm),
        operands_(operands),
        panels_(panels),
        inputs_(static_cast<float*>(operands.workspace)),
        gradients_(inputs_ + tiles.places * input_pitch),
        sums_(gradients_ + tiles.places * gradient_pitch),
        zeros_(std::max(gemm.channels, panels.width)),
        channel_offsets_(gemm.channels),
        tile_offsets_(size) {
    for (int64_t i = 0; i < gemm.channels; ++i) channel_offsets_[i] = i;
    for (int64_t i = 0; i < size; ++i) tile_offsets_[i] = i * input_row;
  }

  void run() const {
    for (int64_t first = 0; first < tiles.count; first += size) {
      const int64_t count = std::min(size, tiles.count - first);
      for_each_item(count, [&](int64_t i) { load(first + i, i); });
      for_each_item(tiles.places * panels_.count(),
                    [&](int64_t item) { multiply(item, count, first > 0); });
    }
    for_each_item(panels_.count() * gemm_.channels / kLineFloats,
                  [&](int64_t item) { store(item); });
  }

 private:
  template <class Run>
  static void for_each_item(int64_t items, const Run& run) {
    parallel_for(items, 1, [&](int64_t first, int64_t end) {
      for (int64_t item = first; item < end; ++item) run(item);
    });
  }

  Range columns_of(int64_t panel) const {
    return {panel * panels_.width, std::min((panel + 1) * panels_.width, gemm_.columns)};
  }

  void load(int64_t tile, int64_t slot) const {
    tiles.transform_input(gemm_, operands_.source, tile, zeros_.data(), inputs_ + slot * input_row,
                          input_pitch);
    for (int64_t panel = 0; panel < panels_.count(); ++panel) {
      const Range columns = columns_of(panel);
      tiles.transform(Transform::output_gradient,
                      image_square(static_cast<const float*>(operands_.target) + columns.first,
                                   gemm_.target, gemm_.shape.output, tiles.corner(tile), tiles.side,
                                   tiles.step(tile, gemm_.target), zeros_.data()),
                      columns.length(), gradients_ + (panel * size + slot) * panels_.width,
                      gradient_pitch);
    }
  }

  void multiply(int64_t item, int64_t count, bool accumulate) const {
    constexpr int64_t kPieceTiles = 128;
    const int64_t place = item / panels_.count(), panel = item % panels_.count();
    const float* gradients = gradients_ + place * gradient_pitch + panel * size * panels_.width;
    panels_.multiply({.a = inputs_ + place * input_pitch,
                      .row_offsets = channel_offsets_.data(),
                      .rows = gemm_.channels,  // an even number, so no block runs past them
                      .depth_offsets = tile_offsets_.data(),
                      .depth = {0, count},
                      .b = gradients,
                      .b_pitch = panels_.width,
                      .c = sums_ + place * sums_pitch + panel * gemm_.channels * panels_.width,
                      .c_pitch = panels_.width,
                      .accumulate = accumulate,
                      .next_b = gradients + size * panels_.width},
                     columns_of(panel).length(), 0, kPieceTiles);
  }

  // 16 channels of one panel.
  void store(int64_t item) const {
    const int64_t first = item * kLineFloats % gemm_.channels;
    const Range columns = columns_of(item * kLineFloats / gemm_.channels);
    const int64_t floats = kLineFloats * panels_.width;
    alignas(64) std::array<float, kWinogradTaps * kLineFloats * kMaxPanelVectors * kLineFloats>
        taps;
    for (int64_t row = 0; row < floats; row += panels_.width) {
      tiles.transform(
          Transform::filter_gradient,
          spaced_square(sums_ + item * floats + row, sums_pitch, tiles.places, 2 * panels_.width),
          columns.length(), taps.data() + row, floats);
    }
    write_filter(gemm_, operands_, gemm_.phase(0), {0, {first, first + kLineFloats}, columns},
                 taps.data(), panels_.width);
  }

  const ImplicitGemm& gemm_;
  const ConvOperands& operands_;
  const Panels& panels_;
  float* inputs_;
  float* gradients_;
  float* sums_;
  Floats zeros_;
  std::vector<int64_t> channel_offsets_;
  std::vector<int64_t> tile_offsets_;
};

}  // namespace

size_t winograd_filter_pass_bytes(const ImplicitGemm& gemm, const Kernels& kernels, int64_t tile) {
  const Rounds rounds(gemm, Panels(gemm, kernels), tile);
  return rounds.tiles.places * (rounds.input_pitch + rounds.gradient_pitch + rounds.sums_pitch) *
         sizeof(float);
}

void run_winograd_filter_pass(const ImplicitGemm& gemm, const ConvOperands& operands,
                              const Kernels& kernels, int64_t tile) {
  const Panels panels(gemm, kernels);
  FilterRounds(gemm, operands, panels, tile).run();
}

}  // namespace cortado::conv::cpu
