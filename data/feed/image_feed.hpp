// The feed of labelled images.
#pragma once

#include <functional>
#include <mutex>
#include <set>

#include "data/feed/feed.hpp"
#include "data/formats/dataset.hpp"
#include "data/images/augment.hpp"
#include "data/images/edits.hpp"

namespace cortado::data {

// Ends the message about an image that cannot be read.
constexpr const char* kCureForDamage =
    ". To leave such images out, set skip_damaged: true in transform_param";

struct Sampling {
  int64_t batch = 1;
  bool shuffle = false;
  bool balance = false;  // the strata take turns, and each goes through its records at random
  int64_t skip = 0;      // up to this many samples are passed over at the start
  int64_t crop = 0;      // 0: the images' own size
  int64_t pad = 0;
  bool random_crop = false;  // else the centre
  bool mirror = false;
  bool alternate_mirror = false;  // in its place: each record in every other epoch
  // The device needs whole images, to line a mean image up with them. Otherwise only the crop is
  // copied, and images may differ in size.
  bool whole_images = false;
  // These two need a crop, and exclude `pad` and `whole_images`. The second comes first.
  int64_t resize = 0;          // the shorter side is scaled to this before the crop
  double min_area = 0;         // above 0, a random region is scaled to the crop
  bool bicubic = false;        // the filter of both
  bool swap_red_blue = false;  // before the augmentation
  Augmentation augmentation;
  bool mix_field = false;  // adds the field kMixes
  double mixup = 0;        // needs that field
  // The device's work, in place of `augmentation` and `mixup`. It adds a last field.
  std::optional<Editing> editing;
  // If set, a record that cannot be read gives way to the next, and this hears of it once.
  std::function<void(const std::string& message)> on_damage;
};

// Batches for ImageTransform, or with `editing` for ImageEdit.
class ImageFeed : public Feed {
 public:
  // kLabels is f32 [N] or [N, targets]; or for masks u8 like kImages, with one channel. That holds
  // kIgnoredLabel minus each label, so that the 0 which lies outside any image is ignored.
  //
  // A row of kMixes holds the label of the image that was blended in, and its share. With `editing`
  // the device must fill in that label, which is the next sample's.
  enum Field { kImages, kPlacements, kLabels, kMixes };

  ImageFeed(std::unique_ptr<Dataset> dataset, const Sampling& sampling);

  const Sampling& sampling() const { return sampling_; }
  const Dims& first_sizes() const { return first_sizes_; }
  int64_t epoch_size() const override { return dataset_->size(); }
  Classes classes() const override { return dataset_->classes(); }
  Task task() const override { return dataset_->task(); }
  std::map<int, int64_t> label_counts() const override;
  std::vector<std::string> files() const override;
  std::optional<ResidentSet> make_resident(size_t most_bytes) override;

  void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const override;
  bool can_leave_scaling() const override;
  Record fill_unscaled(uint64_t key, int64_t position, const std::vector<std::byte*>& rows,
                       Leave leave) const override;
  std::string describe(uint64_t key, int64_t position) const override;

 private:
  // The sample's place in the endless stream of epochs.
  int64_t after_skip(uint64_t key, int64_t position) const;
  int64_t record_index(uint64_t key, int64_t position) const;
  bool resamples() const { return sampling_.resize > 0 || sampling_.min_area > 0; }
  // Moves `index` on past damaged records, if those are skipped.
  Record read(int64_t& index, uint64_t dice, Leave leave = Leave::nothing) const;
  // The sample's record. Throws unless it suits the batch.
  Record read_sample(uint64_t key, int64_t position, Leave leave) const;
  bool threads_augment() const;
  // Chooses where the crop lies in an image of these sizes, and whether to mirror it.
  void place(uint64_t key, int64_t position, const Dims& sizes, int32_t* placement) const;
  // Writes one sample's pixels, or its index, and placement. Returns a record with its labels.
  Record prepare(uint64_t key, int64_t position, std::byte* pixels, int32_t* placement) const;
  void write_labels(const Record& record, std::byte* row) const;
  void mix_in(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const;
  void fill_all_but_images(uint64_t key, int64_t position, const Record& record,
                           const std::vector<std::byte*>& rows) const;

  std::unique_ptr<Dataset> dataset_;
  Sampling sampling_;
  Dims first_sizes_;
  Dims output_sizes_;
  bool copies_crop_ = false;
  std::vector<std::vector<int64_t>> strata_;  // their records, if they are balanced
  // Empty unless the device keeps the images.
  std::vector<int> resident_labels_;
  std::vector<std::vector<float>> resident_targets_;
  mutable std::mutex mutex_;
  mutable std::set<int64_t> damaged_;
};

}  // namespace cortado::data
