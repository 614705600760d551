#include "data/sets/survey.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/image_files.hpp"
#include "data/images/images.hpp"
#include "data/images/resample.hpp"
#include "data/parallel.hpp"
#include "data/random.hpp"
#include "data/sets/duplicates.hpp"
#include "data/sets/parts.hpp"
#include "data/warnings.hpp"

namespace cortado::data {
namespace {

std::vector<std::string> paths_of(const LabelledFiles& images) {
  std::vector<std::string> paths;
  for (const LabelledFile& file : images.files) paths.push_back(file.path);
  return paths;
}

// As bytes, to tell a change by.
std::string labels_of(const LabelledFiles& images, int64_t i) {
  switch (images.task) {
    case Task::classes: return std::to_string(images.files[i].label);
    case Task::tags: return fmt::format("{}", fmt::join(images.tags[i], " "));
    case Task::numbers: return fmt::format("{}", fmt::join(images.numbers[i], " "));
    case Task::masks: return path_exists(images.masks[i]) ? read_file(images.masks[i]) : "";
  }
  return "";
}

// Of the classes that a list only numbers: the images of each. Empty for other sets.
std::map<int, int64_t> label_counts(const LabelledFiles& images) {
  std::map<int, int64_t> counts;
  if (images.task != Task::classes || !images.class_names.empty()) return counts;
  for (const LabelledFile& file : images.files) ++counts[file.label];
  return counts;
}

// Labels that lie far apart, with a single image for some, are rather measures or slips.
bool seem_no_classes(const std::map<int, int64_t>& counts) {
  return !counts.empty() && std::ssize(counts) < counts.rbegin()->first / 2 &&
         std::ranges::any_of(counts, [](const auto& entry) { return entry.second == 1; });
}

class Surveyor {
 public:
  explicit Surveyor(const Part& training) : training_(training.images) {
    result.task = training_.task;
    result.names = training_.class_names;
    result.ignored_value = training_.ignored_value;
    if (result.names.empty()) {
      for (const auto& [label, count] : label_counts(training_))
        result.names.push_back(std::to_string(label));
    }
    result.training = count(training);
    measure(read_images(training_));
    if (result.task == Task::numbers) sum_numbers();
    const auto used =
        std::ranges::count_if(result.training.counts, [](int64_t n) { return n > 0; });
    if (used == 1 && (result.task == Task::classes || result.task == Task::masks))
      fault(
          "{} has only one class, but it takes two. If the labels are in a list or in another "
          "column, name that",
          training.source);
  }

  void add_validation(const Part& part) {
    result.validation = count(part);
    read_images(part.images);
    add(shared_photos(paths_of(training_), paths_of(part.images)));
  }

  template <class... Args>
  void fault(fmt::format_string<Args...> message, Args&&... args) {
    result.faults.push_back(fmt::format(message, std::forward<Args>(args)...));
  }

  Survey result;

 private:
  void add(const std::vector<std::string>& faults) {
    for (const std::string& text : faults) {
      if (!text.empty()) result.faults.push_back(text);
    }
  }

  void add_damaged(const std::vector<std::string>& faults) {
    add(faults);
    result.damaged.insert(faults.begin(), faults.end());
    result.damaged.erase("");
  }

  SurveyedPart count(const Part& part) {
    const LabelledFiles& images = part.images;
    add(images.faults);
    add_damaged(images.damaged);
    SurveyedPart counted{part.source, std::ssize(images.files)};
    if (result.task == Task::numbers) return counted;
    counted.counts.resize(result.names.size());
    std::map<std::string, size_t> places;
    for (size_t i = 0; i < result.names.size(); ++i) places.emplace(result.names[i], i);
    for (size_t i = 0; i < images.files.size(); ++i) {
      const std::vector<int> own = {images.files[i].label};
      for (const int label : result.task == Task::classes ? own : images.tags[i]) {
        const std::string name =
            images.class_names.empty() ? std::to_string(label) : images.class_names[label];
        // A class that training lacks is named once.
        const auto [place, is_new] = places.emplace(name, SIZE_MAX);
        if (place->second != SIZE_MAX) ++counted.counts[place->second];
        if (!is_new) continue;
        if (result.task == Task::masks) {
          fault("{} holds the unknown value {}, which no mask for training has; correct it",
                images.masks[i], name);
        } else {
          fault(
              "{} has the class \"{}\", which is not one of those to train on; rename or remove it",
              images.files[i].path, name);
        }
      }
    }
    return counted;
  }

