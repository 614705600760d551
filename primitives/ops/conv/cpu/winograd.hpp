// Winograd's method for 3x3 filters. An m x m tile of outputs needs (m + 2)^2 inputs. Inputs and
// filter are each moved into a form in which the tile takes just (m + 2)^2 multiplications for a
// pair of channels, and the sums are moved back. That is 2.25 times fewer for m = 2, and 4 times
// for m = 4, at the price of a larger filter and a few times the rounding error.
//
// The weight gradient is the same calculation, differentiated: dy takes the outputs' transform
// backwards, and the sums over all tiles take the filter's.
#pragma once

#include <array>

#include "ops/conv/cpu/passes.hpp"

namespace cortado::conv::cpu {

constexpr std::array<int64_t, 2> kWinogradTiles = {2, 4};
constexpr int64_t kLargestTile = kWinogradTiles.back();
constexpr int64_t kWinogradTaps = 3 * 3;

// A plain 3x3 convolution in f32, with channels last. Its channels, and the columns of a panel, are
// multiples of 16.
bool suits_winograd(const ConvTask& task, const Panels& panels);

struct Square {
  // Where the values of each start, row after row.
  std::array<const float*, (kLargestTile + 2) * (kLargestTile + 2)> places;
  int64_t next = 0;  // how far on the next square lies, which is fetched meanwhile
};

// The first pixel of a square in an image.
struct Corner {
  int64_t n, h, w;

  int64_t offset(const ConvStrides& strides) const {
    return n * strides.outer + h * strides.spatial[1] + w * strides.spatial[2];
  }
};

Square spaced_square(const float* first, int64_t pitch, int64_t places, int64_t next);
// Pixels outside the image's `sizes` are read from `zeros`.
Square image_square(const void* image, const ConvStrides& strides, const int64_t* sizes,
                    Corner corner, int64_t side, int64_t next, const float* zeros);

enum class Transform { input, filter, output, output_gradient, filter_gradient };

// The outputs of the whole batch, cut into tiles.
struct Tiles {
  Tiles(const ConvShape& shape, int64_t side);

  Corner corner(int64_t index) const {
    return {index / across / down, index / across % down * side, index % across * side};
  }
  // From a tile to the next, in an image.
  int64_t step(int64_t index, const ConvStrides& strides) const {
    return corner(index + 1).offset(strides) - corner(index).offset(strides);
  }
  // Transforms `floats` squares side by side, a multiple of 16. Place i goes to to + i * pitch.
  void transform(Transform which, const Square& from, int64_t floats, float* to,
                 int64_t pitch) const;
  // The same for all channels of x under a tile.
  void transform_input(const ImplicitGemm& gemm, const void* x, int64_t index, const float* zeros,
                       float* to, int64_t pitch) const;

  int64_t side;
  int64_t places;  // in a transformed tile
  int64_t down;
  int64_t across;
  int64_t count;
};

// An odd number of cache lines, so that the places of a tile fall into different sets of the cache.
constexpr int64_t place_pitch(int64_t floats) { return floats | kLineFloats; }

// Writes [panel][(tile + 2)^2][channel][column].
void pack_for_winograd(const ImplicitGemm& gemm, const Panels& panels, const float* w, int64_t tile,
                       float* packed);
// `operands.filter` is packed so.
void run_winograd(const ImplicitGemm& gemm, const ConvOperands& operands, const Kernels& kernels,
                  int64_t tile);

size_t winograd_filter_pass_bytes(const ImplicitGemm& gemm, const Kernels& kernels, int64_t tile);
// Needs a workspace of that size.
void run_winograd_filter_pass(const ImplicitGemm& gemm, const ConvOperands& operands,
                              const Kernels& kernels, int64_t tile);

}  // namespace cortado::conv::cpu
