#include "data/sets/survey.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/image_files.hpp"
#include "data/formats/masks.hpp"
#include "data/images/images.hpp"
#include "data/images/resample.hpp"
#include "data/parallel.hpp"
#include "data/sets/duplicates.hpp"
#include "data/unicode.hpp"
#include "data/warnings.hpp"

namespace cortado::data {
namespace {

namespace fs = std::filesystem;

struct Part {
  std::string source;
  LabelledFiles images;
};

struct Contents {
  std::vector<std::string> lists;
  int folders = 0;
};

Contents contents_of(const std::string& folder) {
  Contents contents;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = to_lower_ascii(entry->path().filename().string());
    if (name.starts_with('.') || name == "__macosx") continue;
    if (entry->is_directory(ignored)) {
      ++contents.folders;
    } else if (name.ends_with(".csv") || name.ends_with(".tsv")) {
      contents.lists.push_back(entry->path());
    }
  }
  std::ranges::sort(contents.lists);
  return contents;
}

// A list in a folder labels its images, unless it is of no use and there are class folders.
Part read_part(const std::string& path, const Labelling& labelling) {
  const auto read = [&](const std::string& source) {
    return Part{source, find_labelled_images(source, labelling)};
  };
  if (!is_image_folder(path) || find_mask_folders(path)) return read(path);
  Contents contents = contents_of(path);
  if (const std::string named = find_entry(path, {"labels.csv"}); !named.empty())
    contents.lists = {named};
  if (contents.lists.empty()) return read(path);
  try {
    require(contents.lists.size() == 1,
            "{} holds several lists, such as {} and {}; name the one to use", path,
            contents.lists[0], contents.lists.back());
    if (contents.folders < 2) return read(contents.lists[0]);
    Part listed = read(contents.lists[0]);
    require(listed.images.damaged.size() < listed.images.files.size(),
            "none of the files in {} is there", listed.source);
    return listed;
  } catch (const Error& error) {
    if (contents.folders < 2) throw;
    warn(fmt::format("The folders in {} are taken as its classes, and no list is: {}", path,
                     error.what()));
  }
  return read(path);
}

// The list or folder of a part that has one of these names. Empty if there is none with labels.
std::string find_part(const std::string& top, const std::vector<std::string>& names) {
  std::vector<std::string> lists;
  for (const std::string& name : names) {
    for (const char* ending : {".csv", ".tsv", "_labels.csv"}) lists.push_back(name + ending);
  }
  if (const std::string list = find_entry(top, lists); !list.empty()) return list;
  if (const std::optional<MaskFolders> masks = find_mask_folders(top))
    return find_entry(masks->masks, names).empty() ? "" : find_entry(masks->images, names);
  const std::string folder = find_entry(top, names);
  const Contents contents = contents_of(folder);
  return contents.folders > 0 || !contents.lists.empty() ? folder : "";
}

std::vector<std::string> paths_of(const LabelledFiles& images) {
  std::vector<std::string> paths;
  for (const LabelledFile& file : images.files) paths.push_back(file.path);
  return paths;
}

class Surveyor {
 public:
  explicit Surveyor(const Part& training) : training_(training.images) {
    result.task = training_.task;
    result.names = training_.class_names;
    result.ignored_value = training_.ignored_value;
    if (result.names.empty() && result.task == Task::classes)
      name_numbered_classes(training.source);
    result.training = count(training);
    measure(read_images(training_));
    if (result.task == Task::numbers) sum_numbers();
    const auto used =
        std::ranges::count_if(result.training.counts, [](int64_t n) { return n > 0; });
    if (used == 1 && (result.task == Task::classes || result.task == Task::masks))
      fault("{} has only one class; it takes two to tell apart", training.source);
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

  void name_numbered_classes(const std::string& source) {
    constexpr int kMostClasses = 100000;
    int largest = -1;
    for (const LabelledFile& file : training_.files) largest = std::max(largest, file.label);
    require(largest < kMostClasses,
            "{} has the label {}; number the classes from 0, or name them, or ask for numbers",
            source, largest);
    for (int label = 0; label <= largest; ++label) result.names.push_back(std::to_string(label));
  }

  SurveyedPart count(const Part& part) {
    const LabelledFiles& images = part.images;
    add(images.faults);
    add(images.damaged);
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

  // The channels, height and width of those that can be read.
  std::vector<Dims> read_images(const LabelledFiles& images) {
    std::vector<Dims> sizes(images.files.size());
    std::vector<std::string> faults(sizes.size());
    for_each_index(std::ssize(sizes), [&](int64_t i) {
      const std::string& path = images.files[i].path;
      if (!images.damaged.empty() && !path_exists(path)) return;  // it is named already
      Dims own;
      const auto smallest = [&](int64_t height, int64_t width) {
        own = {0, height, width};
        return whole_view(height, width, 1, 1);
      };
      try {
        const std::string bytes = read_file(path);
        const Record dot = within(path, [&] { return decode_image(bytes, {}, smallest); });
        sizes[i] = {dot.sizes[0], own[1], own[2]};
      } catch (const Error& error) {
        faults[i] = error.what();
      }
    });
    add(faults);
    std::erase(sizes, Dims());
    return sizes;
  }

  void measure(std::vector<Dims> sizes) {
    if (sizes.empty()) return;
    const auto median = [&](int axis) {
      std::ranges::sort(sizes, {}, [&](const Dims& own) { return own[axis]; });
      return sizes[sizes.size() / 2][axis];
    };
    result.height = median(1);
    result.width = median(2);
    result.grey = std::ranges::all_of(sizes, [](const Dims& own) { return own[0] == 1; });
    result.one_size = std::ranges::all_of(
        sizes, [&](const Dims& own) { return own[1] == result.height && own[2] == result.width; });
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
  require(is_image_folder(path) || !fs::is_directory(path, ignored),
          "{} is a database; give the folders or the list that it was made from", path);
  const std::string own = is_image_folder(path) ? find_part(path, {"train", "training"}) : "";
  const Part training = read_part(own.empty() ? path : own, labelling);
  Surveyor surveyor(training);
  if (own.empty()) return surveyor.result;

  Labelling alike = labelling;
  alike.task = training.images.task;
  alike.targets = training.images.class_names;
  alike.ignored_value = training.images.ignored_value;
  const std::string validation = find_part(path, {"val", "valid", "validation"});
  const std::string source = validation.empty() ? find_part(path, {"test", "testing"}) : validation;
  try {
    if (!source.empty()) surveyor.add_validation(read_part(source, alike));
  } catch (const Error& error) {
    // A contest's test set comes without labels.
    validation.empty() ? warn(fmt::format("{} is not used: {}", source, error.what()))
                       : surveyor.fault("{}", error.what());
  }
  return surveyor.result;
}

}  // namespace cortado::data
