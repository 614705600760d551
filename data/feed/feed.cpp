#include "data/feed/feed.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include "cortado/device.hpp"
#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/hdf5.hpp"
#include "data/random.hpp"

namespace cortado::data {
namespace {

// Each use of randomness has a stream of its own.
enum Purpose : uint64_t { kOrder, kPlacement, kSkip, kView, kAugment, kMixup };

Tensor batch_of(Dims sizes, int64_t batch) {
  sizes[0] = batch;
  return Tensor::packed(DataType::f32, sizes);
}

void copy_row(const std::vector<Array>& arrays, int64_t row, const std::vector<std::byte*>& to) {
  for (size_t i = 0; i < arrays.size(); ++i) {
    const size_t count = arrays[i].values.size() / arrays[i].sizes[0];
    std::memcpy(to[i], arrays[i].values.data() + row * count, count * sizeof(float));
  }
}

// Turns BGR into RGB.
void swap_outer_planes(void* pixels, size_t plane_bytes) {
  auto* first = static_cast<std::byte*>(pixels);
  std::swap_ranges(first, first + plane_bytes, first + 2 * plane_bytes);
}

class ArrayFeed : public Feed {
 public:
  ArrayFeed(std::vector<Array> arrays, int64_t batch) : arrays_(std::move(arrays)) {
    for (const Array& array : arrays_) fields_.push_back(batch_of(array.sizes, batch));
  }

  int64_t epoch_size() const override { return arrays_[0].sizes[0]; }
  void fill(uint64_t /*key*/, int64_t position,
            const std::vector<std::byte*>& rows) const override {
    copy_row(arrays_, position % arrays_[0].sizes[0], rows);
  }
  std::string describe(uint64_t /*key*/, int64_t position) const override {
    return fmt::format("row {}", position % arrays_[0].sizes[0]);
  }

 private:
  std::vector<Array> arrays_;
};

class Hdf5Feed : public Feed {
 public:
  Hdf5Feed(const std::string& list, std::vector<std::string> names, int64_t batch, bool shuffle)
      : names_(std::move(names)), shuffle_(shuffle) {
    for (const Line& line : read_lines(list)) {
      within(fmt::format("{}:{}", list, line.number), [&] { add_file(line.text, batch); });
    }
    require(total_rows_ > 0, "{} lists no HDF5 file with any rows", list);
  }

  int64_t epoch_size() const override { return total_rows_; }
  void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const override {
    const auto [file, row] = locate(key, position);
    copy_row(*contents(file), row, rows);
  }
  std::string describe(uint64_t key, int64_t position) const override {
    const auto [file, row] = locate(key, position);
    return fmt::format("row {} of {}", row, files_[file].path);
  }

 private:
  struct File {
    std::string path;
    int64_t rows = 0;
  };
  using Contents = std::shared_ptr<const std::vector<Array>>;

  void add_file(const std::string& path, int64_t batch) {
    const Hdf5File file(path, Hdf5File::Mode::read);
    int64_t rows = 0;
    for (size_t i = 0; i < names_.size(); ++i) {
      const Dims sizes = file.sizes(names_[i]);
      require(!sizes.empty(), "\"{}\" in {} has no axes", names_[i], path);
      if (i == 0) rows = sizes[0];
      require(sizes[0] == rows, "\"{}\" in {} has {} rows, but \"{}\" has {}", names_[i], path,
              sizes[0], names_[0], rows);
      const Tensor field = batch_of(sizes, batch);
      if (files_.empty()) fields_.push_back(field);
      require(field.sizes == fields_[i].sizes, "\"{}\" in {} is {}, unlike the first file's",
              names_[i], path, to_string(sizes));
    }
    files_.push_back({path, rows});
    total_rows_ += rows;
  }

  std::pair<int64_t, int64_t> locate(uint64_t key, int64_t position) const {
    const uint64_t epoch_key = mix(key, position / total_rows_);
    int64_t row = position % total_rows_;
    for (int64_t place = 0;; ++place) {
      const int64_t file = record_at(place, std::ssize(files_), shuffle_, epoch_key);
      const int64_t rows = files_[file].rows;
      if (row < rows) return {file, record_at(row, rows, shuffle_, mix(epoch_key, file + 1))};
      row -= rows;
    }
  }

  // Two files stay in memory, since threads may be on either side of a boundary.
  Contents contents(int64_t index) const {
    const std::lock_guard lock(mutex_);
    for (const auto& [cached, arrays] : recent_) {
      if (cached == index) return arrays;
    }
    if (recent_.size() == 2) recent_.pop_front();
    const Hdf5File file(files_[index].path, Hdf5File::Mode::read);
    std::vector<Array> arrays;
    for (size_t i = 0; i < names_.size(); ++i) {
      arrays.push_back(file.read(names_[i]));
      require(arrays[i].sizes == batch_of(fields_[i].sizes, files_[index].rows).sizes,
              "{} changed while it was in use", files_[index].path);
    }
    recent_.emplace_back(index, std::make_shared<const std::vector<Array>>(std::move(arrays)));
    return recent_.back().second;
  }

