// Data and ImageData. Threads gather stored pixels into a batch; cropping, mirroring, the edits
// that they drew, the mean, the scale and the layout are the device's work.
#include "cortado/formula.hpp"
#include "cortado/image.hpp"
#include "cortado/image_edit.hpp"
#include "data/feed/image_feed.hpp"
#include "framework/checkpoint/blobs.hpp"
#include "framework/net/recording/augmentation.hpp"
#include "framework/net/recording/image_source.hpp"

namespace cortado::framework {
namespace {

using data::ImageFeed;
using Transform = proto::TransformationParameter;

Array per_channel(const char* name, const google::protobuf::RepeatedField<float>& given,
                  int64_t channels, float otherwise) {
  require(given.size() <= 1 || given.size() == channels,
          "it has {} {} for images of {} channels; give one, or one for each", given.size(), name,
          channels);
  Array array{{channels}, {given.begin(), given.end()}};
  array.values.resize(channels, given.empty() ? otherwise : given[0]);
  return array;
}

Tensor mean_of(Forward& f, const Transform& transform, const Dims& batch) {
  if (!transform.has_mean_file()) {
    return f.constant(per_channel("mean_value", transform.mean_value(), batch[1], 0));
  }
  const Dims image(batch.begin() + 1, batch.end());
  const proto::TrainedImages& known = DataLayer(f).state().images;
  if (!known.has_mean_image()) return f.constant({image, std::vector<float>(product(image), 128)});
  return f.constant(within(transform.mean_file() + " is not the size of the images",
                           [&] { return fitted(to_array(known.mean_image()), image); }));
}

Tensor scale_of(Forward& f, const Transform& transform, int64_t channels) {
  Array scale = per_channel("std_value", transform.std_value(), channels, 1);
  for (float& value : scale.values) {
    require(value > 0, "std_value is {}; it must be above 0", value);
    value = transform.scale() / value;
  }
  return f.constant(scale);
}

void choose_geometry(const Forward& f, const Transform& transform, data::Sampling& sampling) {
  constexpr uint32_t kMaxSide = 1U << 14;
  require(transform.min_area() >= 0 && transform.min_area() <= 1,
          "min_area is {}; it must be from 0 to 1", transform.min_area());
  sampling.bicubic = transform.interpolation() == Transform::BICUBIC;
  if (transform.resize() == 0 && transform.min_area() == 0) {
    require(!sampling.bicubic, "interpolation is for resize and min_area; give one, or remove it");
    return;
  }
  require(transform.crop_size() > 0, "resize and min_area need a crop_size");
  require(std::max(transform.resize(), transform.crop_size()) <= kMaxSide,
          "resize and crop_size are limited to {}", kMaxSide);
  require(transform.pad() == 0 && !transform.has_mean_file(),
          "resize and min_area do not go with pad or mean_file; use mean_value for the mean");
  // A test takes the largest central square if nothing says how much to take.
  sampling.resize = transform.resize() > 0 ? transform.resize() : transform.crop_size();
  sampling.min_area = f.training() ? transform.min_area() : 0;
  require(sampling.resize >= sampling.crop, "resize is {}, which is less than crop_size {}",
          sampling.resize, sampling.crop);
}

std::shared_ptr<data::Feed> open_feed(DataLayer f, int64_t batch) {
  const Transform& transform = f.config().transform_param();
  require(batch > 0, "give it a batch_size above 0");
  require(transform.pad() < (1U << 15), "pad is {}; the limit is 32767", transform.pad());
  require(!transform.has_mean_file() || transform.mean_value().empty(),
          "give mean_file or mean_value, not both");
  data::Sampling sampling{.batch = batch,
                          .crop = transform.crop_size(),
                          .pad = transform.pad(),
                          .random_crop = f.training(),
                          .mirror = transform.mirror() && !f.options().images,
                          .whole_images = transform.has_mean_file()};
  choose_geometry(f, transform, sampling);
  std::unique_ptr<data::Dataset> images = open_image_source(f, sampling);
  choose_augmentation(f, images->task(), sampling);
  return std::make_shared<ImageFeed>(std::move(images), sampling);
}

// Applies each sample's edits in turn. The first takes its crop, which has these sizes.
Tensor edited(Forward& f, ImageEdit edit, const Tensor& all_edits, const Dims& sizes) {
  for (int64_t at = 0; at < all_edits.sizes[1]; at += Edit::kWords) {
    edit.edits = all_edits.slice(1, at, Edit::kWords);
    edit.y = Tensor::packed(DataType::u8, sizes);
    f.add(edit);
    edit.x = edit.y;
    edit.indices = Tensor();
  }
  return edit.x;
}

// The field holds kIgnoredLabel minus each label, and moves as the images do.
Tensor mask_labels(Forward& f, Tensor field, Tensor placements, const Tensor& edits, Dims sizes) {
  sizes[1] = 1;
  if (edits) field = edited(f, {.x = field, .masks = true}, edits, sizes);
  const Tensor moved = Tensor::channels_last(DataType::f32, sizes);
  f.add(ImageTransform{.x = field, .y = moved, .placements = edits ? Tensor() : placements});
  return f.reshape(f.compute(moved, float{data::kIgnoredLabel} - moved),
                   {sizes[0], sizes[2], sizes[3]});
}

// Row n of `to` becomes the next sample's row of `from`.
void copy_from_next(Forward& f, const Tensor& to, const Tensor& from) {
  const int64_t last = from.sizes[0] - 1;
  if (last > 0) f.add(assign(to.slice(0, 0, last), from.slice(0, 1, last)));
  f.add(assign(to.slice(0, last, 1), from.slice(0, 0, 1)));
}

// Where the device has mixed each image with the next, so it must their classes or tags.
void set_mixed_labels(Forward& f, const Tensor& labels, const Tensor& mixes) {
  const Tensor shares = mixes.slice(1, 1, 1);
  if (labels.rank() == 2) {
    const Tensor others = Tensor::like(labels);
    copy_from_next(f, others, labels);
    return f.set_top(1, f.compute(labels, labels + shares * (others - labels)));
  }
  const Tensor filled = Tensor::packed(DataType::f32, mixes.sizes);
  copy_from_next(f, filled.slice(1, 0, 1), f.reshape(labels, shares.sizes));
  f.add(assign(filled.slice(1, 1, 1), shares));
  f.set_top(1, labels);
  f.set_top(2, filled);
}

void record_images(Forward& f, int64_t batch, int prefetch = 4) {
  const Transform& transform = f.config().transform_param();
  DataLayer layer(f);
  const std::vector<Tensor> fields = layer.feed([&] { return open_feed(layer, batch); }, prefetch);
  const auto& feed = static_cast<const ImageFeed&>(*layer.state().feed);
  const data::Sampling& sampling = feed.sampling();
  const Tensor& placements = fields[ImageFeed::kPlacements];
  const Tensor edits = sampling.editing ? fields[feed.fields().size() - 1] : Tensor();

  // A set that the device keeps comes after the batch's fields, which then hold indices into it.
  const Tensor& images = fields[ImageFeed::kImages];
  const bool resident = images.rank() == 1;
  const Tensor& x = resident ? fields.back() : images;
  Dims sizes = x.sizes;
  sizes[0] = images.sizes[0];
  if (transform.crop_size() > 0) sizes[2] = sizes[3] = transform.crop_size();
  if (f.training() && transform.cutout() >= std::max(sizes[2], sizes[3]) &&
      layer.state().guess.empty()) {
    f.warn(fmt::format("cutout is {}, which can hide all of a {}x{} image; half its side is usual",
                       transform.cutout(), sizes[2], sizes[3]));
  }
  // Records of floats are often labels or targets, which must not be rounded.
  const Tensor y = Tensor::channels_last(x.type == DataType::u8 ? f.type() : DataType::f32, sizes);
  ImageTransform last{.x = x,
                      .y = y,
                      .placements = placements,
                      .mean = mean_of(f, transform, x.sizes),
                      .scale = scale_of(f, transform, sizes[1]),
                      .indices = resident ? images : Tensor()};
  if (edits) {
    const ImageEdit first{
        .x = x, .fill = last.mean, .indices = last.indices, .rgb = sampling.augmentation.rgb};
    last.x = edited(f, first, edits, sizes);
    last.placements = last.indices = Tensor();
  }
  f.add(last);
  f.set_top(0, y);
  if (f.tops() == 1) return;

  const Tensor& labels = fields[ImageFeed::kLabels];
  if (feed.task() == data::Task::masks)
    return f.set_top(1, mask_labels(f, labels, placements, edits, sizes));
  if (edits && sampling.editing->mixes())
    return set_mixed_labels(f, labels, fields[ImageFeed::kMixes]);
  f.set_top(1, labels);
  if (f.tops() == 3) f.set_top(2, fields[ImageFeed::kMixes]);
}

// Caffe moves these fields for V1 layers, and silently ignores them in current ones.
template <class Settings>
void refuse_misplaced_fields(const Settings& settings) {
  require(settings.scale() == 1 && !settings.has_mean_file() && settings.crop_size() == 0 &&
              !settings.mirror(),
          "scale, mean_file, crop_size and mirror have no effect beside `source`; move them into "
          "transform_param, or remove them to get Caffe's result");
}

void database(Forward& f) {
  using Settings = proto::DataParameter;
  const Settings& settings = f.config().data_param();
  const Transform& transform = f.config().transform_param();
  refuse_misplaced_fields(settings);
  const bool colour = transform.force_color() || settings.force_encoded_color();
  require(!colour || !transform.force_gray(), "give force_color or force_gray, not both");
  const bool idx = settings.backend() == Settings::IDX;
  require(idx ? f.tops() == 1 || settings.has_label_source() : !settings.has_label_source(),
          "label_source goes with the IDX backend, which needs it for a second top");
  record_images(f, settings.batch_size(), static_cast<int>(settings.prefetch()));
}

void image_list(Forward& f) {
  const proto::ImageDataParameter& settings = f.config().image_data_param();
  refuse_misplaced_fields(settings);
  require((settings.new_height() > 0) == (settings.new_width() > 0),
          "give both new_height and new_width, or neither");
  require(!settings.antialias() || settings.new_height() > 0,
          "antialias is for new_height and new_width; give those, or remove it");
  require(settings.file().empty() || !settings.has_source(), "give source or file, not both");
  record_images(f, settings.batch_size());
}

const LayerType kData("Data", database, {.bottoms = {0}, .tops = {1, 3}});
const LayerType kImageData("ImageData", image_list, {.bottoms = {0}, .tops = {1, 3}});

}  // namespace
}  // namespace cortado::framework
