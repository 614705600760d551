// Has any net of images average its scores over each image and its mirror image.
#pragma once

#include "framework/proto/net.pb.h"

namespace cortado::framework {

// For a TEST net: puts a Views layer after its images, and a MergeViews layer on its scores. A net
// that has views of its own stays as it is. The scores are what a loss or an Accuracy reads, and
// with `before_last` what the last layer does.
void add_mirrored_views(proto::NetParameter& net, bool before_last = false);
// Takes those two out again.
void remove_mirrored_views(proto::NetParameter& net);

}  // namespace cortado::framework
