// Crops of the sound files in class folders.
#include <algorithm>
#include <atomic>

#include "cortado/require.hpp"
#include "data/feed/sequences.hpp"
#include "data/formats/sound_file.hpp"
#include "data/random.hpp"

namespace cortado::data {
namespace {

class SoundFeed : public Feed {
 public:
  SoundFeed(LabelledFiles sounds, const SoundSampling& sampling)
      : sampling_(sampling), sounds_(std::move(sounds)), lengths_(sounds_.files.size()) {
    fields_ = {Tensor::packed(DataType::f32, {sampling.batch, 1, sampling.samples}),
               Tensor::packed(DataType::f32, {sampling.batch})};
  }

  int64_t epoch_size() const override { return std::ssize(sounds_.files); }
  Classes classes() const override { return {sounds_.class_names}; }
  std::string describe(uint64_t key, int64_t position) const override {
    return sounds_.files[index_at(key, position)].path;
  }

  void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const override {
    const int64_t index = index_at(key, position);
    const auto& [path, label] = sounds_.files[index];
    const std::unique_ptr<SoundFile> file = SoundFile::open(path);
    require(file->sample_rate() == sampling_.sample_rate,
            "{} is sampled at {} Hz, but sample_rate is {}; resample it, or change that", path,
            file->sample_rate(), sampling_.sample_rate);
    if (lengths_[index] == 0) lengths_[index] = file->count_frames();
    const int64_t length = lengths_[index];
    require(length > 0, "{} holds no sound; remove it", path);

    const int64_t count = std::min(length, sampling_.samples);
    const uint64_t spare = length - count;
    const auto first = static_cast<int64_t>(
        sampling_.random_crop ? mix(mix(key, "crop"), position) % (spare + 1) : spare / 2);
    auto* samples = reinterpret_cast<float*>(rows[0]);
    file->read(first, {samples, samples + count});
    std::fill(samples + count, samples + sampling_.samples, 0.0F);
    *reinterpret_cast<float*>(rows[1]) = static_cast<float>(label_for(label));
  }

 private:
  int64_t index_at(uint64_t key, int64_t position) const {
    return record_at(position, epoch_size(), sampling_.shuffle, key);
  }

  SoundSampling sampling_;
  LabelledFiles sounds_;
  mutable std::vector<std::atomic<int64_t>> lengths_;  // 0 until a file is first read
};

}  // namespace

LabelledFiles find_sounds(const std::string& folder) {
  LabelledFiles sounds = find_labelled_files(folder, sound_kind());
  require_no_faults(sounds.faults);
  return sounds;
}

std::unique_ptr<Feed> sound_feed(LabelledFiles sounds, const SoundSampling& sampling) {
  require(sampling.batch > 0 && sampling.samples > 0, "give a batch_size and samples above 0");
  return std::make_unique<SoundFeed>(std::move(sounds), sampling);
}

}  // namespace cortado::data
