#include "data/sets/split.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <filesystem>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/parallel.hpp"
#include "data/random.hpp"
#include "data/sets/duplicates.hpp"

namespace cortado::data {
namespace {

class Subset : public Dataset {
 public:
  Subset(std::unique_ptr<Dataset> whole, std::vector<int64_t> indices)
      : whole_(std::move(whole)), indices_(std::move(indices)) {}

  int64_t size() const override { return std::ssize(indices_); }
  Record read(int64_t index) const override { return whole_->read(indices_[index]); }
  Record read_view(int64_t index, const Framing& framing) const override {
    return whole_->read_view(indices_[index], framing);
  }
  std::string describe(int64_t index) const override { return whole_->describe(indices_[index]); }
  Classes classes() const override { return whole_->classes(); }
  Task task() const override { return whole_->task(); }
  int stratum(int64_t index) const override { return whole_->stratum(indices_[index]); }
  std::string file(int64_t index) const override { return whole_->file(indices_[index]); }
  bool keep_copies(const std::shared_ptr<Copies>& copies) override {
    return whole_->keep_copies(copies);
  }

 private:
  std::unique_ptr<Dataset> whole_;
  std::vector<int64_t> indices_;
};

}  // namespace

std::unique_ptr<Dataset> subset(std::unique_ptr<Dataset> whole, std::vector<int64_t> indices) {
  return std::make_unique<Subset>(std::move(whole), std::move(indices));
}

std::vector<std::string> files_of(const Dataset& set) {
  std::vector<std::string> paths(set.size());
  for (int64_t i = 0; i < set.size(); ++i) paths[i] = set.file(i);
  return paths;
}

std::map<int, std::vector<int64_t>> records_by_stratum(const Dataset& set) {
  std::vector<int> strata(set.size());
  for_each_index(set.size(), [&](int64_t i) { strata[i] = set.stratum(i); });
  std::map<int, std::vector<int64_t>> records;
  for (int64_t i = 0; i < set.size(); ++i) records[strata[i]].push_back(i);
  return records;
}

Split hold_out(const Dataset& set, double share, uint64_t seed) {
  const std::vector<std::string> paths = files_of(set);
  const std::vector<int64_t> first = first_copies(paths);
  // By a file's name, so that most files keep their side when the set grows or moves.
  const auto lot = [&](int64_t index) {
    const std::string_view path = paths[index];
    const uint64_t key = mix(seed, "held out");
    return std::pair(path.empty() ? mix(key, index) : mix(key, path.substr(path.rfind('/') + 1)),
                     mix(key, index));
  };

  std::vector<bool> held(set.size());
  double owed = 0;  // what rounding has left over from the strata so far
  for (auto& [stratum, records] : records_by_stratum(set)) {
    std::erase_if(records, [&](int64_t index) { return first[index] != index; });
    if (records.empty()) continue;
    std::vector<std::pair<std::pair<uint64_t, uint64_t>, int64_t>> lots;
    for (const int64_t index : records) lots.emplace_back(lot(index), index);
    std::ranges::sort(lots);
    const double due = share * static_cast<double>(records.size());
    const double wanted = std::clamp(std::round(owed + due), std::floor(due), std::ceil(due));
    auto count = static_cast<int64_t>(wanted);
    // Both sides should see every class. The strata of numbers only spread the choice.
    if (set.task() != Task::numbers)
      count = std::min(std::max<int64_t>(count, due >= 0.5), std::ssize(records) - 1);
    owed += due - static_cast<double>(count);
    for (int64_t i = 0; i < count; ++i) held[lots[i].second] = true;
  }

  Split split;
  for (int64_t i = 0; i < set.size(); ++i)
    (held[first[i]] ? split.held_out : split.training).push_back(i);
  require(!split.held_out.empty(),
          "a validation_share of {:g} leaves none of its {} images for the test; raise it, or give "
          "each class more different images",
          share, set.size());
  require(!split.training.empty(),
          "a validation_share of {:g} leaves no image to train on; lower it", share);
  return split;
}

uint64_t fingerprint_of(const Dataset& set, const std::vector<int64_t>& indices) {
  constexpr size_t kBytes = 4096;
  std::atomic<uint64_t> sum = 0;
  for_each_index(std::ssize(indices), [&](int64_t i) {
    const std::filesystem::path path = set.file(indices[i]);
    std::error_code ignored;
    sum += path.empty()
               ? mix(0, set.read(indices[i]).pixels.substr(0, kBytes))
               : mix(mix(std::filesystem::file_size(path, ignored), path.filename().string()),
                     read_start(path, kBytes).value_or(""));
  });
  return sum;
}

}  // namespace cortado::data
