// A feed turns positions in an endless stream of samples into batches in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "data/array.hpp"
#include "data/dataset.hpp"

namespace cortado::data {

// A sample depends only on the key and its position. Any number of threads may fill at once.
class Feed {
 public:
  virtual ~Feed() = default;

  // The packed tensors of one batch. Axis 0 of each counts samples.
  const std::vector<Tensor>& fields() const { return fields_; }
  int64_t batch_size() const { return fields_.front().sizes.front(); }

  // Writes one sample; `rows` holds the address of its place in each field.
  virtual void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const = 0;
  // Names the sample's record in messages.
  virtual std::string describe(uint64_t key, int64_t position) const = 0;

 protected:
  std::vector<Tensor> fields_;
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
};

// Batches for ImageTransform.
class ImageFeed : public Feed {
 public:
  enum Field { kImages, kPlacements, kLabels };

  ImageFeed(std::unique_ptr<Dataset> dataset, const Sampling& sampling);

  // The sizes of a batch after cropping.
  const Dims& output_sizes() const { return output_sizes_; }

  void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const override;
  std::string describe(uint64_t key, int64_t position) const override;

 private:
  int64_t record_index(uint64_t key, int64_t position) const;

  std::unique_ptr<Dataset> dataset_;
  Sampling sampling_;
  Dims first_sizes_;
  Dims output_sizes_;
  bool copies_crop_ = false;
};

// The rows of arrays that have equally many, in order: a field an array.
std::unique_ptr<Feed> array_feed(std::vector<Array> arrays, int64_t batch);

// The named datasets of the HDF5 files that `list` names. Shuffling orders the files, and the rows
// within each, so that one file at a time is in memory.
std::unique_ptr<Feed> hdf5_feed(const std::string& list, const std::vector<std::string>& names,
                                int64_t batch, bool shuffle);

}  // namespace cortado::data