  std::vector<std::string> names_;
  bool shuffle_;
  std::vector<File> files_;
  int64_t total_rows_ = 0;
  mutable std::mutex mutex_;
  mutable std::deque<std::pair<int64_t, Contents>> recent_;
};

}  // namespace

ImageFeed::ImageFeed(std::unique_ptr<Dataset> dataset, const Sampling& sampling)
    : dataset_(std::move(dataset)), sampling_(sampling) {
  int64_t index = 0;
  const Record first = read(index, 0);
  const Augmentation& changes = sampling.augmentation;
  require(first.type == DataType::u8 ||
              !(changes.jitters() || changes.cutout > 0 || sampling.mixup > 0),
          "colour jitter, cutout and mixup need images of bytes, but {} holds floats",
          dataset_->describe(index));
  first_sizes_ = first.sizes;
  const int64_t batch = sampling.batch, crop = sampling.crop;
  const Dims whole = {batch, first.sizes[0], first.sizes[1], first.sizes[2]};
  require(crop <= std::min(whole[2], whole[3]) + 2 * sampling.pad,
          "crop_size {} does not fit {}, which is {}", crop, dataset_->describe(index),
          to_string(first.sizes));
  output_sizes_ = crop > 0 ? Dims{batch, whole[1], crop, crop} : whole;
  copies_crop_ = crop > 0 && sampling.pad == 0 && !sampling.whole_images;
  fields_ = {Tensor::packed(first.type, copies_crop_ ? output_sizes_ : whole),
             Tensor::packed(DataType::i32, {batch, 3}), Tensor::packed(DataType::f32, {batch})};
  if (sampling.mix_field) fields_.push_back(Tensor::packed(DataType::f32, {batch, 2}));
}

int64_t ImageFeed::record_index(uint64_t key, int64_t position) const {
  if (sampling_.skip > 0) position += static_cast<int64_t>(mix(key, kSkip) % sampling_.skip);
  return record_at(position, dataset_->size(), sampling_.shuffle, mix(key, kOrder));
}

Record ImageFeed::read(int64_t& index, uint64_t dice) const {
  constexpr int64_t kMostInARow = 1000;
  const Sampling& s = sampling_;
  const Framing framing = [&](int64_t height, int64_t width) {
    View view = s.min_area > 0 ? random_region(dice, height, width, s.min_area, s.crop)
                               : resized_crop(dice, height, width, s.resize, s.crop, s.random_crop);
    view.bicubic = s.bicubic;
    return view;
  };
  for (int64_t failures = 1;; ++failures, index = (index + 1) % dataset_->size()) {
    try {
      return resamples() ? dataset_->read_view(index, framing) : dataset_->read(index);
    } catch (const Error& error) {
      if (!s.on_damage) throw;
      require(failures < std::min(kMostInARow, dataset_->size()),
              "{} records in a row cannot be read, the last being {}", failures, error.what());
      const std::lock_guard lock(mutex_);
      if (damaged_.insert(index).second) {
        s.on_damage(fmt::format("{}; skipped it ({} of {} so far)", error.what(), damaged_.size(),
                                dataset_->size()));
      }
    }
  }
}

// A record that is damaged or unlike the first leaves the set on the host, which has the messages.
std::optional<ResidentSet> ImageFeed::make_resident(size_t most_bytes) {
  const Sampling& s = sampling_;
  const DataType type = fields_[kImages].type;
  const int64_t count = dataset_->size();
  const size_t bytes = product(first_sizes_) * size_of(type);
  if (resamples() || s.augmentation.jitters() || s.augmentation.cutout > 0 || s.mixup > 0 ||
      static_cast<size_t>(count) > most_bytes / bytes) {
    return std::nullopt;
  }
  ResidentSet set{Tensor::packed(type, {count, first_sizes_[0], first_sizes_[1], first_sizes_[2]}),
                  std::string(count * bytes, '\0')};
  std::vector<int> labels(count);
  std::atomic<int64_t> next = 0;
  std::atomic<bool> uniform = true;
  const auto read_records = [&] {
    try {
      for (int64_t index = 0; uniform && (index = next++) < count;) {
        const Record record = dataset_->read(index);
        require(record.sizes == first_sizes_ && record.type == type, "it is unlike the first");
        char* pixels = &set.bytes[index * bytes];
        record.pixels.copy(pixels, bytes);
        if (s.swap_red_blue && first_sizes_[0] == 3) swap_outer_planes(pixels, bytes / 3);
        labels[index] = record.label;
      }
    } catch (const std::exception&) {
      uniform = false;
    }
  };
  std::vector<std::jthread> readers(Device::cpu().processors);
  for (std::jthread& reader : readers) reader = std::jthread(read_records);
  readers.clear();
  if (!uniform) return std::nullopt;
  resident_labels_ = std::move(labels);
  fields_[kImages] = Tensor::packed(DataType::i32, {s.batch});
  return set;
}

void ImageFeed::place(uint64_t key, int64_t position, const Dims& sizes, int32_t* placement) const {
  const uint64_t dice = mix(mix(key, kPlacement), position);
  const auto start = [&](int axis) {
    const int64_t slack = sizes[axis] + 2 * sampling_.pad - output_sizes_[axis + 1];
    const auto random = static_cast<int64_t>(mix(dice, axis) % (slack + 1));
    return static_cast<int32_t>((sampling_.random_crop ? random : slack / 2) - sampling_.pad);
  };
  placement[0] = start(1);
  placement[1] = start(2);
  placement[2] = sampling_.mirror && mix(dice, 0) % 2 == 1;
}

int ImageFeed::prepare(uint64_t key, int64_t position, std::byte* pixels,
                       int32_t* placement) const {
  int64_t index = record_index(key, position);
  if (!resident_labels_.empty()) {
    *reinterpret_cast<int32_t*>(pixels) = static_cast<int32_t>(index);
    place(key, position, first_sizes_, placement);
    return label_for(resident_labels_[index]);
  }
  const Record record = read(index, mix(mix(key, kView), position));
  const int64_t channels = record.sizes[0], height = record.sizes[1], width = record.sizes[2];
  const int64_t crop = sampling_.crop;
  const bool fits = copies_crop_ ? channels == first_sizes_[0] && std::min(height, width) >= crop
                                 : record.sizes == first_sizes_;
  if (!fits || record.type != fields_[kImages].type) {
    fail(
        "{} is {} {}, but the first record is {} {}{}; set resize and crop_size, or force_color "
        "for a mix of grey and colour",
        dataset_->describe(index), to_string(record.type), to_string(record.sizes),
        to_string(fields_[kImages].type), to_string(first_sizes_),
        crop > 0 ? fmt::format(" and crop_size is {}", crop) : "");
  }

  place(key, position, record.sizes, placement);
  const size_t element = size_of(record.type);
  if (copies_crop_) {
    std::byte* to = pixels;
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t i = 0; i < crop; ++i, to += crop * element) {
        const int64_t from = (c * height + placement[0] + i) * width + placement[1];
        std::memcpy(to, record.pixels.data() + from * element, crop * element);
      }
    }
    placement[0] = placement[1] = 0;
  } else {
    std::memcpy(pixels, record.pixels.data(), channels * height * width * element);
  }

  const Dims sizes = copies_crop_ ? Dims{channels, crop, crop} : record.sizes;
  if (sampling_.swap_red_blue && channels == 3) {
    swap_outer_planes(pixels, sizes[1] * sizes[2] * element);
  }
  augment(sampling_.augmentation, mix(mix(key, kAugment), position), sizes,
          reinterpret_cast<uint8_t*>(pixels));
  return label_for(record.label);
}

