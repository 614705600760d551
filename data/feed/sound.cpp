// Sound files, through libsndfile.
#include "data/formats/folders.hpp"
#include "data/random.hpp"
#include "data/require.hpp"
#include "data/feed/sequences.hpp"

#ifdef CORTADO_WITH_SNDFILE

#include <sndfile.h>

#include <algorithm>
#include <numeric>

namespace cortado::data {
namespace {

using SoundFile = std::unique_ptr<SNDFILE, decltype(&sf_close)>;

SoundFile open_sound(const std::string& path, SF_INFO& info) {
  // The library keeps the reason for a failed opening in one global.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  SoundFile file(sf_open(path.c_str(), SFM_READ, &info), sf_close);
  require(file != nullptr, "cannot read {} as sound: {}", path, sf_strerror(nullptr));
  return file;
}

class SoundFeed : public Feed {
 public:
  SoundFeed(const std::string& folder, const SoundSampling& sampling) : sampling_(sampling) {
    const FileKind sounds = {"sound files", {".wav", ".flac", ".ogg", ".aiff", ".aif", ".mp3"}};
    files_ = find_labelled_files(folder, sounds, class_names_);
    fields_ = {Tensor::packed(DataType::f32, {sampling.batch, 1, sampling.samples}),
               Tensor::packed(DataType::f32, {sampling.batch})};
  }

  int64_t epoch_size() const override { return std::ssize(files_); }
  Classes classes() const override { return {class_names_}; }
  std::string describe(uint64_t key, int64_t position) const override {
    return file_at(key, position).path;
  }

  void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const override {
    const auto& [path, label] = file_at(key, position);
    SF_INFO info{};
    const SoundFile file = open_sound(path, info);
    require(info.samplerate == sampling_.sample_rate,
            "{} is sampled at {} Hz, but sample_rate is {}; resample it, or change that", path,
            info.samplerate, sampling_.sample_rate);
    require(info.frames > 0, "{} holds no sound; remove it", path);
    const int64_t count = std::min<int64_t>(info.frames, sampling_.samples);
    const uint64_t spare = info.frames - count;
    const auto first = static_cast<sf_count_t>(
        sampling_.random_crop ? mix(mix(key, "crop"), position) % (spare + 1) : spare / 2);
    std::vector<float> frames(count * info.channels);
    require(sf_seek(file.get(), first, SEEK_SET) == first &&
                sf_readf_float(file.get(), frames.data(), count) == count,
            "{} is damaged: it ends before its {} samples", path, info.frames);

    auto* samples = reinterpret_cast<float*>(rows[0]);
    for (int64_t i = 0; i < count; ++i) {
      const float* frame = &frames[i * info.channels];
      samples[i] = std::accumulate(frame, frame + info.channels, 0.0F) / info.channels;
    }
    std::fill(samples + count, samples + sampling_.samples, 0.0F);
    *reinterpret_cast<float*>(rows[1]) = static_cast<float>(label_for(label));
  }

 private:
  const LabelledFile& file_at(uint64_t key, int64_t position) const {
    return files_[record_at(position, epoch_size(), sampling_.shuffle, key)];
  }

  SoundSampling sampling_;
  std::vector<std::string> class_names_;
  std::vector<LabelledFile> files_;
};

}  // namespace

std::unique_ptr<Feed> sound_feed(const std::string& folder, const SoundSampling& sampling) {
  require(sampling.batch > 0 && sampling.samples > 0, "give a batch_size and samples above 0");
  return std::make_unique<SoundFeed>(folder, sampling);
}

}  // namespace cortado::data

#else

std::unique_ptr<cortado::data::Feed> cortado::data::sound_feed(const std::string& folder,
                                                               const SoundSampling& /*sampling*/) {
  fail("this build cannot read the sound in {}; install libsndfile1-dev and build again", folder);
}

#endif
