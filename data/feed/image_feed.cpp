#include "data/feed/image_feed.hpp"

#include <algorithm>
#include <cstring>

#include "cortado/require.hpp"
#include "data/images/resample.hpp"
#include "data/parallel.hpp"
#include "data/random.hpp"
#include "data/sets/split.hpp"

namespace cortado::data {
namespace {

// Each use of randomness has a stream of its own.
enum Purpose : uint64_t { kOrder, kPlacement, kSkip, kView, kAugment, kMixup, kSide, kEditing };

// Turns BGR into RGB.
void swap_outer_planes(void* pixels, size_t plane_bytes) {
  auto* first = static_cast<std::byte*>(pixels);
  std::swap_ranges(first, first + plane_bytes, first + 2 * plane_bytes);
}

}  // namespace

ImageFeed::ImageFeed(std::unique_ptr<Dataset> dataset, const Sampling& sampling)
    : dataset_(std::move(dataset)), sampling_(sampling) {
  int64_t index = 0;
  const Record first = read(index, 0);
  require(first.type == DataType::u8 || !(threads_augment() || sampling.editing),
          "changes of colour or shape, cutout and mixup need images of bytes, but {} holds floats",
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
  if (dataset_->task() == Task::masks) {
    const Dims& sizes = fields_[kImages].sizes;
    fields_[kLabels] = Tensor::packed(DataType::u8, {batch, 1, sizes[2], sizes[3]});
  } else if (dataset_->task() != Task::classes) {
    fields_[kLabels] = Tensor::packed(DataType::f32, {batch, std::ssize(first.targets)});
  }
  if (sampling.mix_field) fields_.push_back(Tensor::packed(DataType::f32, {batch, 2}));
  if (sampling.editing) {
    const int64_t edits = std::ssize(draw_edits(*sampling.editing, 0, {}, 1, 1));
    fields_.push_back(Tensor::packed(DataType::i32, {batch, edits * Edit::kWords}));
  }
  if (!sampling.balance) return;
  for (auto& [stratum, records] : records_by_stratum(*dataset_))
    strata_.push_back(std::move(records));
}

bool ImageFeed::threads_augment() const {
  const Sampling& s = sampling_;
  return s.augmentation.jitters() || s.augmentation.cutout > 0 || s.mixup > 0;
}

std::map<int, int64_t> ImageFeed::label_counts() const {
  std::map<int, int64_t> counts;
  if (task() != Task::classes) return counts;
  for (const auto& [own, records] : records_by_stratum(*dataset_))
    counts[label_for(own)] += std::ssize(records);
  return counts;
}

std::vector<std::string> ImageFeed::files() const { return files_of(*dataset_); }

int64_t ImageFeed::after_skip(uint64_t key, int64_t position) const {
  return position +
         (sampling_.skip > 0 ? static_cast<int64_t>(mix(key, kSkip) % sampling_.skip) : 0);
}

int64_t ImageFeed::record_index(uint64_t key, int64_t position) const {
  position = after_skip(key, position);
  const uint64_t order = mix(key, kOrder);
  if (strata_.empty()) return record_at(position, dataset_->size(), sampling_.shuffle, order);
  const int64_t count = std::ssize(strata_);
  const int64_t stratum = record_at(position, count, /*shuffle=*/true, order);
  const std::vector<int64_t>& records = strata_[stratum];
  return records[record_at(position / count, std::ssize(records), /*shuffle=*/true,
                           mix(mix(order, "stratum"), stratum))];
}

Record ImageFeed::read(int64_t& index, uint64_t dice, Leave leave) const {
  constexpr int64_t kMostInARow = 1000;
  const Sampling& s = sampling_;
  const Framing framing = [&](int64_t height, int64_t width) {
    View view = s.min_area > 0 ? random_region(dice, height, width, s.min_area, s.crop)
                               : resized_crop(dice, height, width, s.resize, s.crop, s.random_crop);
    view.bicubic = s.bicubic;
    view.leave = leave;
    return view;
  };
  for (int64_t failures = 1;; ++failures, index = (index + 1) % dataset_->size()) {
    try {
      return resamples() ? dataset_->read_view(index, framing) : dataset_->read(index);
    } catch (const Error& error) {
      if (!s.on_damage) throw Error(error.what() + std::string(kCureForDamage), error.kind());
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
  if (resamples() || threads_augment() || task() == Task::masks ||
      static_cast<size_t>(count) > most_bytes / bytes) {
    return std::nullopt;
  }
  ResidentSet set{Tensor::packed(type, {count, first_sizes_[0], first_sizes_[1], first_sizes_[2]}),
                  std::string(count * bytes, '\0')};
  std::vector<int> labels(count);
  std::vector<std::vector<float>> targets(count);
  try {
    for_each_index(count, [&](int64_t index) {
      Record record = dataset_->read(index);
      require(record.sizes == first_sizes_ && record.type == type, "it is unlike the first");
      char* pixels = &set.bytes[index * bytes];
      record.pixels.copy(pixels, bytes);
      if (s.swap_red_blue && first_sizes_[0] == 3) swap_outer_planes(pixels, bytes / 3);
      labels[index] = record.label;
      targets[index] = std::move(record.targets);
    });
  } catch (const std::exception&) {
    return std::nullopt;
  }
  resident_labels_ = std::move(labels);
  resident_targets_ = std::move(targets);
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
  if (!sampling_.alternate_mirror) return;
  const auto epoch = static_cast<uint64_t>(after_skip(key, position) / dataset_->size());
  placement[2] = (mix(mix(key, kSide), record_index(key, position)) + epoch) % 2 == 1;
}

Record ImageFeed::read_sample(uint64_t key, int64_t position, Leave leave) const {
  int64_t index = record_index(key, position);
  Record record = read(index, mix(mix(key, kView), position), leave);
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
  return record;
}

Record ImageFeed::prepare(uint64_t key, int64_t position, std::byte* pixels,
                          int32_t* placement) const {
  if (!resident_labels_.empty()) {
    const int64_t index = record_index(key, position);
    *reinterpret_cast<int32_t*>(pixels) = static_cast<int32_t>(index);
    place(key, position, first_sizes_, placement);
    return {.label = resident_labels_[index], .targets = resident_targets_[index]};
  }
  Record record = read_sample(key, position, Leave::nothing);
  const int64_t channels = record.sizes[0], height = record.sizes[1], width = record.sizes[2];
  const int64_t crop = sampling_.crop;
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
    std::string mask;
    for (int64_t i = 0; i < crop && !record.mask.empty(); ++i)
      mask.append(record.mask, (placement[0] + i) * width + placement[1], crop);
    record.mask = std::move(mask);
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
  return record;
}

void ImageFeed::write_labels(const Record& record, std::byte* row) const {
  if (task() == Task::masks) {
    std::byte stored[kIgnoredLabel + 1] = {};
    for (int own = 0; own < kIgnoredLabel; ++own)
      stored[own] = static_cast<std::byte>(kIgnoredLabel - label_for(own));
    for (const char own : record.mask) *row++ = stored[static_cast<uint8_t>(own)];
  } else if (task() == Task::classes) {
    *reinterpret_cast<float*>(row) = static_cast<float>(label_for(record.label));
  } else {
    std::ranges::copy(record.targets, reinterpret_cast<float*>(row));
  }
}

// The partner is the next sample of the same batch, so its label gets checked as its own.
void ImageFeed::mix_in(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const {
  float row[2] = {0, 0};
  if (sampling_.mixup > 0) {
    const int64_t batch = sampling_.batch;
    const int64_t partner = position / batch * batch + (position + 1) % batch;
    std::vector<std::byte> other(fields_[kImages].bytes() / batch);
    int32_t placement[3];
    row[0] = static_cast<float>(label_for(prepare(key, partner, other.data(), placement).label));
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
  auto* placement = reinterpret_cast<int32_t*>(rows[kPlacements]);
  fill_all_but_images(key, position, prepare(key, position, rows[kImages], placement), rows);
}

// Only in training, so that a test and a prediction see the same pixels on every machine.
bool ImageFeed::can_leave_scaling() const {
  return resamples() && sampling_.random_crop && !threads_augment() && first_sizes_[0] <= 3;
}

Record ImageFeed::fill_unscaled(uint64_t key, int64_t position, const std::vector<std::byte*>& rows,
                                Leave leave) const {
  Record record = read_sample(key, position, leave);
  place(key, position, record.sizes, reinterpret_cast<int32_t*>(rows[kPlacements]));
  fill_all_but_images(key, position, record, rows);
  if (!record.unscaled) record.unscaled = already_scaled(record.sizes);
  record.unscaled->swap_red_blue = sampling_.swap_red_blue && record.sizes[0] == 3;
  return record;
}

void ImageFeed::fill_all_but_images(uint64_t key, int64_t position, const Record& record,
                                    const std::vector<std::byte*>& rows) const {
  const auto* placement = reinterpret_cast<const int32_t*>(rows[kPlacements]);
  write_labels(record, rows[kLabels]);
  if (sampling_.mix_field) mix_in(key, position, rows);
  if (!sampling_.editing) return;
  const int64_t height = output_sizes_[2], width = output_sizes_[3];
  const std::vector<Edit> edits =
      draw_edits(*sampling_.editing, mix(mix(key, kEditing), position),
                 {placement[0], placement[1], placement[2] != 0}, height, width);
  std::memcpy(rows.back(), edits.data(), edits.size() * sizeof(Edit));
  if (sampling_.mix_field)
    reinterpret_cast<float*>(rows[kMixes])[1] = mixed_share(edits.back(), height, width);
}

std::string ImageFeed::describe(uint64_t key, int64_t position) const {
  return dataset_->describe(record_index(key, position));
}

}  // namespace cortado::data
