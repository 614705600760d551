// Labelled images that can be read in any order.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cortado/tensor.hpp"
#include "data/classes.hpp"

namespace cortado {
struct JpegHeader;
}

namespace cortado::data {

// What a reader may leave for a device to do.
enum class Leave { nothing, scaling, decoding_too };

// A region of an upright image, in its pixels, and the size that it is scaled to.
struct View {
  double top = 0, left = 0, height = 0, width = 0;
  int64_t rows = 0, columns = 0;
  bool bicubic = false;  // else bilinear
  Leave leave = Leave::nothing;
};
// Chooses a view once the image's size is known.
using Framing = std::function<View(int64_t height, int64_t width)>;

// An image that a view is yet to be taken of.
struct Unscaled {
  enum Form { planes, interleaved, jpeg };  // the second has its channels in the reverse order

  Form form = planes;
  Dims sizes;  // channels, height and width, as stored
  View view;
  // Of a JPEG.
  std::shared_ptr<const JpegHeader> header;
  int orientation = 1;  // EXIF's
  bool swap_red_blue = false;
};

struct Record {
  Dims sizes;  // channels, height, width
  DataType type = DataType::u8;
  // Planar pixels, in the data set's own memory or in `storage`.
  std::string_view pixels;
  std::shared_ptr<const void> storage;
  int label = 0;
  std::vector<float> targets;  // for tags, each 0 or 1; or the numbers
  std::string mask;            // a label for each pixel
  // If set, `pixels` holds this image, and `sizes` are those of its view.
  std::optional<Unscaled> unscaled;

  void own(std::string bytes) {
    const auto owned = std::make_shared<const std::string>(std::move(bytes));
    pixels = *owned;
    storage = owned;
  }
};

class Copies;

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
  virtual Task task() const { return Task::classes; }
  // The group that a split or a balanced draw counts the record in: its class, its rarest tag or
  // class of pixels, or the tenth of the set that its first number lies in.
  virtual int stratum(int64_t index) const { return read(index).label; }
  // Empty unless the record is a file of its own.
  virtual std::string file(int64_t /*index*/) const { return {}; }
  // From now on large photos are read through these. Returns false if it seems to have none.
  virtual bool keep_copies(const std::shared_ptr<Copies>& /*copies*/) { return false; }
};

// How image files become records.
struct Decoding {
  int channels = 0;  // 1, 3 (BGR), or 0 for whichever the file has
  // Resized to this if both are above 0.
  int64_t height = 0;
  int64_t width = 0;
  bool antialias = false;  // else as Caffe resizes
};

// An LMDB or LevelDB of Datums, in key order.
std::unique_ptr<Dataset> open_datums(const std::string& folder, const Decoding& decoding = {});
// MNIST's format, gzipped or not. Without a file of labels, every label is 0.
std::unique_ptr<Dataset> open_idx(const std::string& images, const std::string& labels);
// CIFAR-10's binary format: one file, or a folder's data_batch_1.bin to data_batch_5.bin.
std::unique_ptr<Dataset> open_cifar10(const std::string& path);

// Random pixels with the labels 0 and 1, for timing a net whose data is elsewhere. `targets`
// counts the tags or numbers.
std::unique_ptr<Dataset> stand_in_images(const Dims& sizes, Task task = Task::classes,
                                         int64_t targets = 0);

}  // namespace cortado::data
