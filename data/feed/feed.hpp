// A feed turns positions in an endless stream of samples into batches in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "data/array.hpp"
#include "data/formats/dataset.hpp"
#include "data/images/augment.hpp"

namespace cortado::data {

// A whole data set, for the device to keep.
struct ResidentSet {
  Tensor tensor;  // packed
  std::string bytes;
};

// A sample depends only on the key and its position. Any number of threads may fill at once.
class Feed {
 public:
  virtual ~Feed() = default;

  // The packed tensors of one batch. Axis 0 of each counts samples.
  const std::vector<Tensor>& fields() const { return fields_; }
  int64_t batch_size() const { return fields_.front().sizes.front(); }
  // The samples in one pass over the data, or 0 if there is no such number.
  virtual int64_t epoch_size() const { return 0; }
  virtual Classes classes() const { return {}; }
  // From now on a record of class i gets labels[i]; a label outside them stays as it is. No thread
  // may be filling.
  void set_labels(std::vector<int> labels) { labels_ = std::move(labels); }

  // Hands over all samples, if they fit in these bytes and the device can do the rest. The first
  // field then holds only their indices. Call it before fields() and fill(), if at all.
  virtual std::optional<ResidentSet> make_resident(size_t /*most_bytes*/) { return std::nullopt; }

  // Writes one sample; `rows` holds the address of its place in each field.
  virtual void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const = 0;
  // Names the sample's record in messages.
  virtual std::string describe(uint64_t key, int64_t position) const = 0;

 protected:
  int label_for(int own) const {
    return own >= 0 && own < std::ssize(labels_) ? labels_[own] : own;
  }

  std::vector<Tensor> fields_;

 private:
  std::vector<int> labels_;
};

struct Sampling {
  int64_t batch = 1;
  bool shuffle = false;
  int64_t skip = 0;  // up to this many samples are passed over at the start
  int64_t crop = 0;  // 0: the images' own size
  int64_t pad = 0;
  bool random_crop = false;  // else the centre
  bool mirror = false;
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
  // If set, a record that cannot be read gives way to the next, and this hears of it once.
  std::function<void(const std::string& message)> on_damage;
};

// Batches for ImageTransform.
class ImageFeed : public Feed {
 public:
  // A row of kMixes holds the label of the image that was blended in, and its share.
  enum Field { kImages, kPlacements, kLabels, kMixes };

  ImageFeed(std::unique_ptr<Dataset> dataset, const Sampling& sampling);

  int64_t epoch_size() const override { return dataset_->size(); }
  Classes classes() const override { return dataset_->classes(); }
  std::optional<ResidentSet> make_resident(size_t most_bytes) override;

  void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const override;
  std::string describe(uint64_t key, int64_t position) const override;

 private:
  int64_t record_index(uint64_t key, int64_t position) const;
  bool resamples() const { return sampling_.resize > 0 || sampling_.min_area > 0; }
  // Moves `index` on past damaged records, if those are skipped.
  Record read(int64_t& index, uint64_t dice) const;
  // Chooses where the crop lies in an image of these sizes, and whether to mirror it.
  void place(uint64_t key, int64_t position, const Dims& sizes, int32_t* placement) const;
  // Writes one sample's pixels, or its index, and placement, and returns its label.
  int prepare(uint64_t key, int64_t position, std::byte* pixels, int32_t* placement) const;
  void mix_in(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const;

  std::unique_ptr<Dataset> dataset_;
  Sampling sampling_;
  Dims first_sizes_;
  Dims output_sizes_;
  bool copies_crop_ = false;
  std::vector<int> resident_labels_;  // empty unless the device keeps the images
  mutable std::mutex mutex_;
  mutable std::set<int64_t> damaged_;
};

// The rows of arrays that have equally many, in order: a field an array.
std::unique_ptr<Feed> array_feed(std::vector<Array> arrays, int64_t batch);

// The named datasets of the HDF5 files that `list` names. Shuffling orders the files, and the rows
// within each, so that one file at a time is in memory.
std::unique_ptr<Feed> hdf5_feed(const std::string& list, const std::vector<std::string>& names,
                                int64_t batch, bool shuffle);

}  // namespace cortado::data
