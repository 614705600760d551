// A mask covers its whole image, but a net may see only a crop. So each image is scaled as a test
// scales it and cut into overlapping crops, and each pixel takes its class from the nearest crop.
#pragma once

#include <deque>

#include "framework/infer/given_images.hpp"

namespace cortado::framework {

class Tiles {
 public:
  // Where a tile lies along one axis.
  struct Span {
    int64_t start = 0;           // in the scaled image
    int64_t first = 0, end = 0;  // the pixels of the mask that it decides
  };
  struct Tile {
    int64_t image = 0;
    Span rows, columns;
  };

  explicit Tiles(GivenImages& images) : images_(images) {}

  // For a layer with these settings: the tiles, image by image. An image with a fault has black
  // ones. The result must not outlive this.
  std::unique_ptr<data::Dataset> open(const data::Decoding& decoding,
                                      const proto::TransformationParameter& transform);

  const std::vector<Tile>& all() const { return tiles_; }
  // The upright height and width.
  const Dims& size_of(int64_t image) const { return photos_[image].size; }
  // Writes the tile's part of its image's mask, from its probabilities of classes x rows x columns.
  // They are interpolated first, so that the edges are smooth.
  void paint(const Tile& tile, const Dims& sizes, std::span<const float> probabilities,
             std::vector<uint8_t>& mask) const;

 private:
  class Reader;

  struct Photo {
    Dims size, scaled;
    int64_t tiles = 0;
    // The scaled pixels are held until each tile has been read.
    std::mutex mutex;
    data::Record pixels;
    int64_t unread = 0;
  };

  data::Record read(const Tile& tile, const data::Decoding& decoding, bool bicubic);

  GivenImages& images_;
  std::deque<Photo> photos_;
  std::vector<Tile> tiles_;
  Dims tile_size_;
};

}  // namespace cortado::framework
