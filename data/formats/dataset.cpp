// The data sets that come as plain files.
#include "data/formats/dataset.hpp"

#include <filesystem>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/images/resample.hpp"
#include "data/random.hpp"

namespace cortado::data {
namespace {

// Images of one size, held in memory.
class Packed : public Dataset {
 public:
  Packed(std::string name, Dims sizes, std::string pixels, std::string labels)
      : name_(std::move(name)),
        sizes_(std::move(sizes)),
        pixels_(std::move(pixels)),
        labels_(std::move(labels)) {}

  int64_t size() const override { return static_cast<int64_t>(labels_.size()); }
  Record read(int64_t index) const override {
    const int64_t bytes = product(sizes_);
    return {.sizes = sizes_,
            .pixels = std::string_view(pixels_).substr(index * bytes, bytes),
            .label = static_cast<uint8_t>(labels_[index])};
  }
  std::string describe(int64_t index) const override {
    return fmt::format("record {} of {}", index, name_);
  }

 private:
  std::string name_;
  Dims sizes_;
  std::string pixels_;
  std::string labels_;
};

class StandIn : public Packed {
 public:
  StandIn(Packed images, Task task, int64_t targets)
      : Packed(std::move(images)), task_(task), targets_(targets) {}

  Task task() const override { return task_; }
  Record read(int64_t index) const override {
    Record record = Packed::read(index);
    record.targets.assign(targets_, static_cast<float>(record.label));
    if (task_ == Task::masks)
      record.mask.assign(record.sizes[1] * record.sizes[2], static_cast<char>(record.label));
    return record;
  }

 private:
  Task task_;
  int64_t targets_;
};

// Removes the header from an IDX file of bytes, and returns its sizes.
Dims take_idx_header(const std::string& path, std::string& bytes) {
  const auto byte = [&](size_t at) { return int64_t{static_cast<uint8_t>(bytes[at])}; };
  require(bytes.size() >= 4 && bytes.starts_with(std::string_view("\0\0\x08", 3)) && byte(3) > 0,
          "{} is not an IDX file of unsigned bytes", path);
  const size_t header = 4 + 4 * byte(3);
  require(bytes.size() >= header, "{} is cut short within its header", path);
  Dims sizes;
  for (size_t at = 4; at < header; at += 4) {
    sizes.push_back(byte(at) << 24 | byte(at + 1) << 16 | byte(at + 2) << 8 | byte(at + 3));
  }
  bytes.erase(0, header);
  const int64_t count = within(path, [&] { return product(sizes); });
  require(count == static_cast<int64_t>(bytes.size()),
          "{} is damaged: its header promises {} values, but it holds {}", path, to_string(sizes),
          bytes.size());
  require(count > 0, "{} holds no records", path);
  return sizes;
}

}  // namespace

Record Dataset::read_view(int64_t index, const Framing& framing) const {
  const Record record = read(index);
  return resample(record, framing(record.sizes[1], record.sizes[2]));
}

std::unique_ptr<Dataset> open_idx(const std::string& images, const std::string& labels) {
  std::string pixels = read_unzipped(images);
  const Dims sizes = take_idx_header(images, pixels);
  require(sizes.size() == 3, "{} holds a {} array, not images; is it the file of labels?", images,
          to_string(sizes));
  std::string classes(sizes[0], '\0');
  if (!labels.empty()) {
    classes = read_unzipped(labels);
    const Dims count = take_idx_header(labels, classes);
    require(count == Dims{sizes[0]}, "{} holds {} labels, but {} holds {} images", labels,
            to_string(count), images, sizes[0]);
  }
  return std::make_unique<Packed>(images, Dims{1, sizes[1], sizes[2]}, std::move(pixels),
                                  std::move(classes));
}

std::unique_ptr<Dataset> open_cifar10(const std::string& path) {
  constexpr size_t kImageBytes = 3 * 32 * 32;
  std::error_code ignored;
  const bool folder = std::filesystem::is_directory(path, ignored);
  std::string pixels, labels;
  for (int part = 1; part <= (folder ? 5 : 1); ++part) {
    const std::string file = folder ? fmt::format("{}/data_batch_{}.bin", path, part) : path;
    const std::string bytes = read_unzipped(file);
    require(!bytes.empty() && bytes.size() % (kImageBytes + 1) == 0,
            "{} has {} bytes, which are not whole CIFAR-10 records of 3073; use the binary version "
            "of the data set",
            file, bytes.size());
    for (size_t at = 0; at < bytes.size(); at += kImageBytes + 1) {
      labels += bytes[at];
      pixels.append(bytes, at + 1, kImageBytes);
    }
  }
  return std::make_unique<Packed>(path, Dims{3, 32, 32}, std::move(pixels), std::move(labels));
}

std::unique_ptr<Dataset> stand_in_images(const Dims& sizes, Task task, int64_t targets) {
  constexpr int kImages = 16;
  std::string pixels(kImages * product(sizes), '\0'), labels;
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<char>(mix(0, i));
  for (int i = 0; i < kImages; ++i) labels += static_cast<char>(i % 2);
  return std::make_unique<StandIn>(
      Packed("the stand-in data", sizes, std::move(pixels), std::move(labels)), task, targets);
}

}  // namespace cortado::data