  // The height and width of those that can be read.
  std::vector<Dims> read_images(const LabelledFiles& images) {
    std::vector<Dims> sizes(images.files.size());
    std::vector<std::string> faults(sizes.size());
    std::vector<uint64_t> marks(sizes.size());
    for_each_index(std::ssize(sizes), [&](int64_t i) {
      const std::string& path = images.files[i].path;
      if (!images.damaged.empty() && !path_exists(path)) return;  // it is named already
      Dims own;
      const auto smallest = [&](int64_t height, int64_t width) {
        own = {height, width};
        return whole_view(height, width, 1, 1);
      };
      try {
        const std::string bytes = read_file(path);
        within(path, [&] { return decode_image(bytes, {}, smallest); });
        sizes[i] = own;
        marks[i] = mix(mix(0, bytes), labels_of(images, i));
      } catch (const Error& error) {
        faults[i] = error.what();
      }
    });
    add_damaged(faults);
    for (const uint64_t mark : marks) result.fingerprint = mix(result.fingerprint, mark);
    for (const std::string& name : images.class_names)
      result.fingerprint = mix(result.fingerprint, name);
    std::erase(sizes, Dims());
    return sizes;
  }

  void measure(std::vector<Dims> sizes) {
    if (sizes.empty()) return;
    const auto median = [&](int axis) {
      std::ranges::sort(sizes, {}, [&](const Dims& own) { return own[axis]; });
      return sizes[sizes.size() / 2][axis];
    };
    result.height = median(0);
    result.width = median(1);
  }

  void sum_numbers() {
    const auto count = static_cast<double>(training_.numbers.size());
    for (size_t column = 0; column < result.names.size(); ++column) {
      double mean = 0, variance = 0;
      for (const std::vector<float>& row : training_.numbers) mean += row[column] / count;
      for (const std::vector<float>& row : training_.numbers)
        variance += std::pow(row[column] - mean, 2) / count;
      result.means.push_back(mean);
      result.deviations.push_back(std::sqrt(variance));
    }
  }

  const LabelledFiles& training_;
};

}  // namespace

Survey survey(const std::string& path, const Labelling& labelling) {
  require(path_exists(path), "there is no file or folder {}", path);
  std::error_code ignored;
  require(is_image_folder(path) || !std::filesystem::is_directory(path, ignored),
          "{} is a database; give the folders or the list that it was made from", path);
  const PartPaths parts = find_parts(path);
  Labelling alike = labelling;
  alike.part = ListPart::training;
  Part training = read_part(parts.training, alike);
  const std::map<int, int64_t> counts = label_counts(training.images);
  alike.numbers_are_names = !counts.empty() && (counts.begin()->first != 0 ||
                                                counts.rbegin()->first >= std::ssize(counts));
  if (alike.numbers_are_names) training.images = find_labelled_images(training.source, alike);
  Surveyor surveyor(training);
  surveyor.result.numbers_are_names = alike.numbers_are_names;
  if (!labelling.task && seem_no_classes(counts))
    surveyor.fault(
        "{} has labels up to {}, but only {} different ones, and some on a single image; correct "
        "them, or say whether the task is classes or numbers",
        training.source, counts.rbegin()->first, counts.size());

  alike.part = ListPart::validation;
  alike.task = training.images.task;
  alike.targets = training.images.class_names;
  alike.ignored_value = training.images.ignored_value;
  const std::string& validation = parts.validation.empty() && training.images.has_validation
                                      ? training.source
                                      : parts.validation;
  const std::string source = validation.empty() ? parts.test : validation;
  try {
    if (!source.empty()) surveyor.add_validation(read_part(source, alike));
  } catch (const Error& error) {
    // A contest's test set comes without labels.
    validation.empty() ? warn(fmt::format("{} is not used: {}", source, error.what()))
                       : surveyor.fault("{}", error.what());
  }
  if (source.empty() && !training.images.doubt.empty()) warn(training.images.doubt);
  for (const std::string& folder : unread_folders(path))
    warn(fmt::format("{} is not used. If it is the validation set, rename it to val", folder));
  return surveyor.result;
}

}  // namespace cortado::data
