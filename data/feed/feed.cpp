#include "data/feed/feed.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/hdf5.hpp"
#include "data/random.hpp"

namespace cortado::data {
namespace {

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
