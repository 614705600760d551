// Decodes a large photo once, and from then on reads a reduced copy.
//
// Where a photo is always seen in one way, the copy is just those pixels. Random views come from a
// copy that is large enough for the smallest of them, or from its half, quarter or eighth. A view
// is the same whether its copy was found, or had to be made, or cannot be kept.
#pragma once

#include "data/formats/dataset.hpp"
#include "data/images/copy_store.hpp"

namespace cortado::data {

// All the views that a feed may ask for. See Sampling.
struct Views {
  int64_t crop = 0, resize = 0;
  double min_area = 0;
  bool random = false, bicubic = false;
};

// What to read: the arguments of decode_image(), or of decode_mask().
struct PictureRequest {
  const std::string& path;
  const Decoding& decoding;
  const Framing& framing;
  bool mask = false;
};

class Copies {
 public:
  explicit Copies(const Views& views) : views_(views) {}

  void allow_memory(size_t bytes) { store_.allow_memory(bytes); }
  // Any framing must draw from the views that this was made for.
  Record read(const PictureRequest& request);

 private:
  Record read_fixed(const PictureRequest& request, const CopyStore::Key& key);
  Record read_random(const PictureRequest& request, const CopyStore::Key& key);
  // The height and width of the copy, and of each smaller one. Empty if the photo needs none.
  std::vector<Dims> levels_for(int64_t height, int64_t width, bool mask) const;

  const Views views_;
  CopyStore store_;
};

// By its file's size. Smaller files are quick to decode, and are not read through copies.
bool may_be_large(const std::string& path);

// Through the copies, unless that is null. Errors name the file.
Record read_picture(const PictureRequest& request, Copies* copies);

}  // namespace cortado::data
