// The random changes that training makes to an image. Each is a pure function of its `dice`.
#pragma once

#include <cstdint>
#include <vector>

#include "data/formats/dataset.hpp"

namespace cortado::data {

// A region of min_area to all of the image, between 3:4 and 4:3, scaled to crop x crop.
View random_region(uint64_t dice, int64_t height, int64_t width, double min_area, int64_t crop);
// The crop, at random or at the centre, of the image once its shorter side is `shorter`.
View resized_crop(uint64_t dice, int64_t height, int64_t width, int64_t shorter, int64_t crop,
                  bool random);

struct Augmentation {
  // Each is multiplied by a factor this far from 1 at most, in this order.
  float brightness = 0, contrast = 0, saturation = 0;
  bool rgb = false;           // the order of the planes, else BGR
  int64_t cutout = 0;         // the side of a square, which may hang over the edge
  std::vector<float> filler;  // its colour: no value (black), one, or one a channel

  bool jitters() const { return brightness > 0 || contrast > 0 || saturation > 0; }
};

// Changes planar pixels of these channels, height and width in place.
void augment(const Augmentation& augmentation, uint64_t dice, const Dims& sizes, uint8_t* pixels);

// A draw from Beta(alpha, alpha). Its cost grows fourfold with each unit of alpha.
double mixup_share(uint64_t dice, double alpha);

}  // namespace cortado::data
