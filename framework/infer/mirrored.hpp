// Has any net of images average its scores over each image and its mirror image.
#pragma once

#include "framework/proto/net.pb.h"

namespace cortado::framework {

// For a TEST net: puts a Views layer after its images, and a MergeViews layer on its scores. A net
// that has views of its own stays as it is.
void add_mirrored_views(proto::NetParameter& net);
// Takes those two out again.
void remove_mirrored_views(proto::NetParameter& net);

}  // namespace cortado::framework
