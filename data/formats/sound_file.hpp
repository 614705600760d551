// Sound files, through libsndfile. MP3 goes straight to its libmpg123, which can count the frames
// that libsndfile only estimates.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "data/formats/folders.hpp"

namespace cortado::data {

class SoundFile {
 public:
  virtual ~SoundFile() = default;

  // Throws if the file is not sound, or is cut short.
  static std::unique_ptr<SoundFile> open(const std::string& path);

  int sample_rate() const { return sample_rate_; }
  // The exact number of frames, for which a compressed file may have to be decoded.
  virtual int64_t count_frames() = 0;
  // The mean of the channels from frame `first` on, as decoding from the start gives it. Call it
  // once. Throws if the file ends too soon.
  void read(int64_t first, std::span<float> samples);

 protected:
  // Moves to a frame at or before this one from which decoding is exact, and returns it.
  virtual int64_t approach(int64_t frame) = 0;
  // Interleaved. Returns the number of frames, which is 0 at the end.
  virtual int64_t decode(float* frames, int64_t most) = 0;

  std::string path_;
  int sample_rate_ = 0, channels_ = 0;
};

// Throws in a build without libsndfile.
const FileKind& sound_kind();

}  // namespace cortado::data
