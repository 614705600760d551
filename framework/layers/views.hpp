// The views of an image whose scores a test averages.
#pragma once

#include <vector>

#include "cortado/tensor.hpp"
#include "framework/proto/net.pb.h"

namespace cortado::framework {

struct ImageView {
  int64_t shift = 0;
  bool mirror = false;
  float weight = 1;

  // For each place of the view along axis 2 or 3, the image's place that it shows. Empty if those
  // are the same.
  Dims places(int axis, int64_t size) const;
};

// In the order of the batch that a Views layer makes.
std::vector<ImageView> image_views(const proto::ViewsParameter& settings);

}  // namespace cortado::framework