// The partner is the next sample of the same batch, so its label gets checked as its own.
void ImageFeed::mix_in(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const {
  float row[2] = {0, 0};
  if (sampling_.mixup > 0) {
    const int64_t batch = sampling_.batch;
    const int64_t partner = position / batch * batch + (position + 1) % batch;
    std::vector<std::byte> other(fields_[kImages].bytes() / batch);
    int32_t placement[3];
    row[0] = static_cast<float>(prepare(key, partner, other.data(), placement));
    const auto share =
        static_cast<float>(mixup_share(mix(mix(key, kMixup), position), sampling_.mixup));
    row[1] = share;
    auto* to = reinterpret_cast<uint8_t*>(rows[kImages]);
    const auto* from = reinterpret_cast<const uint8_t*>(other.data());
    for (size_t i = 0, count = other.size(); i < count; ++i) {
      to[i] = static_cast<uint8_t>(std::max(0.0F, to[i] + 0.5F + share * (from[i] - to[i])));
    }
  }
  std::memcpy(rows[kMixes], row, sizeof(row));
}

void ImageFeed::fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const {
  int32_t placement[3];
  const auto label = static_cast<float>(prepare(key, position, rows[kImages], placement));
  std::memcpy(rows[kPlacements], placement, sizeof(placement));
  std::memcpy(rows[kLabels], &label, sizeof(label));
  if (sampling_.mix_field) mix_in(key, position, rows);
}

std::string ImageFeed::describe(uint64_t key, int64_t position) const {
  return dataset_->describe(record_index(key, position));
}

std::unique_ptr<Feed> array_feed(std::vector<Array> arrays, int64_t batch) {
  for (const Array& array : arrays) {
    require(!array.sizes.empty() && array.sizes[0] > 0 && array.sizes[0] == arrays[0].sizes[0] &&
                product(array.sizes) == std::ssize(array.values),
            "a {} array of {} values cannot feed a net beside a {} one", to_string(array.sizes),
            array.values.size(), to_string(arrays[0].sizes));
  }
  return std::make_unique<ArrayFeed>(std::move(arrays), batch);
}

std::unique_ptr<Feed> hdf5_feed(const std::string& list, const std::vector<std::string>& names,
                                int64_t batch, bool shuffle) {
  return std::make_unique<Hdf5Feed>(list, names, batch, shuffle);
}

}  // namespace cortado::data
