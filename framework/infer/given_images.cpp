#include "framework/infer/given_images.hpp"

#include <algorithm>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/image_files.hpp"
#include "data/images/images.hpp"
#include "data/images/signatures.hpp"
#include "framework/log.hpp"

namespace cortado::framework {

class GivenImages::Reader : public data::Dataset {
 public:
  Reader(GivenImages& given, const data::Decoding& decoding,
         const proto::TransformationParameter& transform)
      : given_(given), decoding_(decoding) {
    const bool resamples = transform.resize() > 0 || transform.min_area() > 0;
    if (!resamples) least_side_ = int64_t{transform.crop_size()} - 2 * int64_t{transform.pad()};
    one_size_ = !resamples &&
                (transform.crop_size() == 0 || transform.pad() > 0 || transform.has_mean_file());
    for (int64_t i = 0; i < given.size(); ++i) {
      if (const std::optional<data::Record> first = attempt(i, {})) {
        first_sizes_ = first->sizes;
        return;
      }
    }
    given.refuse_all();
  }

  int64_t size() const override { return given_.size(); }
  std::string describe(int64_t index) const override { return given_.file(index); }
  data::Record read(int64_t index) const override { return read_view(index, {}); }
  data::Record read_view(int64_t index, const data::Framing& framing) const override {
    if (std::optional<data::Record> record = attempt(index, framing)) return std::move(*record);
    data::Record black{.sizes = first_sizes_};
    if (framing) {
      const data::View view = framing(first_sizes_[1], first_sizes_[2]);
      black.sizes = {first_sizes_[0], view.rows, view.columns};
    }
    black.own(std::string(product(black.sizes), '\0'));
    return black;
  }

 private:
  std::optional<data::Record> attempt(int64_t index, const data::Framing& framing) const {
    std::optional<data::Record> record;
    given_.attempt(index, [&](const std::string& bytes) {
      record = fitting(data::decode_image(bytes, decoding_, framing));
    });
    return record;
  }

  data::Record fitting(data::Record record) const {
    require(std::min(record.sizes[1], record.sizes[2]) >= least_side_,
            "it is {}, which crop_size does not fit; set resize in transform_param",
            to_string(record.sizes));
    if (one_size_ && first_sizes_ != record.sizes && !first_sizes_.empty()) {
      fail("it is {}, but the first image is {}; set resize and crop_size in transform_param",
           to_string(record.sizes), to_string(first_sizes_));
    }
    return record;
  }

  GivenImages& given_;
  const data::Decoding decoding_;
  int64_t least_side_ = 0;
  bool one_size_ = false;
  Dims first_sizes_;  // of the first good image
};

GivenImages::GivenImages(std::vector<Image> images) : images_(std::move(images)) {
  require(!images_.empty(), "name the images, or folders of them");
}

std::unique_ptr<data::Dataset> GivenImages::open(const data::Decoding& decoding,
                                                 const proto::TransformationParameter& transform) {
  return std::make_unique<Reader>(*this, decoding, transform);
}

bool GivenImages::attempt(int64_t index,
                          const std::function<void(const std::string& bytes)>& action) {
  if (fault(index)) return false;
  const Image& image = images_[index];
  try {
    const std::string bytes = image.bytes.empty() ? data::read_file(image.file) : image.bytes;
    require(
        !data::has_list_name(image.file) || data::image_format(bytes),
        "{} is no image. A list of images may go with other lists, but not with images or folders",
        image.file);
    within(image.file, [&] { action(bytes); });
    return true;
  } catch (const Error& error) {
    const std::lock_guard lock(mutex_);
    faults_.try_emplace(index, error.what());
    return false;
  }
}

void GivenImages::refuse_all() const {
  for (int64_t i = 1; i < size(); ++i) log_warning(faults_.at(i));
  fail("{}{}", faults_.at(0), size() > 1 ? ". No other image can be used either" : "");
}

std::optional<std::string> GivenImages::fault(int64_t index) const {
  const std::lock_guard lock(mutex_);
  const auto found = faults_.find(index);
  return found == faults_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace cortado::framework
