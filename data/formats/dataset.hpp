// Labelled images that can be read in any order.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cortado/tensor.hpp"
#include "data/classes.hpp"
#include "data/formats/folders.hpp"

namespace cortado::data {

struct Record {
  Dims sizes;  // channels, height, width
  DataType type = DataType::u8;
  // Planar pixels, in the data set's own memory or in `storage`.
  std::string_view pixels;
  std::shared_ptr<const std::string> storage;
  int label = 0;

  void own(std::string bytes) {
    storage = std::make_shared<const std::string>(std::move(bytes));
    pixels = *storage;
  }
};

// A region of an upright image, in its pixels, and the size that it is scaled to.
struct View {
  double top = 0, left = 0, height = 0, width = 0;
  int64_t rows = 0, columns = 0;
  bool bicubic = false;  // else bilinear
};
// Chooses a view once the image's size is known.
using Framing = std::function<View(int64_t height, int64_t width)>;

// Never empty. Any number of threads may read at once.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  virtual Record read(int64_t index) const = 0;
  // Only a view of the record, which spares a JPEG most of its decoding.
  virtual Record read_view(int64_t index, const Framing& framing) const;
  // Names a record in messages.
  virtual std::string describe(int64_t index) const = 0;
  virtual Classes classes() const { return {}; }
};

// How image files become records.
struct Decoding {
  int channels = 0;  // 1, 3 (BGR), or 0 for whichever the file has
  // Resized to this if both are above 0.
  int64_t height = 0;
  int64_t width = 0;
};

// An LMDB or LevelDB of Datums, in key order.
std::unique_ptr<Dataset> open_datums(const std::string& folder, const Decoding& decoding = {});
// MNIST's format, gzipped or not. Without a file of labels, every label is 0.
std::unique_ptr<Dataset> open_idx(const std::string& images, const std::string& labels);
// CIFAR-10's binary format: one file, or a folder's data_batch_1.bin to data_batch_5.bin.
std::unique_ptr<Dataset> open_cifar10(const std::string& path);

using ListedImage = LabelledFile;
// See read_list().
LabelledFiles read_image_list(const std::string& list, const std::string& root = "");
std::unique_ptr<Dataset> open_image_list(const std::string& list, const std::string& root,
                                         const Decoding& decoding);

std::unique_ptr<Dataset> open_images(std::vector<ListedImage> images, const Decoding& decoding);

// The files below a folder that have an image's extension or content. See find_files().
std::vector<std::string> find_images(const std::string& folder);
// Whether this is a folder, and not a database.
bool is_image_folder(const std::string& path);
// A folder that holds a folder of images for each class. See find_labelled_files().
std::unique_ptr<Dataset> open_image_folder(const std::string& folder, const Decoding& decoding);

// Random pixels with the labels 0 and 1, for timing a net whose data is elsewhere.
std::unique_ptr<Dataset> stand_in_images(const Dims& sizes);

}  // namespace cortado::data
