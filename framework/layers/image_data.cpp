// Data, ImageData and MemoryData. Threads gather stored pixels into a batch; cropping, mirroring,
// the mean, the scale and the layout are the device's work.
#include "cortado/image.hpp"
#include "data/feed/feed.hpp"
#include "data/files.hpp"
#include "framework/layer.hpp"
#include "framework/weights.hpp"

namespace cortado::framework {
namespace {

using Transform = proto::TransformationParameter;

struct ImageSource {
  std::string path;
  std::function<std::unique_ptr<data::Dataset>()> open;
  Dims usual_sizes;  // for a stand-in, where the config does not tell them
  data::Sampling sampling;
  int prefetch = 4;
  bool stored_as_rgb = false;
};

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
  require(transform.mean_value().empty(), "give mean_file or mean_value, not both");
  const Dims image(batch.begin() + 1, batch.end());
  if (f.wants_stand_ins() && !data::path_exists(transform.mean_file())) {
    return f.constant({image, std::vector<float>(product(image), 128)});
  }
  const Array mean = read_blob_file(transform.mean_file());
  return f.constant(within(transform.mean_file() + " is not the size of the images",
                           [&] { return fitted(mean, image); }));
}

Tensor scale_of(Forward& f, const Transform& transform, int64_t channels) {
  Array scale = per_channel("std_value", transform.std_value(), channels, 1);
  for (float& value : scale.values) {
    require(value > 0, "std_value is {}; it must be above 0", value);
    value = transform.scale() / value;
  }
  return f.constant(scale);
}

Dims stand_in_sizes(const Transform& transform, Dims usual) {
  if (transform.has_mean_file() && data::path_exists(transform.mean_file())) {
    const Dims mean = read_blob_file(transform.mean_file()).sizes;
    if (mean.size() >= 3) return {mean.end() - 3, mean.end()};
  }
  if (transform.mean_value_size() > 1) usual[0] = transform.mean_value_size();
  if (transform.crop_size() > 0) usual[1] = usual[2] = transform.crop_size();
  return usual;
}

void choose_geometry(const Forward& f, const Transform& transform, data::Sampling& sampling) {
  constexpr uint32_t kMaxSide = 1U << 14;
  require(transform.min_area() >= 0 && transform.min_area() <= 1,
          "min_area is {}; it must be from 0 to 1", transform.min_area());
  if (transform.resize() == 0 && transform.min_area() == 0) return;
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

void choose_augmentation(const Forward& f, const Transform& t, data::Sampling& sampling) {
  const auto check = [](const char* name, float value, float most) {
    require(value >= 0 && value <= most, "{} is {}; it must be from 0 to {}", name, value, most);
  };
  check("brightness", t.brightness(), 1);
  check("contrast", t.contrast(), 1);
  check("saturation", t.saturation(), 1);
  check("mixup", t.mixup(), 2);
  sampling.mix_field = f.tops() == 3;
  if (!f.training()) return;
  require(t.mixup() == 0 || sampling.mix_field,
          "mixup needs a third top, which goes to SoftmaxWithLoss as its third bottom");
  sampling.mixup = t.mixup();
  sampling.augmentation = {.brightness = t.brightness(),
                           .contrast = t.contrast(),
                           .saturation = t.saturation(),
                           .cutout = t.cutout(),
                           .filler = {t.mean_value().begin(), t.mean_value().end()}};
}

void record_images(Forward& f, ImageSource source) {
  const Transform& transform = f.config().transform_param();
  data::Sampling& sampling = source.sampling;
  require(sampling.batch > 0, "give it a batch_size above 0");
  require(!source.path.empty(), "give it a source");
  require(transform.pad() < (1U << 15), "pad is {}; the limit is 32767", transform.pad());
  sampling.crop = transform.crop_size();
  sampling.pad = transform.pad();
  sampling.random_crop = f.training();
  sampling.mirror = transform.mirror();
  sampling.whole_images = transform.has_mean_file();
  choose_geometry(f, transform, sampling);
  choose_augmentation(f, transform, sampling);
  sampling.swap_red_blue = transform.rgb() && !source.stored_as_rgb;
  sampling.augmentation.rgb = transform.rgb() || source.stored_as_rgb;
  if (transform.skip_damaged()) {
    sampling.on_damage = [](const std::string& message) { log_warning(message); };
  }

  const std::vector<Tensor> fields = f.feed(
      [&] {
        const bool missing =
            !data::path_exists(source.path) && !data::path_exists(source.path + ".gz");
        if (!missing || !f.wants_stand_ins()) {
          return std::make_shared<data::ImageFeed>(source.open(), sampling);
        }
        const Dims sizes = stand_in_sizes(transform, source.usual_sizes);
        f.guess_images(source.path, sizes);
        sampling.resize = 0;  // they have the crop's size already
        sampling.min_area = 0;
        return std::make_shared<data::ImageFeed>(data::stand_in_images(sizes), sampling);
      },
      source.prefetch);

  // A set that the device keeps comes after the batch's fields, which then hold indices into it.
  const Tensor& images = fields[data::ImageFeed::kImages];
  const bool resident = images.rank() == 1;
  const Tensor& x = resident ? fields.back() : images;
  Dims sizes = x.sizes;
  sizes[0] = images.sizes[0];
  if (sampling.crop > 0) sizes[2] = sizes[3] = sampling.crop;
  // Records of floats are often labels or targets, which must not be rounded.
  const Tensor y = Tensor::channels_last(x.type == DataType::u8 ? f.type() : DataType::f32, sizes);
  f.add(ImageTransform{.x = x,
                       .y = y,
                       .placements = fields[data::ImageFeed::kPlacements],
                       .mean = mean_of(f, transform, x.sizes),
                       .scale = scale_of(f, transform, sizes[1]),
                       .indices = resident ? images : Tensor()});
  f.set_top(0, y);
  if (f.tops() >= 2) f.set_top(1, fields[data::ImageFeed::kLabels]);
  if (f.tops() == 3) f.set_top(2, fields[data::ImageFeed::kMixes]);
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
  const auto open = [&] {
    if (idx) return data::open_idx(settings.source(), settings.label_source());
    if (settings.backend() == Settings::CIFAR10) return data::open_cifar10(settings.source());
    if (data::is_image_folder(settings.source())) {
      return data::open_image_folder(settings.source(),
                                     {.channels = transform.force_gray() ? 1 : 3});
    }
    return data::open_datums(settings.source(), {.channels = colour ? 3 : transform.force_gray()});
  };
  record_images(
      f, {.path = settings.source(),
          .open = open,
          .usual_sizes = idx ? Dims{1, 28, 28} : Dims{transform.force_gray() ? 1 : 3, 32, 32},
          .sampling = {.batch = settings.batch_size(), .shuffle = settings.shuffle()},
          .prefetch = static_cast<int>(settings.prefetch()),
          .stored_as_rgb = settings.backend() == Settings::CIFAR10});
}

void image_list(Forward& f) {
  const proto::ImageDataParameter& settings = f.config().image_data_param();
  refuse_misplaced_fields(settings);
  const data::Decoding decoding{settings.is_color() ? 3 : 1, settings.new_height(),
                                settings.new_width()};
  const bool resized = decoding.height > 0;
  require(resized == (decoding.width > 0), "give both new_height and new_width, or neither");
  require(settings.file().empty() || !settings.has_source(), "give source or file, not both");
  const auto open = [&] {
    if (data::is_image_folder(settings.source())) {
      return data::open_image_folder(settings.source(), decoding);
    }
    if (settings.file().empty()) {
      return data::open_image_list(settings.source(), settings.root_folder(), decoding);
    }
    std::vector<data::ListedImage> images;
    for (const std::string& file : settings.file())
      images.push_back({settings.root_folder() + file});
    return data::open_images(std::move(images), decoding);
  };
  record_images(f, {.path = settings.file().empty() ? settings.source()
                                                    : settings.root_folder() + settings.file(0),
                    .open = open,
                    .usual_sizes = {decoding.channels, resized ? decoding.height : 32,
                                    resized ? decoding.width : 32},
                    .sampling = {.batch = settings.batch_size(),
                                 .shuffle = settings.shuffle(),
                                 .skip = settings.rand_skip()}});
}

// Stands in a MemoryData layer until Net::set_memory_data() gives it arrays.
class AwaitedFeed : public data::Feed {
 public:
  AwaitedFeed(const Dims& sizes, bool zeros) : zeros_(zeros) {
    fields_ = {Tensor::packed(DataType::f32, sizes), Tensor::packed(DataType::f32, {sizes[0]})};
  }

  void fill(uint64_t /*key*/, int64_t /*position*/,
            const std::vector<std::byte*>& rows) const override {
    require(zeros_, "it has no data; a program gives it some with Net::set_memory_data()");
    for (size_t i = 0; i < rows.size(); ++i) {
      std::fill_n(rows[i], fields_[i].bytes() / batch_size(), std::byte{0});
    }
  }
  std::string describe(uint64_t /*key*/, int64_t /*position*/) const override {
    return "the stand-in data";
  }

 private:
  bool zeros_;
};

// As in Caffe, the caller's arrays are used as they are, whatever transform_param says.
void memory_data(Forward& f) {
  const proto::MemoryDataParameter& s = f.config().memory_data_param();
  const Dims sizes = {s.batch_size(), s.channels(), s.height(), s.width()};
  require(product(sizes) > 0,
          "give memory_data_param a batch_size, channels, height and width above 0");
  const std::vector<Tensor> fields =
      f.feed([&] { return std::make_shared<AwaitedFeed>(sizes, f.wants_stand_ins()); });
  f.set_top(0, fields[0]);
  f.set_top(1, fields[1]);
}

const LayerType kData("Data", database, {.bottoms = {0}, .tops = {1, 3}});
const LayerType kImageData("ImageData", image_list, {.bottoms = {0}, .tops = {1, 3}});
const LayerType kMemoryData("MemoryData", memory_data, {.bottoms = {0}, .tops = {2}});

}  // namespace
}  // namespace cortado::framework
