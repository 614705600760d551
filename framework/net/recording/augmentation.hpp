// Reads the random changes that a Data or ImageData layer asks for, and shares them out between the
// host's threads and the device.
#pragma once

#include "data/feed/image_feed.hpp"
#include "framework/net/recording/data_layer.hpp"

namespace cortado::framework {

// Throws if a field is out of range, or does not suit the task.
void choose_augmentation(DataLayer& layer, data::Task task, data::Sampling& sampling);

}  // namespace cortado::framework
