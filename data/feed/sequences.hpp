// Feeds of text and of sound. Their fields are f32.
#pragma once

#include "data/feed/feed.hpp"
#include "data/formats/folders.hpp"

namespace cortado::data {

struct TextSampling {
  int64_t batch = 1;
  int64_t length = 1;
  double held_out = 0;    // the share at the file's end that only testing reads; 0: both read all
  bool training = false;  // runs start at random, rather than follow one another
};

// Two fields, [batch, length]: runs of the file's bytes, and the byte that follows each.
std::unique_ptr<Feed> text_feed(const std::string& path, const TextSampling& sampling);

struct SoundSampling {
  int64_t batch = 1;
  int64_t samples = 1;  // a shorter file is followed by silence
  int64_t sample_rate = 16000;
  bool shuffle = false;
  bool random_crop = false;  // else a longer file gives its centre
};

// From a folder that holds a folder of files for each class, as open_image_folder() numbers them.
// Throws in a build without libsndfile.
LabelledFiles find_sounds(const std::string& folder);
// The fields are [batch, 1, samples], the mean of a file's channels from -1 to 1, and the labels.
std::unique_ptr<Feed> sound_feed(LabelledFiles sounds, const SoundSampling& sampling);

}  // namespace cortado::data
